// Attention to an encoder's output. Its keys and values are static state: computed once, and then only read.
import { ENCODED } from '../../../shared/decoder/state.ts';
import { apply, reshape, scaled, type Value } from './graph.ts';
import { linear } from './linear.ts';

/** The encoder's output has `positions` rows as wide as `x`. A bias that the files lack is zero. */
export function attendToEncoded(
  x: Value,
  [query, key, value, output]: readonly [string, string, string, string],
  heads: number,
  positions: number,
): Value {
  const { graph, width } = x;
  const size = width / heads;
  const byHeads = (input: Value, name: string, order: bigint[], result?: string): Value => {
    const projected = linear(input, name, width, { bias: true, precision: 'sensitive' });
    const split = reshape(projected, [heads, size], `${projected.name}/heads`);
    return apply('Transpose', split, [], result, { perm: order });
  };
  const kept = (role: string, name: string, order: bigint[], shape: number[]): string => {
    const suffix = `cross_${role}.${graph.layer?.index ?? 0}`;
    const ports = { past: `past_${suffix}`, present: `present_${suffix}` };
    const source = [positions, width];
    graph.block.state.push({ kind: 'static', ...ports, dtype: 'float32', shape, source });
    byHeads({ graph, name: ENCODED, width }, name, order, ports.present);
    return ports.past;
  };
  // The keys are kept transposed, so that both products read their matrix in order.
  const keys = kept('key', key, [0n, 2n, 3n, 1n], [heads, size, positions]);
  const values = kept('value', value, [0n, 2n, 1n, 3n], [heads, positions, size]);
  const queries = scaled(byHeads(x, query, [0n, 2n, 1n, 3n]), size ** -0.5);
  const weights = apply('Softmax', apply('MatMul', queries, [keys]));
  const mixed = apply('MatMul', weights, [values]);
  const byTokens = apply('Transpose', mixed, [], undefined, { perm: [0n, 2n, 1n, 3n] });
  const joined = reshape(byTokens, [width], graph.scoped('cross_attention'));
  return linear(joined, output, width, { bias: true });
}
