// From 32 tokens on, WebGPU's fused attention takes another program, which gives wrong numbers on software
// Vulkan (SwiftShader and Mesa's). So an adapter that the system doesn't list gets its prompts in shorter steps.
import type { DecoderLayout } from '../../shared/decoder/layout.ts';
import { isKv } from '../../shared/decoder/state.ts';
import type { Step, StepResult } from '../../shared/decoder/step.ts';
import { isDefaultAdapter, type DeviceInfo } from '../../shared/devices.ts';
import { at, sum } from '../../shared/lists.ts';
import type { StageCalls } from '../../shared/protocol/stage-calls.ts';
import { findTensor, tokensOf, type Tensor } from '../../shared/tensor.ts';

const MOST_TOKENS = 31;

/** Returns the same calls for any other device. */
export function inShortSteps(
  calls: StageCalls,
  device: DeviceInfo,
  layout: DecoderLayout | undefined,
): StageCalls {
  const hasFusedAttention = layout?.cache_on_device && layout.state.some(isKv);
  if (!hasFusedAttention || device.ep !== 'webgpu' || !isDefaultAdapter(device)) return calls;
  return {
    ...calls,
    step(steps, epoch, signal) {
      if (steps.every(({ length }) => length <= MOST_TOKENS))
        return calls.step(steps, epoch, signal);
      // All are sent at once, so that no other call comes between them.
      const run = async (step: Step): Promise<StepResult> => {
        const runs = cut(step, layout).map((piece) => calls.step([piece], epoch, signal));
        return joined((await Promise.all(runs)).flat(), layout);
      };
      return Promise.all(steps.map(run));
    },
  };
}

/** The last piece is a full one, so that it holds any draft. */
function cut(step: Step, { inputs }: DecoderLayout): Step[] {
  const { sequence, position, length, long, snapshot, scoring } = step;
  const count = Math.ceil(length / MOST_TOKENS);
  return Array.from({ length: count }, (_, index) => {
    const end = length - (count - 1 - index) * MOST_TOKENS;
    const start = Math.max(end - MOST_TOKENS, 0);
    const targets = scoring?.targets.slice(start, end) ?? [];
    const isLast = end === length;
    return {
      ...(isLast ? step : { sequence, long }),
      position: position + start,
      length: end - start,
      snapshot: start === 0 ? snapshot : undefined,
      scoring: scoring && (isLast || targets.length > 0) ? { ...scoring, targets } : undefined,
      tensors: step.tensors.flatMap((tensor) =>
        inputs.includes(tensor.name) ? tokensOf(tensor, start, end - start) : isLast ? tensor : [],
      ),
    };
  });
}

function joined(results: readonly StepResult[], { outputs }: DecoderLayout): StepResult {
  const last = at(results, results.length - 1);
  const whole = (tensor: Tensor): Tensor => {
    const pieces = results.map(({ tensors }) => findTensor(tensors, tensor.name));
    const shape = tensor.shape.with(1, sum(pieces.map((piece) => at(piece.shape, 1))));
    return { ...tensor, shape, data: Buffer.concat(pieces.map(({ data }) => data)) };
  };
  const isScored = results.some(({ scores }) => scores);
  return {
    ...last,
    scores: isScored ? results.flatMap(({ scores = [] }) => scores) : undefined,
    tensors: last.tensors.map((tensor) => (outputs.includes(tensor.name) ? whole(tensor) : tensor)),
  };
}
