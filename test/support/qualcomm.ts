// Qualcomm's compiler and simulator for the Snapdragon X Elite, for the tests and the benchmark.
import fs from 'node:fs';
import path from 'node:path';
import { REAL_LAYER } from '../../src/main/models/families/random.ts';
import type { Composed } from '../../src/main/models/lower/for-device.ts';
import { at, sum } from '../../src/shared/lists.ts';
import { loadRequestSchema } from '../../src/shared/protocol/messages.ts';
import { traceWeights } from '../../src/worker/node-weights.ts';
import { placementOf, type Placement } from '../../src/worker/placement.ts';
import { Providers } from '../../src/worker/providers.ts';
import { Runtime } from '../../src/worker/runtime/library.ts';
import { openSession, type SessionSettings } from '../../src/worker/runtime/open-session.ts';

export const QWEN3_1700M = { ...REAL_LAYER, num_hidden_layers: 28, vocab_size: 151_936 };

/** Attention, and what takes a chunk's padding off before it and puts it on again after it. */
export const LEFT_IN_A_LAYER = { GroupQueryAttention: 1, Slice: 3, Gather: 1, Reshape: 1 };

export function xEliteOptions(library: string): Record<string, string> {
  return { backend_path: path.join(path.dirname(library), 'libQnnHtp.so'), soc_model: '60' };
}

export interface Compiler {
  readonly runtime: Runtime;
  readonly settings: SessionSettings;
}

/** Loads the plugin into this process, which it can do only once. */
export async function openCompiler(
  library: string,
  weightsFolder: string,
  runtime = new Runtime(),
): Promise<Compiler> {
  const devices = await new Providers(runtime).devicesOf({ path: library, version: null });
  const fields = { weights_dir: weightsFolder, provider_options: xEliteOptions(library) };
  return {
    runtime,
    settings: { device: at(devices, 0), request: loadRequestSchema.parse(fields) },
  };
}

/** The graphs of each segment that is meant for the device. */
export function deviceGraphsOf({ graphs, layout }: Composed): Uint8Array[][] {
  const left = [...graphs];
  return (layout?.fixed?.segments ?? []).flatMap((segment) => {
    const own = left.splice(0, segment.on_cpu ? 1 : segment.graphs.length);
    return segment.on_cpu ? [] : [own];
  });
}

/**
 * Compiles graphs into one context in an empty folder, as a worker does. A worker here would throw that
 * context away, since only a real NPU can load it.
 */
export async function compileTogether(
  { runtime, settings }: Compiler,
  graphs: readonly Uint8Array[],
  folder: string,
): Promise<{ placements: Placement[]; contextBytes: number }> {
  const placements: Placement[] = [];
  for (const [index, given] of graphs.entries()) {
    const { graph, weights } = traceWeights(given);
    const session = await openSession(runtime, graph, {
      ...settings,
      compileTo: path.join(folder, `${index}.onnx`),
      sharing: { index, isLast: index === graphs.length - 1 },
    });
    placements.push(placementOf(session, settings.device.info.provider, weights));
    session.release();
  }
  const contexts = fs.readdirSync(folder).filter((name) => name.endsWith('.bin'));
  const contextBytes = sum(contexts.map((name) => fs.statSync(path.join(folder, name)).size));
  return { placements, contextBytes };
}
