import fs from 'node:fs';
import path from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { packagePath } from '../src/main/programs/installation.ts';
import type { Status } from '../src/shared/status.ts';
import { startChild } from './child.ts';
import type { Own } from './owned.ts';
import { startServer, type Server } from './server.ts';
import { stagecoach } from './stagecoach-engine.ts';

const LINK_TIMEOUT_MS = 60_000;

export interface NetworkPlan {
  /** The most layers that the requester holds, and that each lender does. */
  readonly requesterLayers: number;
  readonly lenderLayers: readonly number[];
  /** With one, even of 0, every link runs through the delaying proxy. */
  readonly roundTripMs?: number;
  readonly threads: number;
  /** Further flags of every host's `serve`, and of its Node. */
  readonly flags?: Readonly<Record<string, string | number>>;
  readonly nodeFlags?: readonly string[];
}

export interface Network {
  readonly requester: Server;
  readonly lenders: readonly Server[];
  /** Starts one more, which holds at most this many layers. Resolves once the requester knows of it. */
  addLender(layers: number): Promise<void>;
  /** Each host's ping to each other one, once all are linked. */
  pingsMs(): Promise<number[]>;
}

async function startProxy(own: Own, roundTripMs: number): Promise<string[]> {
  const words = [
    ...process.execArgv,
    packagePath('bench/delay/proxy-main.ts'),
    String(roundTripMs),
  ];
  const port = await own(startChild(process.execPath, words)).read();
  return ['--import', new URL(`delay/redirect.js?port=${String(port)}`, import.meta.url).href];
}

async function pingsOf(hosts: readonly Server[]): Promise<number[]> {
  const deadlineMs = performance.now() + LINK_TIMEOUT_MS;
  while (performance.now() < deadlineMs) {
    const pings = hosts
      .flatMap(({ home }) => (stagecoach(home, ['status']) as Status).peers)
      .flatMap(({ link, rtt_ms }) => (link === 'direct' ? (rtt_ms ?? []) : []));
    if (pings.length === hosts.length * (hosts.length - 1)) return pings;
    await sleep(500);
  }
  throw new Error('The hosts did not all link');
}

/** Real hosts on loopback, under `folder`. The requester's home is `requester` there: `template`, or a copy of it. */
export async function startNetwork(
  own: Own,
  template: string,
  folder: string,
  { requesterLayers, lenderLayers, roundTripMs, threads, ...plan }: NetworkPlan,
): Promise<Network> {
  const proxyFlags = roundTripMs === undefined ? [] : await startProxy(own, roundTripMs);
  const nodeFlags = [...proxyFlags, ...(plan.nodeFlags ?? [])];
  // A spot check would compute a sequence again on the cores that are being measured.
  const flags = { threads, context: 1024, device: 'cpu', 'spot-check': 0, ...plan.flags };
  const start = async (home: string, more: Record<string, string | number>): Promise<Server> => {
    const address = { 'peer-host': '127.0.0.1', 'peer-port': 0 };
    return own(await startServer(home, { ...flags, ...address, ...more }, nodeFlags));
  };

  const home = path.join(folder, 'requester');
  if (template !== home) fs.cpSync(template, home, { recursive: true });
  const { invite } = stagecoach(home, ['network', 'create', '--discovery', 'off']) as {
    invite: string;
  };
  const requester = await start(home, { contribute: 'never', 'max-layers': requesterLayers });
  const hosts = [requester];
  const startLender = async (layers: number): Promise<void> => {
    const name = `lender-${hosts.length}`;
    stagecoach(path.join(folder, name), ['network', 'join', invite]);
    const lending = { name, contribute: 'always', 'max-layers': layers };
    hosts.push(
      await start(path.join(folder, name), { ...lending, peer: requester.peerAddress ?? '' }),
    );
  };
  for (const layers of lenderLayers) await startLender(layers);
  await pingsOf(hosts);
  return {
    requester,
    get lenders() {
      return hosts.slice(1);
    },
    async addLender(layers) {
      await startLender(layers);
      await pingsOf(hosts);
    },
    pingsMs: () => pingsOf(hosts),
  };
}
