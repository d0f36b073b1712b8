import fs from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import type { Bridge } from '../../shared/bridge.ts';
import { codeOf, StagecoachError } from '../../shared/errors.ts';
import { httpBridge } from '../../shared/http-bridge.ts';
import { flagName, type Settings } from '../../shared/settings.ts';
import { ignore } from '../../shared/waiting.ts';
import { frozen, FROZEN_AFTER_SECONDS, HEARTBEAT_MS } from '../../shared/watchdog.ts';
import type { Home } from '../home/home.ts';
import type { Reach } from '../network/network.ts';
import type { Terminal } from './terminal.ts';

const LOCK_FILE = 'host.lock';
const LOCK_WAIT_MS = 120_000;
const LOCK_POLL_MS = 100;

/** What every command works with. */
export interface Context {
  readonly home: Home;
  readonly terminal: Terminal;
  readonly flags: Partial<Settings>;
  /** Aborts on Ctrl+C. */
  readonly signal: AbortSignal;
}

/** Takes the home's lock, or finds the host that has it. Another command's turn is waited for. */
export async function lockOrFindHost({
  home,
  terminal,
  signal,
}: Context): Promise<{ unlock: () => void } | { url: string }> {
  const holder = { beatMs: 0, seenAtMs: 0 };
  for (let waitedMs = 0; waitedMs < LOCK_WAIT_MS; waitedMs += LOCK_POLL_MS) {
    const unlock = home.tryLock();
    if (unlock) return { unlock: withHeartbeat(home, unlock) };
    const url = home.runningUrl();
    if (url !== undefined) return { url };
    const beatMs = fs.statSync(home.path(LOCK_FILE)).mtimeMs;
    if (beatMs !== holder.beatMs) Object.assign(holder, { beatMs, seenAtMs: waitedMs });
    if (waitedMs - holder.seenAtMs >= 1000 * FROZEN_AFTER_SECONDS)
      throw frozen(`The Stagecoach that is using ${home.folder}`);
    if (waitedMs === 20 * LOCK_POLL_MS)
      terminal.log(`Waiting for another command that is using ${home.folder}`);
    await sleep(LOCK_POLL_MS, undefined, { signal });
  }
  throw new StagecoachError(
    'home_busy',
    `Another command has been using ${home.folder} for over ${LOCK_WAIT_MS / 1000} s.`,
    'Let it finish, or start "stagecoach serve", which commands can share.',
  );
}

/** While the lock's holder serves no HTTP, the lock file's time is its sign of life. */
function withHeartbeat(home: Home, unlock: () => void): () => void {
  const timer = setInterval(() => {
    if (fs.existsSync(home.path('running.json'))) return;
    fs.utimes(home.path(LOCK_FILE), new Date(), new Date(), ignore);
  }, HEARTBEAT_MS).unref();
  return () => {
    clearInterval(timer);
    unlock();
  };
}

/** Runs `work` against the home's running host, or against one built for as long as it takes. */
export async function withHost(
  context: Context,
  reach: Reach,
  work: (call: Bridge) => Promise<void>,
): Promise<void> {
  const { home, terminal, flags, signal } = context;
  const withDefaults =
    (bridge: Bridge): Bridge =>
    (command, parameters, options) =>
      bridge(command, parameters, { signal, onEvent: terminal.onEvent, ...options });
  const found = await lockOrFindHost(context);
  if ('url' in found) {
    const call = withDefaults(httpBridge(found.url, home.identity().owner_token));
    await refuseChanges(call, flags, found.url);
    return workThenTell(context, call, work);
  }
  const { Host } = await import('../host.ts');
  const host = await Host.open({ home, unlock: found.unlock, flags, reach, log: () => undefined });
  try {
    await workThenTell(context, withDefaults(host.call), work);
    const unfinished = host.stages.compiles.status().map(({ model }) => model);
    for (const name of new Set(unfinished)) {
      terminal.log(
        `${name} has not been compiled for this PC's GPU or NPU yet, which may be faster. "stagecoach load ${name}" does that.`,
      );
    }
  } finally {
    await host.close();
  }
}

/** Prints the host's unread notices after the work, also if that has failed. */
async function workThenTell(
  { terminal }: Context,
  call: Bridge,
  work: (call: Bridge) => Promise<void>,
): Promise<void> {
  const tell = async (): Promise<void> => {
    for (const notice of await call('notices_take', {}).catch(() => [])) terminal.log(notice);
  };
  await work(call).then(tell, async (error: unknown) => {
    if (codeOf(error) !== 'host_unreachable' && codeOf(error) !== 'cancelled') await tell();
    throw error;
  });
}

async function refuseChanges(call: Bridge, flags: Partial<Settings>, url: string): Promise<void> {
  if (Object.keys(flags).length === 0) return;
  const inForce: Record<string, unknown> = (await call('status', {})).settings;
  const changed = Object.entries(flags).filter(
    ([key, value]) => !isDeepStrictEqual(inForce[key], value),
  );
  if (changed.length === 0) return;
  throw new StagecoachError(
    'host_running',
    `A host is running on this home at ${url}, and ${changed.map(([key]) => flagName(key)).join(', ')} would change it.`,
    'Use "stagecoach config set", stop that host, or name another --home.',
  );
}
