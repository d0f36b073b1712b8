import { StagecoachError } from '../../shared/errors.ts';
import type { LoadReport } from '../../shared/protocol/messages.ts';
import type { Provider } from '../../shared/protocol/providers.ts';
import { valuesOf } from '../../shared/tensor-values.ts';
import { describeTensor, type Tensor } from '../../shared/tensor.ts';

const DEFAULT_MIN_FRACTION = 0.5;
/** Of an output's largest magnitude. It leaves room for a device that computes in float16. */
const DEFAULT_TOLERANCE = 0.01;
const REMEDY = 'Allow the CPU for this stage, or export the graph for that device.';

/** Providers hand nodes back to the CPU without an error, so the assignment is checked. */
export function checkPlacement(
  provider: Provider,
  report: LoadReport,
  minFraction = DEFAULT_MIN_FRACTION,
): void {
  const fraction = report.fraction_on_target;
  if (fraction !== null && fraction > 0 && fraction >= minFraction) return;
  const took = fraction === null ? 'an unknown fraction' : `a fraction of ${fraction.toFixed(3)}`;
  throw new StagecoachError(
    'execution_provider_declined_graph',
    `${provider.name} took ${took} of the nodes (${JSON.stringify(report.node_counts)}); the stage needs ${minFraction}.`,
    REMEDY,
  );
}

/** Providers also compute wrong numbers without an error, so the outputs are compared. */
export function checkNumbers(
  provider: Provider,
  outputs: readonly Tensor[],
  expected: readonly Tensor[],
  tolerance = DEFAULT_TOLERANCE,
): void {
  expected.forEach((reference, index) => {
    const output = outputs.find(({ name }) => name === reference.name) ?? outputs[index];
    const fail = (how: string): StagecoachError =>
      new StagecoachError(
        'numeric_gate_failed',
        `On ${provider.name}, the output "${reference.name}" ${how}.`,
        REMEDY,
      );
    if (output?.shape.join() !== reference.shape.join()) {
      throw fail(
        `is ${output ? describeTensor(output) : 'missing'}, not ${describeTensor(reference)}`,
      );
    }
    const error = relativeError(output, reference);
    if (!(error <= tolerance)) {
      throw fail(
        `is off from the CPU's by ${error.toPrecision(3)} of its size; the tolerance is ${tolerance}`,
      );
    }
  });
}

function relativeError(output: Tensor, reference: Tensor): number {
  const [actual, expected] = [valuesOf(output), valuesOf(reference)];
  let worst = 0;
  let size = Number.MIN_VALUE;
  for (let index = 0; index < expected.length; index++) {
    const [got, wanted] = [Number(actual[index]), Number(expected[index])];
    if (Number.isFinite(wanted)) size = Math.max(size, Math.abs(wanted));
    if (!Object.is(got, wanted)) worst = Math.max(worst, Math.abs(got - wanted));
  }
  return worst / size;
}
