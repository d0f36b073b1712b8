import type { DecoderLayout } from '../../../shared/decoder/layout.ts';
import type { Step, StepResult } from '../../../shared/decoder/step.ts';
import { at } from '../../../shared/lists.ts';
import { valuesOf } from '../../../shared/tensor-values.ts';
import { describeTensor, type TensorInfo } from '../../../shared/tensor.ts';
import { peerFailed } from '../peer-words.ts';

/** Throws unless a peer's hidden states could be right. Else the next stage would take the blame. */
export function checkResults(
  { outputs }: DecoderLayout,
  ports: readonly TensorInfo[],
  hiddenSize: number,
  steps: readonly Step[],
  results: readonly StepResult[],
): void {
  results.forEach(({ tensors }, index) => {
    for (const name of outputs) {
      const tensor = tensors.find((candidate) => candidate.name === name);
      if (!tensor) throw peerFailed(`Its result lacks "${name}".`);
      const dtype = ports.find((port) => port.name === name)?.dtype ?? tensor.dtype;
      if (
        tensor.dtype !== dtype ||
        tensor.shape.join() !== `1,${at(steps, index).length},${hiddenSize}`
      )
        throw peerFailed(`Its result "${name}" is ${describeTensor(tensor)}.`);
      const values = valuesOf(tensor);
      if (values instanceof Float32Array && values.some((value) => !Number.isFinite(value)))
        throw peerFailed(`Its result "${name}" is not finite.`);
    }
  });
}
