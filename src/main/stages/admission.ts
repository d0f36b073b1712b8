import { randomUUID } from 'node:crypto';
import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import { z } from 'zod';
import { asStagecoachError, codeOf, messageOf, StagecoachError } from '../../shared/errors.ts';
import { unpack } from '../../shared/packing.ts';
import { GRAPH_TENSOR, loadReportSchema, type LoadReport } from '../../shared/protocol/messages.ts';
import { PROVIDERS, type Device, type Provider } from '../../shared/protocol/providers.ts';
import type { Settings } from '../../shared/settings.ts';
import type { StageFigures } from '../../shared/status.ts';
import { tensorSchema, type Tensor } from '../../shared/tensor.ts';
import { ignore } from '../../shared/waiting.ts';
import type { Blobs } from '../models/blobs.ts';
import { composeGraph } from '../models/compose.ts';
import type { BlobRef, Manifest } from '../models/manifest.ts';
import { describePart, layoutOf, namedStageOf, type Part } from '../models/part.ts';
import { checkNumbers, checkPlacement } from './gate.ts';
import type { Worker } from './worker.ts';

export interface Admitted {
  readonly worker: Worker;
  readonly provider: Provider;
  readonly report: LoadReport;
  readonly refusals: StageFigures['refusals'];
}

export interface Candidate {
  readonly blobs: Blobs;
  readonly manifest: Manifest;
  readonly part: Part;
  readonly settings: Settings;
  /** The first request's inputs, if there is one yet. */
  readonly inputs: readonly Tensor[] | undefined;
  /** Starts the owner's worker, or with `ours`, always our own. */
  readonly startWorker: (kind: 'configured' | 'ours') => Promise<Worker>;
  readonly signal: AbortSignal;
}

/** The devices to try, in order. Whoever names an outside worker wants its accelerator. */
function devicesFor(manifest: Manifest, part: Part, { device, worker }: Settings): Device[] {
  const allowed = namedStageOf(manifest, part)?.devices;
  if (device !== 'auto') return (allowed ?? [device]).filter((candidate) => candidate === device);
  return (
    allowed ?? (worker !== null && manifest.kind !== 'language' ? ['npu', 'gpu', 'cpu'] : ['cpu'])
  );
}

/** Whether a part is better loaded once there are inputs to check its device with. */
export function wantsInputs(manifest: Manifest, part: Part, settings: Settings): boolean {
  if (manifest.kind === 'language' || namedStageOf(manifest, part)?.example_inputs) return false;
  return settings.worker !== null || devicesFor(manifest, part, settings)[0] !== 'cpu';
}

function noDevice(
  message: string,
  remedy = 'The CPU can run it, if --device and the stage\'s "devices" allow that.',
): StagecoachError {
  return new StagecoachError('no_runnable_device', message, remedy);
}

/** Loads a part on the first of its devices that proves itself. */
export async function admit(candidate: Candidate): Promise<Admitted> {
  const { blobs, manifest, part, settings, signal } = candidate;
  const graph = await composeGraph(blobs, manifest, part);
  const examples =
    (await readTensors(blobs, namedStageOf(manifest, part)?.example_inputs)) ?? candidate.inputs;
  const refusals: StageFigures['refusals'][number][] = [];
  let worker: Worker | undefined;
  try {
    for (const device of devicesFor(manifest, part, settings)) {
      worker ??= await candidate.startWorker('configured');
      let wasLoaded = false;
      try {
        const provider = providerFor(worker, device, manifest, examples);
        const expected =
          device === 'cpu' ? [] : await referenceOutputs(candidate, graph, examples ?? []);
        wasLoaded = true;
        const report = await load(candidate, worker, provider.ep, graph, examples).catch(
          (error: unknown) => {
            const isDeviceAtFault = device !== 'cpu' && codeOf(error) === 'runtime_error';
            throw isDeviceAtFault
              ? noDevice(`${provider.name} could not load the graph. ${messageOf(error)}.`)
              : error;
          },
        );
        if (device !== 'cpu') {
          const rules = namedStageOf(manifest, part);
          checkPlacement(provider, report, rules?.min_fraction_on_target);
          const { tensors } = await worker.call({ op: 'run', tensors: examples }, signal);
          checkNumbers(provider, tensors, expected, rules?.tolerance);
        }
        return { worker, provider, report, refusals };
      } catch (error) {
        signal.throwIfAborted();
        refusals.push({ device, ...asStagecoachError(error).toBody() });
        if (!wasLoaded) continue;
        // Only ending a worker is sure to get back what a driver allocated.
        await worker.retire();
        worker = undefined;
      }
    }
    const telling =
      refusals.findLast(({ code }) => code !== 'no_runnable_device') ?? refusals.at(-1);
    throw telling
      ? StagecoachError.fromBody(telling)
      : noDevice(
          `The stage "${describePart(manifest, part)}" does not allow the ${settings.device}.`,
          'Use --device auto.',
        );
  } catch (error) {
    await worker?.retire();
    throw error;
  }
}

function providerFor(
  worker: Worker,
  device: Device,
  manifest: Manifest,
  examples: unknown,
): Provider {
  const listed = worker.hello.available_providers;
  const names = listed.length > 0 ? listed : ['CPUExecutionProvider'];
  const provider = PROVIDERS.find(
    (candidate) => candidate.device === device && names.includes(candidate.name),
  );
  if (!provider)
    throw noDevice(`The worker has no provider for the ${device}; it has ${names.join(', ')}.`);
  if (device === 'cpu') return provider;
  if (manifest.kind === 'language')
    throw noDevice(`Language models run only on the CPU, not the ${device}.`);
  if (examples) return provider;
  throw noDevice(
    `There are no inputs to check the ${device} with.`,
    'Run the model rather than only loading it, or give the stage "example_inputs".',
  );
}

async function load(
  { blobs, manifest, part, settings, signal }: Candidate,
  worker: Worker,
  ep: string,
  graph: Uint8Array,
  examples: readonly Tensor[] | undefined,
): Promise<LoadReport> {
  const common = { ep, intra_op_num_threads: settings.threads ?? undefined };
  if (worker.isOurs) {
    const body = { ...common, weights_dir: blobs.folder, decoder: layoutOf(manifest, part) };
    const tensors: Tensor[] = [
      { name: GRAPH_TENSOR, dtype: 'uint8', shape: [graph.length], data: graph },
    ];
    return loadReportSchema.parse((await worker.call({ op: 'load', body, tensors }, signal)).body);
  }
  // Beside the weights, where the graph's relative locations lead.
  const graphPath = blobs.pathOf(`${randomUUID()}.onnx`);
  await fs.promises.writeFile(graphPath, graph);
  // Windows refuses while the worker has it open; the next start's sweep gets it then.
  void worker.failure.then(() => fs.promises.rm(graphPath)).catch(ignore);
  // An outside worker learns its placement from the profile of a warm-up run.
  const profile = { profile: true, profile_prefix: path.join(os.tmpdir(), 'stagecoach-profile') };
  const body = { ...common, graph_path: graphPath, ...profile };
  return loadReportSchema.parse(
    (await worker.call({ op: 'load', body, tensors: examples }, signal)).body,
  );
}

/** The CPU's outputs; or for a graph that the CPU can't run, the ones that its author gave. */
async function referenceOutputs(
  candidate: Candidate,
  graph: Uint8Array,
  inputs: readonly Tensor[],
): Promise<readonly Tensor[]> {
  const worker = await candidate.startWorker('ours');
  try {
    await load(candidate, worker, 'cpu', graph, undefined);
    return (await worker.call({ op: 'run', tensors: inputs }, candidate.signal)).tensors;
  } catch (error) {
    const stage = namedStageOf(candidate.manifest, candidate.part);
    const given =
      stage?.example_inputs && (await readTensors(candidate.blobs, stage.example_outputs));
    if (!given) throw error;
    return given;
  } finally {
    await worker.retire();
  }
}

async function readTensors(blobs: Blobs, blob: BlobRef | undefined): Promise<Tensor[] | undefined> {
  return blob && z.array(tensorSchema).parse(unpack(await blobs.read(blob.hash)));
}
