import { vi } from 'vitest';
import type { Blobs } from '../../src/main/models/blobs.ts';
import type { Composed } from '../../src/main/models/lower/for-device.ts';
import * as segments from '../../src/main/models/lower/segments.ts';
import type { LanguageManifest } from '../../src/main/models/manifest.ts';
import { graphTensors } from '../../src/main/stages/load.ts';
import { Worker, WORKER_WAITS } from '../../src/main/stages/worker.ts';
import { layoutOnWire } from '../../src/shared/protocol/messages.ts';
import { callsOver, type StageCalls } from '../../src/shared/protocol/stage-calls.ts';
import { tensorOf } from '../../src/shared/tensor-values.ts';
import type { Tensor } from '../../src/shared/tensor.ts';

/** One of our workers, driven directly. The caller retires it. */
export function startWorker() {
  const options = { command: undefined, lowPriority: false, waits: WORKER_WAITS, onSpawn() {} };
  return Worker.start(options, new AbortController().signal);
}

/** Replaces what the worker holds. `fields` go into the `load`. */
export async function loadInto(worker: Worker, blobs: Blobs, composed: Composed, fields = {}) {
  const tensors = graphTensors(composed.graphs);
  // The CPU runs WebGPU's graph, but can't replay it.
  const replay = (fields as { ep?: string }).ep === 'cpu' && { captures: undefined };
  const body = {
    weights_dir: blobs.folder,
    decoder: composed.layout && layoutOnWire({ ...composed.layout, ...replay }),
    ...fields,
  };
  const { body: report } = await worker.call({ op: 'load', body, tensors });
  return { report, ...callsOver((request, signal) => worker.call(request, signal)) };
}

/** Meanwhile, quantised models are rewritten without float16, whose rounding would hide a small fault. */
export async function inFloat32<Result>(work: () => Promise<Result>) {
  const spies = (['halvesCache', 'halvesProducts'] as const).map((name) =>
    vi.spyOn(segments, name).mockReturnValue(false),
  );
  return work().finally(() => spies.forEach((spy) => spy.mockRestore()));
}

/** A sequence's name, a position and a length. */
export type Script = readonly (readonly [string, number, number])[];

/** The logits after each step of a script, through a chain of stages. No two steps bring the same text. */
export async function play(stages: StageCalls[], manifest: LanguageManifest, script: Script) {
  const { name, dtype } = manifest.token_input;
  const logits: Tensor[] = [];
  for (const [index, [sequence, position, length]] of script.entries()) {
    const ids = Array.from({ length }, (_, token) => (index * 53 + token * token * 7 + 11) % 256);
    // A stage may read what any stage before it has made.
    const tensors = [tensorOf(name, dtype, [1, length], ids)];
    for (const stage of stages) {
      await stage.claim(sequence);
      const [made] = await stage.step([{ sequence, position, length, tensors, logits: true }], 0);
      (stage === stages.at(-1) ? logits : tensors).push(...made.tensors);
    }
  }
  return logits;
}
