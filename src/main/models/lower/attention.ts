import type { NodeProto, TensorProto } from 'onnx-buf';
import type { KvTensor } from '../../../shared/decoder/state.ts';
import { at } from '../../../shared/lists.ts';
import { attributeNamed, integerAttribute } from '../nodes.ts';
import { unfixable, type FixedEdit } from './fixed-frame.ts';
import { pairsIn, rotate } from './rotary.ts';

const UNDERSTOOD = [
  'do_rotary',
  'kv_num_heads',
  'local_window_size',
  'num_heads',
  'rotary_interleaved',
  'scale',
  'softcap',
];
/** Attributes that change nothing at these values. */
const NEUTRAL: Partial<Record<string, bigint[]>> = {
  causal: [1n],
  qk_output: [0n],
  smooth_softmax: [0n, -1n],
};
const FIRST_EXTRA_INPUT = 10;
const EXTRA_INPUTS = ['attention_bias', 'head_sink', 'k_scale', 'v_scale', 'q_norm_weight'];

/** What a `GroupQueryAttention` uses that `plainAttention` has no counterpart for. */
function unknownFeature(node: NodeProto): string | undefined {
  const attribute = node.attribute.find(
    ({ name, i }) => !UNDERSTOOD.includes(name) && !NEUTRAL[name]?.includes(i),
  );
  const extra = node.input.slice(FIRST_EXTRA_INPUT).findIndex(Boolean);
  if (extra >= 0) return EXTRA_INPUTS[extra] ?? `input ${FIRST_EXTRA_INPUT + extra}`;
  return node.output[3] ? 'output_qk' : attribute?.name;
}

/**
 * Adds plain operators for one `GroupQueryAttention` over a fixed cache. No tensor has more than
 * four axes, and the keys are not repeated: a group's query heads become rows of one product.
 */
export function plainAttention(
  edit: FixedEdit,
  node: NodeProto,
  [keys, values]: readonly [KvTensor, KvTensor],
  constants: ReadonlyMap<string, TensorProto>,
): void {
  const feature = unknownFeature(node);
  if (feature) throw unfixable(`its GroupQueryAttention uses "${feature}"`);
  const { tokens, context, writer } = edit.frame;
  const { dtype, size, heads: groups } = keys;
  const output = at(node.output, 0);
  const heads = integerAttribute(node, 'num_heads');
  const step = (operator: string, name: string, ...inputs: string[]): string =>
    edit.node(operator, inputs, `${output}/${name}`);
  const times = (input: string, name: string, factor: number): string =>
    step('Mul', name, input, edit.constant(dtype, factor));

  const turn = (input: string): string => {
    if (!integerAttribute(node, 'do_rotary')) return input;
    const [cos = '', sin = '', given] = node.input.slice(7);
    const pairs = pairsIn(constants.get(cos));
    if (!pairs) throw unfixable(`its rotary table "${cos}" changes with the length of the text`);
    return rotate(edit, input, {
      positions: given?.length ? given : edit.feed({ role: 'positions', dtype: 'int32' }),
      // A compiled graph holds its own copy, so it gets only the rows that it can reach.
      tables: [cos, sin].map((table) => edit.slice(table, `${table}/reached`, 0, [0, context])),
      pairs,
      interleaved: integerAttribute(node, 'rotary_interleaved') !== 0,
      isPartial: 2 * pairs < size,
    });
  };
  /** The query, key or value as `[1, heads, tokens, size]`. */
  const split = (index: number, name: string, first: number, count: number): string => {
    const span = [first * size, (first + count) * size] as const;
    const isPacked = !node.input[1];
    const flat = isPacked
      ? edit.slice(at(node.input, 0), `${output}/${name}/flat`, 2, span)
      : at(node.input, index);
    const byToken = edit.reshape(flat, `${output}/${name}/heads`, [1, tokens, count, size]);
    return edit.transpose(name === 'value' ? byToken : turn(byToken), `${output}/${name}`, SWAP);
  };
  const withPast = (cache: KvTensor, fresh: string): string => {
    const stored = edit.store(cache, fresh);
    if (writer === 'graph') return stored;
    return edit.node('Concat', [cache.past, fresh], `${fresh}/all`, { axis: 2n });
  };
  const allKeys = withPast(keys, split(1, 'key', heads, groups));
  const allValues = withPast(values, split(2, 'value', heads + groups, groups));

  const stated = attributeNamed(node, 'scale')?.f ?? 0;
  const cap = attributeNamed(node, 'softcap')?.f ?? 0;
  const scale = stated === 0 ? 1 / Math.sqrt(size) : stated;
  // Scaled before the product, which could otherwise overflow in float16.
  const query = times(split(0, 'query', 0, heads), 'scaled', cap > 0 ? scale / cap : scale);
  const grouped = (input: string): string =>
    edit.reshape(input, `${input}/grouped`, [1, groups, (heads / groups) * tokens, -1]);
  const byHead = (input: string): string =>
    edit.reshape(input, `${input}/by_head`, [1, heads, tokens, -1]);
  const columns = edit.transpose(allKeys, `${output}/columns`, [0, 1, 3, 2]);
  let scores = byHead(step('MatMul', 'scores', grouped(query), columns));
  if (cap > 0) scores = times(step('Tanh', 'bent', scores), 'capped', cap);
  const window = integerAttribute(node, 'local_window_size');
  const bias = edit.feed({ role: 'bias', dtype, ...(window > 0 && { window }) });
  const masked = step('Add', 'masked', scores, bias);
  const shares = edit.node('Softmax', [masked], `${output}/shares`, { axis: 3n });
  const mixed = byHead(step('MatMul', 'mixed', grouped(shares), allValues));
  edit.reshape(edit.transpose(mixed, `${output}/by_token`, SWAP), output, [1, tokens, -1]);
}

/** Between `[batch, tokens, heads, size]` and `[batch, heads, tokens, size]`. */
const SWAP = [0, 2, 1, 3];
