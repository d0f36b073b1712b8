import { randomUUID } from 'node:crypto';
import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import type { DeviceInfo } from '../../shared/devices.ts';
import { at } from '../../shared/lists.ts';
import {
  GRAPH_TENSOR,
  layoutOnWire,
  loadReportSchema,
  type LoadReport,
} from '../../shared/protocol/messages.ts';
import { callsOver, type StageCalls } from '../../shared/protocol/stage-calls.ts';
import type { Settings } from '../../shared/settings.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { ignore } from '../../shared/waiting.ts';
import type { Blobs } from '../models/blobs.ts';
import type { Composed } from '../models/lower/for-device.ts';
import { timed, type Call, type RunSite } from './run-times.ts';
import { withSequences } from './version-1.ts';
import type { Worker } from './worker.ts';

export interface Load {
  readonly blobs: Blobs;
  readonly composed: Composed;
  readonly device: DeviceInfo;
  readonly settings: Settings;
  readonly compiledFolder?: string;
  readonly isLoan?: boolean;
  /** For an outside worker, which learns its placement from the profile of a warm-up run. */
  readonly examples?: readonly Tensor[];
  /** Without it, the stage's runs appear in no profile. */
  readonly site?: RunSite;
}

export function graphTensors(graphs: readonly Uint8Array[]): Tensor[] {
  return graphs.map((data, index) => ({
    name: index === 0 ? GRAPH_TENSOR : `${GRAPH_TENSOR}.${index}`,
    dtype: 'uint8',
    shape: [data.length],
    data,
  }));
}

/** Has a worker load a stage's graphs. */
export async function loadOn(
  worker: Worker,
  load: Load,
  signal: AbortSignal,
): Promise<{ report: LoadReport; calls: StageCalls }> {
  const {
    blobs,
    composed: { graphs, layout },
    device,
  } = load;
  const common = { ep: device.ep, intra_op_num_threads: load.settings.threads ?? undefined };
  const request = worker.isOurs
    ? {
        body: {
          ...common,
          device,
          weights_dir: blobs.folder,
          compiled_dir: load.compiledFolder,
          provider_options: Object.fromEntries(
            load.settings.provider_option.map(
              (pair) => pair.split(/=(.*)/s, 2) as [string, string],
            ),
          ),
          decoder: layout && layoutOnWire(layout),
          // A loan is charged for all that it commits. A decoder's pool is small, and in its estimate.
          memory_arena: !load.isLoan || layout !== undefined,
        },
        tensors: graphTensors(graphs),
      }
    : {
        body: {
          ...common,
          graph_path: await graphFileFor(worker, blobs, at(graphs, 0)),
          profile: true,
          profile_prefix: path.join(await profileFolderFor(worker), 'profile'),
        },
        tensors: load.examples,
      };
  const report = loadReportSchema.parse(
    (await worker.call({ op: 'load', ...request }, signal)).body,
  );
  worker.record(report);
  const call: Call = (next, callSignal) => worker.call(next, callSignal);
  const calls = callsOver(load.site ? timed(load.site, call) : call);
  return { report, calls: layout && !worker.isOurs ? withSequences(calls, layout) : calls };
}

async function graphFileFor(worker: Worker, blobs: Blobs, graph: Uint8Array): Promise<string> {
  // Beside the weights, where the graph's relative locations lead.
  const file = blobs.pathOf(`${randomUUID()}.onnx`);
  await fs.promises.writeFile(file, graph);
  // Windows refuses while the worker has it open; the next start's sweep gets it then.
  void worker.failure.then(() => fs.promises.rm(file)).catch(ignore);
  return file;
}

/** The worker writes a profile at each load, and need not delete it. */
async function profileFolderFor(worker: Worker): Promise<string> {
  const folder = await fs.promises.mkdtemp(path.join(os.tmpdir(), 'stagecoach-profile-'));
  void worker.gone.then(() => fs.promises.rm(folder, { recursive: true })).catch(ignore);
  return folder;
}
