// The gate for a precompiled language model, which the CPU can't run. Its publisher compiled a prompt's
// chunks and single tokens apart, so the one is compared with the other. That finds a graph or a cache that is
// broken or wrongly driven. It can't find a fault that both have, such as weights that were quantised badly.
import type { Step, StepResult } from '../../shared/decoder/step.ts';
import type { DeviceInfo } from '../../shared/devices.ts';
import { StagecoachError } from '../../shared/errors.ts';
import type { StageCalls } from '../../shared/protocol/stage-calls.ts';
import { valuesOf } from '../../shared/tensor-values.ts';
import { tokensOf, type Tensor } from '../../shared/tensor.ts';
import { DRIVER_REMEDY, nameOf } from './gate.ts';
import type { SampleRun } from './sample-run.ts';

/** Both sides round their activations, some to 8 bits. Unrelated logits differ by 100% or more. */
export const SELF_TOLERANCE = 0.25;

/** The sample's outputs, with each step taken one token at a time. */
export async function outputsByToken(
  sample: SampleRun,
  calls: StageCalls,
  device: DeviceInfo,
  signal: AbortSignal,
): Promise<readonly Tensor[]> {
  const step: StageCalls['step'] = async (steps, epoch) => {
    let results: StepResult[] = [];
    for (const single of steps.flatMap(byToken))
      results = [...(await calls.step([single], epoch, signal))];
    return results;
  };
  const outputs = await sample.run({ ...calls, step }, signal);
  if (outputs.every(variesFinitely)) return outputs;
  throw new StagecoachError(
    'numeric_gate_failed',
    `${nameOf(device)} gives wrong results: its logits are all the same, or not numbers.`,
    DRIVER_REMEDY,
  );
}

function byToken(step: Step): Step[] {
  return Array.from({ length: step.length }, (_, index) => ({
    ...step,
    position: step.position + index,
    length: 1,
    tensors: step.tensors.map((tensor) => tokensOf(tensor, index, 1)),
  }));
}

function variesFinitely(logits: Tensor): boolean {
  const values = Array.from<number | bigint, number>(valuesOf(logits), Number);
  return !values.some(Number.isNaN) && new Set(values.filter(Number.isFinite)).size > 1;
}
