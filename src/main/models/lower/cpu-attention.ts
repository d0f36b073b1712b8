// Attention on the CPU, between an NPU's graphs, as in Qualcomm's own recipes. Its compiler runs out of
// memory on attention over 6,144 positions or more. This way it never sees the cache, so one graph serves
// any context. No option keeps a node from a plugin, but none that needs fixed shapes takes a free one.
import type { NodeProto } from 'onnx-buf';
import type { KvTensor } from '../../../shared/decoder/state.ts';
import { at } from '../../../shared/lists.ts';
import { attributeNamed, integerAttribute, makeNode } from '../nodes.ts';
import { projectionOf, unfixable, type FixedEdit } from './attention.ts';
import { GQA_INPUT } from './windows.ts';

/** Keeps a `GroupQueryAttention`, which then extends a cache of any length in place, by a chunk's real tokens. */
export function attentionOnCpu(edit: FixedEdit, node: NodeProto, keys: KvTensor): void {
  const hasMore = node.input.some(
    (name, index) => name && index >= GQA_INPUT.bias && index !== GQA_INPUT.sinks,
  );
  if (hasMore || node.output[3])
    throw unfixable('its GroupQueryAttention has a bias, a quantised cache or norms of its own');
  const { tokens } = edit.frame;
  const { dtype, size } = keys;
  const output = at(node.output, 0);
  const own = (name: string): string => `${output}/${name}`;
  const feed = (role: 'length' | 'rows' | 'last_position' | 'end'): string =>
    edit.feed({ role, dtype: 'int32' });
  const real = (input: string): string => {
    if (tokens === 1) return input;
    const [start, axis] = [edit.constant('int32', [0]), edit.constant('int32', [1])];
    return edit.node('Slice', [input, start, feed('length'), axis], `${input}/real`);
  };

  const [query, key, value] = ([0, 1, 2] as const).map((index) =>
    projectionOf(edit, node, keys, index),
  ) as [string, string, string];
  // Scaled before the product, which an arm64 processor sums in float16.
  const stated = attributeNamed(node, 'scale')?.f ?? 0;
  const scale = edit.constant(dtype, stated === 0 ? 1 / Math.sqrt(size) : stated);
  const scaled = edit.node('Mul', [query, scale], own('scaled'));
  const input = [...[scaled, key, value].map(real), ...node.input.slice(GQA_INPUT.pastKeys)];
  input[GQA_INPUT.lastIndexes] = feed('last_position');
  input[GQA_INPUT.length] = feed('end');
  for (const index of [GQA_INPUT.cosines, GQA_INPUT.sines]) {
    const table = input[index];
    if (table) input[index] = edit.slice(table, `${table}/reached`, 0, [0, edit.positions]);
  }
  const positions = input[GQA_INPUT.positions];
  if (positions) input[GQA_INPUT.positions] = real(positions);

  const attended = edit.keep({
    ...node,
    input,
    output: node.output.with(0, own('attended')),
    attribute: [
      ...node.attribute.filter(({ name }) => name !== 'scale'),
      ...makeNode(node.opType, [], [output], { scale: 1 }).attribute,
    ],
  });
  const padded =
    tokens === 1
      ? attended
      : edit.node('Gather', [attended, feed('rows')], own('padded'), { axis: 1n });
  edit.reshape(padded, output, [1, tokens, integerAttribute(node, 'num_heads') * size]);
}
