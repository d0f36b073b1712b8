// The layers of a transformer that sees all its input at once: BERT, ViT, Whisper's encoder, a vision tower.
import { at } from '../../../shared/lists.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { add, apply, gelu, sigmoid, scaled, silu, type Graph, type Value } from './graph.ts';
import { linear } from './linear.ts';

/** Reads `NAME.weight`, and `NAME.bias` unless it has none. */
export function layerNorm(x: Value, name: string, epsilon: number, { bias = true } = {}): Value {
  const { graph, width } = x;
  const parts = bias ? ['weight', 'bias'] : ['weight'];
  const weights = parts.map((part) => graph.parameter(`${name}.${part}`, { shape: [width] }));
  return apply('LayerNormalization', x, weights, graph.scoped(name), { axis: -1n, epsilon });
}

/** The norm of a sum, as it follows each branch of a BERT layer. */
export function normOfSum(x: Value, branch: Value, name: string, epsilon: number): Value {
  return layerNorm(add(x, branch, `${name}/sum`), name, epsilon);
}

const exactGelu = (x: Value): Value => apply('Gelu', x);

/** By transformers' names. Its three forms of GELU differ by up to 0.02. */
export const ACTIVATIONS = {
  gelu: exactGelu,
  gelu_python: exactGelu,
  gelu_new: gelu,
  gelu_fast: gelu,
  gelu_pytorch_tanh: gelu,
  quick_gelu: (x: Value): Value => apply('Mul', x, [sigmoid(scaled(x, 1.702)).name]),
  relu: (x: Value): Value => apply('Relu', x),
  silu,
  swish: silu,
  tanh: (x: Value): Value => apply('Tanh', x),
};
export type Activation = (x: Value) => Value;

/** The MLP `down(activation(up(x)))`, with biases. */
export function plainMlp(
  x: Value,
  [up, down]: readonly [string, string],
  width: number,
  activation: Activation,
): Value {
  return linear(activation(linear(x, up, width, { bias: true })), down, x.width, { bias: true });
}

export interface FullAttention {
  readonly heads: number;
  /** What the scores are multiplied by. Without it, they are divided by the root of the heads' size. */
  readonly scale?: number;
  /** From `paddingMask`. Without it or a bias, the CPU never holds all the scores at once. */
  readonly mask?: string;
  /** Is added to the scores: `[batch or 1, heads or 1, queries, keys]`. */
  readonly bias?: string;
}

/** Each query attends to all keys, of which there may be more or fewer than queries. */
export function attendToAll(
  [query, key, value]: readonly [Value, Value, Value],
  { heads, scale, mask = '', bias = '' }: FullAttention,
): Value {
  // The empty place is for the projections' biases, which have been added already.
  const others = [key.name, value.name, '', mask, bias];
  while (others.at(-1) === '') others.pop();
  const attributes = { num_heads: BigInt(heads), scale: scale ?? (query.width / heads) ** -0.5 };
  const name = `${query.name}/attention`;
  const attended = apply('com.microsoft:MultiHeadAttention', query, others, name, attributes);
  return { ...attended, width: value.width };
}

/**
 * Projects `x` by the first three names, attends, and projects by the fourth. A bias that the files lack is
 * zero. `queries` are those of its tokens whose results are needed.
 */
export function selfAttention(
  x: Value,
  names: readonly [query: string, key: string, value: string, output: string],
  attention: FullAttention,
  queries = x,
): Value {
  const project = (index: number): Value =>
    linear(index === 0 ? queries : x, at(names, index), x.width, {
      bias: true,
      precision: 'sensitive',
    });
  const attended = attendToAll([project(0), project(1), project(2)], attention);
  return linear(attended, names[3], x.width, { bias: true });
}

/** The input `attention_mask`, as `attendToAll` takes it. */
export function paddingMask(graph: Graph): string {
  return graph.node('Cast', ['attention_mask'], ['padding_mask'], {
    to: BigInt(DTYPES.int32.onnx),
  });
}

/** The state of each text's or picture's first token, as `[batch, width]`. */
export function firstToken(x: Value): Value {
  const index = x.graph.constant(`${x.name}/zero`, 'int64', [0], []);
  return apply('Gather', x, [index], `${x.name}/first`, { axis: 1n });
}

/** The same as a sequence of one token: `[batch, 1, width]`. */
export function onlyFirstToken(x: Value): Value {
  const indexes = x.graph.constant(`${x.name}/zeros`, 'int64', [0]);
  return apply('Gather', x, [indexes], `${x.name}/only_first`, { axis: 1n });
}
