import path from 'node:path';
import { Home } from '../../src/main/home/home.ts';
import { packagePath } from '../../src/main/programs/installation.ts';
import type { Bridge } from '../../src/shared/bridge.ts';
import { httpBridge } from '../../src/shared/http-bridge.ts';
import type { Status } from '../../src/shared/status.ts';
import { startNetwork } from '../network.ts';
import type { Own } from '../owned.ts';
import { writeChatCheckpoint } from '../random-checkpoint.ts';
import type { Server } from '../server.ts';
import { addModel, stagecoach } from '../stagecoach-engine.ts';
import { DEADLINE_MS } from './journal.ts';
import { HELD_LAYERS, LAYERS, PASSING } from './models.ts';

export interface Host extends Server {
  readonly name: string;
  readonly call: Bridge;
  /** Fails at the deadline. */
  readonly status: () => Promise<Status>;
}

export interface Hosts {
  readonly requester: Host;
  readonly all: readonly Host[];
  /** Holds a checkpoint under the name of each language model. */
  readonly folder: string;
}

function hostOf(server: Server): Host {
  const call = httpBridge(server.url, new Home(server.home).identity().owner_token);
  const status = (): Promise<Status> =>
    call('status', {}, { signal: AbortSignal.timeout(DEADLINE_MS) });
  return { ...server, name: path.basename(server.home), call, status };
}

/** A requester with the models, and two lenders. */
export async function startHosts(own: Own, folder: string): Promise<Hosts> {
  const template = path.join(folder, 'template');
  for (const [name, layers] of Object.entries(LAYERS)) {
    writeChatCheckpoint(path.join(folder, name), layers);
    // In float32 an answer doesn't depend on batches or on the route, so it can be compared.
    if (name !== PASSING) addModel(template, path.join(folder, name), name, 'none');
  }
  stagecoach(template, ['add', packagePath('resources/sample'), '--no-private']);
  const network = await startNetwork(own, template, folder, {
    requesterLayers: HELD_LAYERS.requester,
    lenderLayers: [HELD_LAYERS.lender, HELD_LAYERS.lender],
    threads: 1,
    // Fewer slots than clients, so that requests also wait.
    flags: { parallel: 2, 'spot-check': 1 },
    nodeFlags: ['--expose-gc', '--import', new URL('report-usage.js', import.meta.url).href],
  });
  const requester = hostOf(network.requester);
  return { requester, all: [requester, ...network.lenders.map(hostOf)], folder };
}
