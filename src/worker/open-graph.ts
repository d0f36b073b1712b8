import { ignore } from '../shared/waiting.ts';
import { CompiledGraph } from './compiled-graphs.ts';
import { placementOf, type Placement } from './placement.ts';
import type { Runtime } from './runtime/library.ts';
import { assignmentOf, openSession } from './runtime/open-session.ts';
import type { SessionWishes } from './runtime/session-options.ts';
import type { Session } from './runtime/session.ts';

export interface OpenGraph {
  readonly session: Session;
  readonly placement: Placement;
  readonly fromCache: boolean;
}

/** Loads a graph on a device, from what was compiled before if that still loads. */
export async function openGraph(
  runtime: Runtime,
  given: string | Uint8Array,
  wishes: SessionWishes,
): Promise<OpenGraph> {
  const {
    request,
    device: { info },
  } = wishes;
  // Workers on the CPU never pay for the ONNX schema.
  const traced =
    info.ep === 'cpu' ? undefined : (await import('./node-weights.ts')).traceWeights(given);
  const graph = traced?.graph ?? given;
  const open = async (compileTo?: string): Promise<OpenGraph> => {
    const session = await openSession(runtime, graph, { ...wishes, compileTo });
    // The weights of a precompiled part can't be seen, so those that can say nothing.
    const weights = traced?.isPrecompiled ? undefined : traced?.weights;
    return {
      session,
      placement: placementOf(assignmentOf(session), info.provider, weights),
      fromCache: false,
    };
  };
  if (!request.compiled_dir || !info.plugin || typeof graph === 'string' || traced?.isPrecompiled)
    return open();

  const cache = new CompiledGraph(request.compiled_dir, graph, info, [
    runtime.version,
    request.provider_options,
  ]);
  const kept = cache.find();
  if (kept) {
    const fromFile = { ...wishes, request: { ...request, weights_dir: null } };
    // A driver can change without saying so, and then refuses what the old one compiled.
    const session = await openSession(runtime, kept.file, fromFile).catch(ignore);
    if (session) return { session, placement: kept.placement, fromCache: true };
    cache.discard(kept.file);
  }
  const file = cache.begin();
  try {
    const opened = await open(file);
    cache.finish(file, opened.placement);
    return opened;
  } catch {
    // Not every provider that runs a graph can also store it.
    cache.discard(file);
    return open();
  }
}
