// What happens to the hosts while they answer, and which failures each event excuses.
import assert from 'node:assert/strict';
import path from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { ignore } from '../../src/shared/waiting.ts';
import { listProcesses } from '../process-tree.ts';
import { generate } from './client.ts';
import type { Dice } from './dice.ts';
import type { Host, Hosts } from './hosts.ts';
import type { Journal, Subject } from './journal.ts';
import { PASSING, SAMPLE, STEADY } from './models.ts';
import { complete } from './requests.ts';

export interface Scene {
  readonly hosts: Hosts;
  readonly journal: Journal;
  readonly dice: Dice;
}

export interface Upset {
  readonly weight: number;
  readonly cause: (scene: Scene) => Promise<void>;
}

export const KILLS = { own: 'kill of a worker', lent: 'kill of a lent worker' };
const UPSET_MODELS = ['local', 'split', 'split', SAMPLE];

async function killWorker(host: Host, pid: number, signal: AbortSignal): Promise<void> {
  process.kill(pid, 'SIGKILL');
  while ((await host.status()).stages.some((stage) => stage.pid === pid))
    await sleep(100, undefined, { signal });
}

/** An answer that is long enough to be under way when its worker is killed. */
function longAnswer({ journal }: Scene, subject: Subject): Promise<void> {
  return journal.attempt('long answer', subject, async (signal) => {
    const fields = { prompt: 'Go on', max_tokens: 150, ignore_eos: true, speculation: false };
    const { tokens } = await generate(subject, { ...fields, stream: true }, signal);
    assert.equal(tokens, fields.max_tokens);
  });
}

/** No worker's death excuses a failure. */
async function kill(scene: Scene, isLent: boolean): Promise<void> {
  const { hosts, journal, dice } = scene;
  const host = dice.pick(isLent ? hosts.all.slice(1) : hosts.all.slice(0, 2));
  const { stages } = await host.status();
  const victims = stages.filter(({ lent, model }) => lent === isLent && model !== STEADY);
  if (victims.length === 0) return;
  const { pid, model } = dice.pick(victims);
  const subject = { host, model };
  const asked = isLent ? { host: hosts.requester, model } : subject;
  const answer = UPSET_MODELS.includes(model) && model !== SAMPLE && longAnswer(scene, asked);
  await sleep(dice.between(0, 200));
  // It may have ended since the status, and another process may have its number.
  if (listProcesses().some((one) => one.pid === pid && one.parent === host.pid)) {
    await journal.attempt(isLent ? KILLS.lent : KILLS.own, subject, (signal) =>
      killWorker(host, pid, signal),
    );
  }
  await answer;
}

function unload({ journal }: Scene, subject: Subject): Promise<void> {
  const { host, model } = subject;
  return journal.attempt('unload', subject, (signal) =>
    journal.excusing(subject, ['stage_closed'], () => host.call('unload', { model }, { signal })),
  );
}

/** Sometimes the load is cancelled, or the model unloaded again while it loads. */
async function reload(scene: Scene): Promise<void> {
  const { hosts, journal, dice } = scene;
  const [host, model] = [hosts.requester, dice.pick(UPSET_MODELS)];
  await unload(scene, { host, model });
  const load = journal.attempt(
    'load',
    { host, model },
    (signal) => host.call('load', { model }, { signal }),
    dice.chance(0.3) ? dice.between(0, 500) : undefined,
  );
  const interruption =
    dice.chance(0.3) && sleep(dice.between(0, 1000)).then(() => unload(scene, { host, model }));
  await Promise.all([load, interruption]);
}

async function addAndRemove({ hosts, journal, dice }: Scene): Promise<void> {
  const host = hosts.requester;
  const subject = { host, model: PASSING };
  const source = path.join(hosts.folder, PASSING);
  await journal.attempt('add', subject, (signal) =>
    host.call('add', { source, name: PASSING, quantize: 'none', private: false }, { signal }),
  );
  await journal.attempt('completion', subject, (signal) => complete(subject, dice, signal));
  await journal.attempt('remove', subject, (signal) =>
    host.call('remove', { model: PASSING }, { signal }).then(ignore),
  );
}

export const UPSETS: readonly Upset[] = [
  { weight: 3, cause: (scene) => kill(scene, true) },
  { weight: 3, cause: (scene) => kill(scene, false) },
  { weight: 3, cause: reload },
  { weight: 1, cause: addAndRemove },
];
