// Layers over pictures and sound. Here a value is `[batch, width, ...places]`: its width is its channels.
import { apply, type Value } from './graph.ts';

export interface Convolution {
  /** Its size along each axis: two numbers for a picture, and one for sound. */
  readonly kernel: readonly number[];
  /** These are 1 and 0 unless given, and the same along each axis. */
  readonly stride?: number | readonly number[];
  readonly padding?: number;
  readonly bias?: boolean;
}

/** Reads `NAME.weight`, which stays float32. */
export function convolution(
  x: Value,
  name: string,
  width: number,
  { kernel, stride = 1, padding = 0, bias }: Convolution,
): Value {
  const { graph } = x;
  const weights = [graph.parameter(`${name}.weight`, { shape: [width, x.width, ...kernel] })];
  if (bias) weights.push(graph.parameter(`${name}.bias`, { shape: [width] }));
  const attributes = {
    kernel_shape: kernel.map(BigInt),
    strides: (typeof stride === 'number' ? kernel.map(() => stride) : stride).map(BigInt),
    pads: [...kernel, ...kernel].map(() => BigInt(padding)),
  };
  return { ...apply('Conv', x, weights, graph.scoped(name), attributes), width };
}

/** The runtime folds this into the convolution before it, as it loads. */
export function batchNorm(x: Value, name: string, epsilon = 1e-5): Value {
  const weights = ['weight', 'bias', 'running_mean', 'running_var'].map((part) =>
    x.graph.parameter(`${name}.${part}`, { shape: [x.width] }),
  );
  return apply('BatchNormalization', x, weights, x.graph.scoped(name), { epsilon });
}

/** Makes a token of each place, row by row: `[batch, tokens, width]`. */
export function asTokens(x: Value): Value {
  const shape = x.graph.constant(`${x.name}/flat/shape`, 'int64', [0, x.width, -1]);
  const flat = apply('Reshape', x, [shape], `${x.name}/flat`);
  return apply('Transpose', flat, [], `${x.name}/tokens`, { perm: [0n, 2n, 1n] });
}

/** Cuts a picture into patches of this height and width, and projects each to a token. */
export function patchTokens(
  picture: Value,
  name: string,
  width: number,
  patch: readonly [height: number, width: number],
  { bias = true } = {},
): Value {
  return asTokens(convolution(picture, name, width, { kernel: patch, stride: patch, bias }));
}
