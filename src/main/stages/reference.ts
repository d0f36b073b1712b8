import { deviceOf } from '../../shared/devices.ts';
import { CPU_PROVIDER } from '../../shared/protocol/providers.ts';
import type { StageFigures } from '../../shared/status.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { estimateBytes } from '../machine/estimate.ts';
import { hasPrecompiledBlock } from '../models/inspect-block.ts';
import { composeReference } from '../models/lower/for-device.ts';
import { isDecoder } from '../models/manifest.ts';
import { TooLong } from './confinement.ts';
import { loadOn } from './load.ts';
import type { WorkerReservation } from './reservation.ts';
import { SAMPLE_TOKENS, type SampleRun } from './sample-run.ts';
import type { StageSpec } from './spec.ts';

/** The outputs that a device should give for the sample run. */
export interface Reference {
  readonly outputs: readonly Tensor[];
  readonly source: StageFigures['verified'];
}

/** The CPU's outputs. For a graph that the CPU can't run, those that its author gave. */
export async function findReference(
  spec: StageSpec,
  reservation: WorkerReservation,
  sample: SampleRun,
): Promise<Reference> {
  const { blobs } = spec.host;
  const { manifest } = spec.model;
  const given = sample.givenOutputs && {
    outputs: sample.givenOutputs,
    source: 'example' as const,
  };
  if (await hasPrecompiledBlock(blobs, manifest, spec.part))
    return given ?? { outputs: [], source: isDecoder(manifest) ? 'itself' : 'unverified' };
  const { context, slots } = spec.part;
  const part = {
    ...spec.part,
    context: Math.min(context, SAMPLE_TOKENS),
    slots: Math.min(slots, 1),
  };
  const composed = await composeReference(blobs, manifest, part);
  const load = { ...spec.loadOptions, composed, device: deviceOf(CPU_PROVIDER) };
  await reservation.cover(estimateBytes(manifest, part));
  const compute = async (): Promise<readonly Tensor[]> => {
    const worker = await reservation.startWorker();
    try {
      const { calls } = await loadOn(worker, load, reservation.signal);
      return await sample.run(calls, reservation.signal);
    } finally {
      await worker.retire();
    }
  };
  try {
    return { outputs: await reservation.retryingWithMoreMemory(compute), source: 'cpu' };
  } catch (error) {
    // Give up, or the CPU, as the last of the devices, would use up the same time again.
    if (error instanceof TooLong) void reservation.close(error);
    else if (given) return given;
    throw error;
  }
}
