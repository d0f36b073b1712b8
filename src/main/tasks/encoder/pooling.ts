// The arithmetic of sentence-transformers' modules, which make one vector of an encoder's states.
import { StagecoachError } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import { numbersOf, valuesOf } from '../../../shared/tensor-values.ts';
import type { Tensor } from '../../../shared/tensor.ts';
import type { Activation, BlobRef, Pooling, Step } from '../../models/manifest.ts';

const LAYER_NORM_EPSILON = 1e-5;

const clamp = (x: number, low: number, high: number): number => Math.min(Math.max(x, low), high);
const sigmoid = (x: number): number => 1 / (1 + Math.exp(-x));
const softplus = (x: number): number => Math.max(x, 0) + Math.log1p(Math.exp(-Math.abs(x)));
const elu = (x: number, alpha = 1): number => (x > 0 ? x : alpha * Math.expm1(x));

/** The standard normal distribution function, computed by a series whose terms all have the sign of `x`. */
function normalShare(x: number): number {
  if (Math.abs(x) > 8) return x > 0 ? 1 : 0;
  let total = x;
  for (let term = x, odd = 3; Math.abs(term) > 1e-12 * Math.abs(total); odd += 2)
    total += term *= (x * x) / odd;
  return 0.5 + (total * Math.exp((-x * x) / 2)) / Math.sqrt(2 * Math.PI);
}

/** These use PyTorch's default parameters, since a saved model keeps only an activation's name. */
const ACTIVATIONS: Record<Activation, (x: number) => number> = {
  CELU: elu,
  ELU: elu,
  GELU: (x) => x * normalShare(x),
  Hardsigmoid: (x) => clamp(x / 6 + 0.5, 0, 1),
  Hardswish: (x) => x * clamp(x / 6 + 0.5, 0, 1),
  Hardtanh: (x) => clamp(x, -1, 1),
  Identity: (x) => x,
  LeakyReLU: (x) => (x > 0 ? x : 0.01 * x),
  LogSigmoid: (x) => -softplus(-x),
  Mish: (x) => x * Math.tanh(softplus(x)),
  ReLU: (x) => Math.max(x, 0),
  ReLU6: (x) => clamp(x, 0, 6),
  SELU: (x) => 1.050700987355 * elu(x, 1.673263242354),
  Sigmoid: sigmoid,
  SiLU: (x) => x * sigmoid(x),
  Softplus: softplus,
  Softsign: (x) => x / (1 + Math.abs(x)),
  Tanh: Math.tanh,
  Tanhshrink: (x) => x - Math.tanh(x),
};

/** One vector for each mode, joined. Only the rows from `start` up to `end` count. */
export function pool(
  states: Tensor,
  modes: readonly Pooling[],
  { start, end }: { start: number; end: number },
): Float32Array {
  const width = states.shape.at(-1) ?? 0;
  const values =
    states.dtype === 'float32'
      ? (valuesOf(states) as Float32Array)
      : Float32Array.from(numbersOf(states));
  const count = end - start;
  const divisors = {
    first: 1,
    last: 1,
    max: 1,
    mean: count,
    mean_sqrt_len_tokens: Math.sqrt(count),
    weightedmean: (count * (start + 1 + end)) / 2,
  };
  const vector = new Float32Array(modes.length * width);
  modes.forEach((mode, place) => {
    const isMax = mode === 'max';
    const totals = new Float64Array(width).fill(isMax ? -Infinity : 0);
    const last = mode === 'first' ? start : end - 1;
    for (let row = mode === 'last' ? last : start; row <= last; row++) {
      const weight = mode === 'weightedmean' ? row + 1 : 1;
      for (let column = 0; column < width; column++) {
        const total = totals[column] ?? 0;
        const value = values[row * width + column] ?? NaN;
        totals[column] = isMax ? Math.max(total, value) : total + value * weight;
      }
    }
    vector.set(
      totals.map((total) => total / divisors[mode]),
      place * width,
    );
  });
  return vector;
}

export function normalized(vector: Float32Array): Float32Array {
  const length = Math.max(Math.sqrt(sum(vector.map((value) => value * value))), 1e-12);
  return vector.map((value) => value / length);
}

function misfit(): StagecoachError {
  const message = "The model's modules don't fit the size of its graph's output.";
  return new StagecoachError('manifest_invalid', message, 'Check that they belong together.');
}

function multiply(matrix: Float32Array, vector: Float32Array): Float32Array {
  const { length } = vector;
  if (matrix.length % length !== 0) throw misfit();
  return Float32Array.from({ length: matrix.length / length }, (_, row) => {
    let total = 0;
    for (let column = 0; column < length; column++)
      total += (matrix[row * length + column] ?? 0) * (vector[column] ?? 0);
    return total;
  });
}

function add(vector: Float32Array, other: Float32Array): Float32Array {
  if (other.length !== vector.length) throw misfit();
  return vector.map((value, index) => value + (other[index] ?? 0));
}

export function applyStep(
  step: Step,
  vector: Float32Array,
  floatsOf: (blob: BlobRef) => Float32Array,
): Float32Array {
  switch (step.kind) {
    case 'normalize':
      return normalized(vector);
    case 'layer_norm': {
      const mean = sum(vector) / vector.length;
      const variance = sum(vector.map((value) => (value - mean) ** 2)) / vector.length;
      const [weight, spread] = [floatsOf(step.weight), Math.sqrt(variance + LAYER_NORM_EPSILON)];
      const scaled = vector.map((value, index) => ((value - mean) / spread) * (weight[index] ?? 0));
      return add(scaled, floatsOf(step.bias));
    }
    case 'dense': {
      const { weight, bias, activation, residual } = step;
      const product = multiply(floatsOf(weight), vector);
      const linear = bias ? add(product, floatsOf(bias)) : product;
      const result = linear.map((value) => ACTIVATIONS[activation](value));
      if (residual === false) return result;
      return add(result, residual === true ? vector : multiply(floatsOf(residual), vector));
    }
  }
}
