import type { DeviceInfo } from '../../shared/devices.ts';
import { StagecoachError } from '../../shared/errors.ts';
import type { LoadReport } from '../../shared/protocol/messages.ts';
import { valuesOf } from '../../shared/tensor-values.ts';
import { describeTensor, type Tensor } from '../../shared/tensor.ts';

/** Of an output's largest magnitude. They leave room for a device that computes in float16. */
export const TOLERANCES = { graph: 0.01, decoder: 0.05 };

/** Providers hand nodes back to the CPU without an error, so the assignment is checked. */
export function checkPlacement(
  { provider }: DeviceInfo,
  report: LoadReport,
  minFraction: number,
): void {
  const { fraction_on_target: ofNodes, weight_fraction_on_target: ofWeights } = report;
  const fraction = ofWeights ?? ofNodes;
  if (fraction !== null && ofNodes !== 0 && fraction >= minFraction) return;
  const took = ofNodes === null ? 'an unknown fraction' : `a fraction of ${ofNodes.toFixed(3)}`;
  const weights = ofWeights === null ? '' : ` and ${ofWeights.toFixed(3)} of the weights`;
  const left = Object.entries(report.fallback_ops)
    .sort((a, b) => b[1] - a[1])
    .map(([operator, count]) => `${count} ${operator}`);
  throw new StagecoachError(
    'execution_provider_declined_graph',
    `${provider} took ${took} of the nodes${weights}; the stage needs ${minFraction}.` +
      (left.length > 0 ? ` It left to the CPU: ${left.slice(0, 12).join(', ')}.` : ''),
    "Allow another device for this stage, export the graph for this one, or lower the stage's min_fraction_on_target.",
  );
}

/** How far outputs are from the expected ones, as a share of their size, and where they are worst. */
export interface Deviation {
  readonly error: number;
  readonly how: string;
}

export function deviationOf(outputs: readonly Tensor[], expected: readonly Tensor[]): Deviation {
  const deviations = expected.map((reference, index) => {
    const output = outputs.find(({ name }) => name === reference.name) ?? outputs[index];
    const subject = `the output "${reference.name}"`;
    if (output?.shape.join() !== reference.shape.join()) {
      const got = output ? describeTensor(output) : 'missing';
      return { error: Infinity, how: `${subject} is ${got}, not ${describeTensor(reference)}` };
    }
    const error = relativeError(output, reference);
    return Number.isFinite(error)
      ? { error, how: `${subject} is off by ${error.toPrecision(3)} of its size` }
      : { error: Infinity, how: `${subject} is not a finite number where it should be` };
  });
  return deviations.reduce((worst, next) => (next.error > worst.error ? next : worst), {
    error: 0,
    how: '',
  });
}

/** Providers also compute wrong numbers without an error, so the outputs are compared. */
export function checkNumbers(
  { provider }: DeviceInfo,
  { error, how }: Deviation,
  tolerance: number,
): void {
  if (error <= tolerance) return;
  throw new StagecoachError(
    'numeric_gate_failed',
    `On ${provider}, ${how}; the tolerance is ${tolerance}.`,
    "Update the device's driver, or allow another device for this stage.",
  );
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
