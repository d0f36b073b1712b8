// Attention to an encoder's output. Its keys and values are static state: computed once, and then only read.
import { ENCODED } from '../../../shared/decoder/state.ts';
import { attendToAll } from './encoder.ts';
import { apply, reshape, type Value } from './graph.ts';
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
  const project = (input: Value, name: string): Value =>
    linear(input, name, width, { bias: true, precision: 'sensitive' });
  const kept = (role: string, name: string): Value => {
    const suffix = `cross_${role}.${graph.layer?.index ?? 0}`;
    const ports = { past: `past_${suffix}`, present: `present_${suffix}` };
    const source = [positions, width];
    graph.block.state.push({
      kind: 'static',
      ...ports,
      dtype: 'float32',
      shape: [heads, positions, size],
      source,
    });
    const projected = project({ graph, name: ENCODED, width }, name);
    const split = reshape(projected, [heads, size], `${projected.name}/heads`);
    apply('Transpose', split, [], ports.present, { perm: [0n, 2n, 1n, 3n] });
    return { graph, name: ports.past, width };
  };
  // The fused operator reads keys and values that are laid out by heads where they lie.
  const attended = attendToAll([project(x, query), kept('key', key), kept('value', value)], {
    heads,
  });
  return linear(attended, output, width, { bias: true });
}
