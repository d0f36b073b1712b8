import { randomUUID } from 'node:crypto';
import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import type { DecoderLayout } from '../../shared/decoder/layout.ts';
import { isKv, isRecurrent, isStatic } from '../../shared/decoder/state.ts';
import { invalidStep } from '../../shared/decoder/step.ts';
import type { DeviceInfo } from '../../shared/devices.ts';
import type { InstructionSet } from '../../shared/kernels.ts';
import { at } from '../../shared/lists.ts';
import {
  GRAPH_TENSOR,
  layoutOnWire,
  loadReportSchema,
  type LoadReport,
} from '../../shared/protocol/messages.ts';
import { callsOver, type StageCalls } from '../../shared/protocol/stage-calls.ts';
import type { Settings } from '../../shared/settings.ts';
import { describeTensor, findTensor, type Tensor } from '../../shared/tensor.ts';
import { ignore, SerialQueue } from '../../shared/waiting.ts';
import { Decoder } from '../../worker/decoder.ts';
import type { Held } from '../../worker/runtime/session.ts';
import { CopiedKv } from '../../worker/state/kv.ts';
import { RecurrentState } from '../../worker/state/recurrent.ts';
import { runWithState, type RunRows } from '../../worker/state/state.ts';
import { StaticState } from '../../worker/state/static.ts';
import type { Blobs } from '../models/blobs.ts';
import type { Composed } from '../models/lower/for-device.ts';
import { timed, type Call, type RunSite } from './run-times.ts';
import { inShortSteps } from './short-steps.ts';
import type { Worker } from './worker.ts';

const isTensor = (held: Held): held is Tensor => 'data' in held;

export interface Load {
  readonly blobs: Blobs;
  readonly composed: Composed;
  readonly device: DeviceInfo;
  /** For a graph that has our own operators. */
  readonly kernels?: InstructionSet;
  readonly settings: Settings;
  readonly compiledFolder?: string;
  readonly isLoan?: boolean;
  /** Whether only the graph of the loaded stage is to be replaced. */
  readonly keepsState?: boolean;
  /** For an outside worker, which learns its placement from the profile of a warm-up run. */
  readonly examples?: readonly Tensor[];
  /** Names the stage in profiles. Without it, its runs appear in none. */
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

export function providerOptionsOf({
  provider_option: pairs,
}: Pick<Settings, 'provider_option'>): Record<string, string> {
  const entries = pairs.map((pair) => pair.split(/=(.*)/s, 2));
  return Object.fromEntries(entries) as Record<string, string>;
}

/** Has a worker load a stage's graphs. */
export async function loadOn(
  worker: Worker,
  load: Load,
  signal: AbortSignal,
): Promise<{ report: LoadReport; calls: StageCalls }> {
  const { blobs, device, settings } = load;
  const { graphs, layout } = load.composed;
  const own = worker.isOurs
    ? {
        device,
        kernels: load.kernels,
        keeps_state: load.keepsState,
        weights_dir: blobs.folder,
        compiled_dir: load.compiledFolder,
        provider_options: providerOptionsOf(settings),
        decoder: layout && layoutOnWire(layout),
        // An arena would count against a loan's limit. A decoder's is small, and part of its estimate.
        memory_arena: !load.isLoan || layout !== undefined,
      }
    : {
        graph_path: await graphFileFor(worker, blobs, at(graphs, 0)),
        profile: true,
        profile_prefix: path.join(await profileFolderFor(worker), 'profile'),
      };
  const body = { ep: device.ep, intra_op_num_threads: settings.threads ?? undefined, ...own };
  const tensors = worker.isOurs ? graphTensors(graphs) : load.examples;
  const reply = await worker.call({ op: 'load', body, tensors }, signal);
  const report = loadReportSchema.parse(reply.body);
  worker.record(report);
  const call: Call = (next, callSignal) => worker.call(next, callSignal);
  const plain = callsOver(load.site ? timed(load.site, call) : call);
  const calls = inShortSteps(plain, device, layout);
  return { report, calls: layout && !worker.isOurs ? withSequences(calls, layout) : calls };
}

async function graphFileFor(worker: Worker, blobs: Blobs, graph: Uint8Array): Promise<string> {
  // The file lies beside the weights, because the graph names those by relative paths.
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

/**
 * Makes an outside worker a stage like any other. Version 1 of the protocol knows no sequences, so
 * the host runs our worker's own decoder, and sends the state along with every run.
 */
function withSequences(plain: StageCalls, layout: DecoderLayout): StageCalls {
  const [kv, recurrent] = [layout.state.filter(isKv), layout.state.filter(isRecurrent)];
  const statics = layout.state.filter(isStatic);
  const states = [
    ...(statics.length > 0 ? [new StaticState(statics, layout.slots)] : []),
    ...(recurrent.length > 0 ? [new RecurrentState(recurrent, layout.slots)] : []),
    ...(kv.length > 0 ? [new CopiedKv(kv)] : []),
  ];
  const runRows: RunRows = (rows, inputs, signal) =>
    runWithState(states, rows, inputs, async (all, { reads, writes }) => {
      const outputs = await plain.run([...all, ...reads.filter(isTensor)], signal);
      for (const { name, data } of writes.filter(isTensor)) {
        const output = findTensor(outputs, name);
        if (output.data.length !== data.length)
          throw invalidStep(`The worker's state "${name}" is ${describeTensor(output)}.`);
        data.set(output.data);
      }
      return [...outputs];
    });
  const decoder = new Decoder({ ...layout, batches: false }, states, runRows);
  const turns = new SerialQueue();
  return {
    run: (inputs, signal) => plain.run(inputs, signal),
    claim: (sequence, position) => turns.run(() => decoder.claim(sequence, position)),
    step: (steps, epoch, signal) => turns.run(() => decoder.step(steps, epoch, signal)),
    release: (sequence, keeps) => turns.run(() => decoder.release(sequence, keeps)),
    readState: (range) => turns.run(() => decoder.readState(range)),
    writeState: (range, tensors) => turns.run(() => decoder.writeState(range, tensors)),
  };
}
