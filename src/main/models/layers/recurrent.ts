// Layers that keep a state of fixed size in place of keys and values.
import { apply, type Value } from './graph.ts';
import type { LinearOptions } from './linear.ts';
import { eachHead, normalize } from './norms.ts';

/** Mixes each channel with its own last `kernel - 1` values, which are the layer's state. */
export function causalConvolution(
  x: Value,
  name: string,
  kernel: number,
  { bias }: Pick<LinearOptions, 'bias'> = {},
): Value {
  const { graph, width } = x;
  const swapAxes = (value: Value): Value =>
    apply('Transpose', value, [], undefined, { perm: [0n, 2n, 1n] });
  const isBiased = bias && graph.found?.has(graph.scoped(`${name}.bias`)) !== false;
  const { past, present } = graph.recurrentState('conv', [width, kernel - 1]);
  const inputs = [
    // The operator takes `[batch, channels, tokens]`.
    swapAxes(x).name,
    graph.parameter(`${name}.weight`, { shape: [width, 1, kernel] }),
    isBiased ? graph.parameter(`${name}.bias`, { shape: [width] }) : '',
    past,
  ];
  const outputs = [graph.scoped(name), present];
  const mixed = graph.node('com.microsoft:CausalConvWithState', inputs, outputs, { ndim: 1n });
  return swapAxes({ graph, name: mixed, width });
}

/**
 * Linear attention by the gated delta rule (Yang, Kautz and Hatamizadeh, 2024). Each value head has a
 * matrix that maps keys to values. For every token, the matrix fades by `exp(decay)`, is corrected by
 * the share `beta` of its error on the token's key and value, and is then read with the query.
 */
export function gatedDeltaRule(
  { query, key, value, decay, beta }: Record<'query' | 'key' | 'value' | 'decay' | 'beta', Value>,
  keySize: number,
): Value {
  const { graph, width } = value;
  const heads = beta.width;
  const { past, present } = graph.recurrentState('recurrent', [heads, keySize, width / heads]);
  const [unitQuery, unitKey] = [unitLength(query, keySize), unitLength(key, keySize)];
  // This rule, and queries divided by the root of their size, are the operator's defaults.
  const name = graph.node(
    'com.microsoft:LinearAttention',
    [unitQuery.name, unitKey.name, value.name, past, decay.name, beta.name],
    [graph.scoped('linear_attention'), present],
    { q_num_heads: BigInt(query.width / keySize), kv_num_heads: BigInt(heads) },
  );
  return { graph, name, width };
}

/** Divides each head by `sqrt(its sum of squares + 1e-6)`, which an RMS norm does in one operator. */
function unitLength(x: Value, size: number): Value {
  const weights = Array.from({ length: size }, () => size ** -0.5);
  const weight = x.graph.constant(`${x.name}/unit_weight`, 'float32', weights);
  return eachHead(x, size, (heads) => normalize(heads, weight, 1e-6 / size, `${x.name}/unit`));
}
