import { at, sum } from '../shared/lists.ts';
import { GRAPH_TENSOR, type LoadRequest } from '../shared/protocol/messages.ts';
import { findTensor, type Tensor } from '../shared/tensor.ts';
import { checkArtifactFiles } from './artifact-files.ts';
import { callsOf, type LoadedCalls } from './calls.ts';
import type { Runtime } from './runtime/library.ts';
import { providerFor } from './runtime/session-options.ts';
import { nodeCountsOf, openSession } from './runtime/open-session.ts';
import type { Session } from './runtime/session.ts';

export interface LoadedStage extends LoadedCalls {
  /** The body of the reply to `load`. */
  readonly report: Readonly<Record<string, unknown>>;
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
  const isGraph = ({ name }: Tensor): boolean => name.startsWith(GRAPH_TENSOR);
  if (!request.graph_path) findTensor(tensors, GRAPH_TENSOR);
  const graphs = request.graph_path
    ? [request.graph_path]
    : tensors.filter(isGraph).map(({ data }) => data);
  if (request.graph_path && request.artifact_files) {
    await checkArtifactFiles(request.graph_path, request.artifact_files);
  }
  const createStartMs = performance.now();
  const sessions: Session[] = [];
  const release = (): void => sessions.forEach((session) => session.release());
  try {
    for (const graph of graphs) sessions.push(await openSession(runtime, graph, request));
    const session = at(sessions, 0);
    const createSeconds = secondsSince(createStartMs);
    const examples = tensors.filter((tensor) => !isGraph(tensor));
    const warmupStartMs = performance.now();
    if (examples.length > 0) await session.run(examples);
    const nodeCounts = nodeCountsOf(session);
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
    const calls = callsOf(sessions, request.decoder ?? undefined);
    const dispose = (): void => {
      calls.dispose();
      release();
    };
    return { ...calls, report, dispose };
  } catch (error) {
    release();
    throw error;
  }
}
