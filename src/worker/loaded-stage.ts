import fs from 'node:fs';
import path from 'node:path';
import { StagecoachError } from '../shared/errors.ts';
import { at } from '../shared/lists.ts';
import { GRAPH_TENSOR } from '../shared/protocol/messages.ts';
import { CPU_PROVIDER } from '../shared/protocol/providers.ts';
import { KIB } from '../shared/sizes.ts';
import { findTensor, type Tensor } from '../shared/tensor.ts';
import { callsOf, type LoadedCalls } from './calls.ts';
import { openGraph } from './open-graph.ts';
import { BurstMode } from './runtime/burst-mode.ts';
import type { Runtime } from './runtime/library.ts';
import type { SessionSettings } from './runtime/open-session.ts';
import { StageGraphs } from './stage-graphs.ts';

export interface LoadedStage extends LoadedCalls {
  /** The body of the reply to `load`. */
  readonly report: Readonly<Record<string, unknown>>;
  /** Puts another graph in place of a decoder's, and keeps its state. If this fails, dispose of the stage. */
  replaceGraph(settings: SessionSettings, graph: Uint8Array): Promise<void>;
}

export function secondsSince(startMs: number): number {
  return (performance.now() - startMs) / 1000;
}

/** The most memory that this process has held. */
export function peakRssBytes(): number {
  // On Linux, maxRSS starts from the size of the parent that forked us.
  const status = process.platform === 'linux' ? fs.readFileSync('/proc/self/status', 'utf8') : '';
  return Number(/^VmHWM:\s*(\d+)/m.exec(status)?.[1] ?? process.resourceUsage().maxRSS) * KIB;
}

const isGraph = ({ name }: Tensor): boolean => name.startsWith(GRAPH_TENSOR);

export async function loadStage(
  runtime: Runtime,
  settings: SessionSettings,
  tensors: readonly Tensor[],
  onProgress: (fraction: number) => void,
): Promise<LoadedStage> {
  const { request } = settings;
  const { info } = settings.device;
  const { graph_path: file, artifact_files: allowedFiles } = request;
  if (file && allowedFiles) await checkArtifactFiles(file, allowedFiles);
  const further = tensors.filter((tensor) => isGraph(tensor) && tensor.name !== GRAPH_TENSOR);
  const first = file ?? findTensor(tensors, GRAPH_TENSOR).data;
  const graphs = new StageGraphs(runtime, settings);
  const { sessions } = graphs;
  try {
    const createStartMs = performance.now();
    await graphs.open([first, ...further.map(({ data }) => data)], onProgress);
    const createSeconds = secondsSince(createStartMs);
    const session = at(sessions, 0);
    const examples = tensors.filter((tensor) => !isGraph(tensor));
    const warmupStartMs = performance.now();
    if (examples.length > 0) await session.run(examples);
    const report = {
      ep: info.ep,
      session_providers: [...new Set([info.provider, CPU_PROVIDER.name])],
      available_providers: runtime.availableProviders(),
      ...graphs.placement,
      from_cache: graphs.fromCache,
      session_create_s: createSeconds,
      warmup_s: examples.length > 0 ? secondsSince(warmupStartMs) : 0,
      rss_bytes: process.memoryUsage.rss(),
      peak_rss_bytes: peakRssBytes(),
      inputs: session.inputs,
      outputs: session.outputs,
    };
    const calls = callsOf(graphs, request.decoder ?? undefined, request.kernels);
    const burst = BurstMode.of(settings, sessions);
    const bursting: Partial<LoadedCalls> | undefined = burst && {
      run: (...given) => burst.during(() => calls.run(...given)),
      step: (...given) => burst.during(() => calls.step(...given)),
    };
    const dispose = (): void => {
      burst?.dispose();
      calls.dispose();
      graphs.release();
    };
    const replaceGraph: LoadedStage['replaceGraph'] = async (next, graph) => {
      calls.adapters.follow(next.request.decoder ?? undefined);
      // The old one goes first: with the runtime's kernels, each holds a copy of the weights.
      graphs.release();
      sessions.push((await openGraph(runtime, graph, next)).session);
    };
    return { ...calls, ...bursting, report, replaceGraph, dispose };
  } catch (error) {
    graphs.release();
    throw error;
  }
}

/** Throws unless `files` lists the graph and every file that it reads weights from. */
async function checkArtifactFiles(graphPath: string, files: string[]): Promise<void> {
  // Only other hosts send this list, so our own workers never load ONNX's large schema.
  const { readModelFile } = await import('../shared/onnx/model-file.ts');
  const { externalDataOf, tensorsIn } = await import('../shared/onnx/walk.ts');
  const allowed = new Set(files.map(realPath));
  const locations = tensorsIn(readModelFile(graphPath)).flatMap(
    (tensor) => externalDataOf(tensor)?.location ?? [],
  );
  for (const location of [path.basename(graphPath), ...locations]) {
    if (allowed.has(realPath(path.resolve(path.dirname(graphPath), location)))) continue;
    throw new StagecoachError(
      'path_escapes_model',
      `"${location}" is not among the artifact's files.`,
      'List it in artifact_files.',
    );
  }
}

function realPath(file: string): string {
  return fs.existsSync(file) ? fs.realpathSync(file) : path.resolve(file);
}
