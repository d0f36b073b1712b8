import { CopiedCache } from '../shared/decoder/cache.ts';
import { Decoder } from '../shared/decoder/decoder.ts';
import { StagecoachError } from '../shared/errors.ts';
import { sum } from '../shared/lists.ts';
import { GRAPH_TENSOR, type LoadRequest } from '../shared/protocol/messages.ts';
import type { StageCalls } from '../shared/protocol/stage-calls.ts';
import { findTensor, type Tensor } from '../shared/tensor.ts';
import { checkArtifactFiles } from './artifact-files.ts';
import { InPlaceCache } from './in-place-cache.ts';
import type { Runtime } from './runtime/library.ts';
import { providerFor } from './runtime/session-options.ts';
import { Session } from './runtime/session.ts';

export interface LoadedStage extends StageCalls {
  /** The body of the reply to `load`. */
  readonly report: Readonly<Record<string, unknown>>;
  unload(): void;
}

export function secondsSince(startMs: number): number {
  return (performance.now() - startMs) / 1000;
}

export async function loadStage(
  runtime: Runtime,
  request: LoadRequest,
  tensors: readonly Tensor[],
): Promise<LoadedStage> {
  const provider = providerFor(runtime, request.ep);
  const graph = request.graph_path ?? findTensor(tensors, GRAPH_TENSOR).data;
  if (request.graph_path && request.artifact_files) {
    await checkArtifactFiles(request.graph_path, request.artifact_files);
  }
  const createStartMs = performance.now();
  const session = await Session.open(runtime, graph, request);
  const createSeconds = secondsSince(createStartMs);
  try {
    const examples = tensors.filter(({ name }) => name !== GRAPH_TENSOR);
    const warmupStartMs = performance.now();
    if (examples.length > 0) await session.run(examples);
    const nodeCounts = session.nodeCounts();
    const totalNodes = sum(Object.values(nodeCounts));
    const targetNodes = nodeCounts[provider.name] ?? 0;
    const fractionOfNothing = provider.device === 'cpu' ? 1 : null;
    const report = {
      ep: provider.ep,
      session_providers: [...new Set([provider.name, 'CPUExecutionProvider'])],
      available_providers: runtime.availableProviders(),
      node_counts: nodeCounts,
      total_nodes: totalNodes,
      target_nodes: targetNodes,
      fraction_on_target: totalNodes > 0 ? targetNodes / totalNodes : fractionOfNothing,
      session_create_s: createSeconds,
      warmup_s: examples.length > 0 ? secondsSince(warmupStartMs) : 0,
      rss_bytes: process.memoryUsage.rss(),
      inputs: session.inputs,
      outputs: session.outputs,
    };
    return { report, ...callsOf(session, request) };
  } catch (error) {
    session.release();
    throw error;
  }
}

function callsOf(session: Session, { decoder: layout }: LoadRequest): Omit<LoadedStage, 'report'> {
  const run: StageCalls['run'] = (inputs, signal) => session.run(inputs, signal);
  const inPlace = layout?.in_place ? new InPlaceCache(layout, session) : undefined;
  const decoder = layout && new Decoder(layout, inPlace ?? new CopiedCache(layout, run));
  const sequences = (): Decoder => {
    if (decoder) return decoder;
    const message = 'This stage holds no sequences.';
    throw new StagecoachError('invalid_request', message, 'Load it with a "decoder" layout.');
  };
  return {
    run,
    claim: (sequence) => sequences().claim(sequence),
    step: (steps, epoch, signal) => sequences().step(steps, epoch, signal),
    release: (sequence) => sequences().release(sequence),
    unload() {
      inPlace?.release();
      session.release();
    },
  };
}
