// Attention and linear attention in plain operators, for a fixed number of tokens of one sequence.
import type { ModelProto, NodeProto, TensorProto, ValueInfoProto } from 'onnx-buf';
import { feedShape, type Frame } from '../../../shared/decoder/fixed-feeds.ts';
import type { FixedFeed } from '../../../shared/decoder/layout.ts';
import type { KvTensor, RecurrentTensor } from '../../../shared/decoder/state.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { attributeNamed, integerAttribute, makeNode, textAttribute } from '../nodes.ts';
import { declare, graphOf } from '../ports.ts';
import { Edit, TO_THE_END, type Span } from './edit.ts';
import { pairsIn, rotate } from './rotary.ts';

/** The edit that makes one graph of a fixed decoder. It notes the feeds that the graph asks for. */
export class FixedEdit extends Edit {
  readonly feeds = new Map<string, FixedFeed>();

  /** `positions` is the stage's context, of which the frame's cache may hold only a part. */
  constructor(
    readonly frame: Frame,
    readonly positions: number,
  ) {
    super();
  }

  feed(feed: Omit<FixedFeed, 'name'> & { name?: string }): string {
    const {
      name = `stagecoach.${feed.role}.${feed.dtype}${feed.window ? `.${feed.window}` : ''}`,
    } = feed;
    this.feeds.set(name, { ...feed, name });
    return name;
  }

  declareFeed({ name, role, dtype }: FixedFeed): ValueInfoProto {
    return declare(name, DTYPES[dtype].onnx, feedShape(role, this.frame));
  }

  /**
   * Makes the cache's output from `fresh`, the chunk's `[1, heads, tokens, size]` keys or values.
   * A graph that writes the cache itself also clears all that follows them.
   */
  store({ past, present, dtype }: KvTensor, fresh: string): string {
    if (this.frame.writer === 'worker') return this.node('Identity', [fresh], present);
    const placement = this.feed({ role: 'placement', dtype });
    const spread = this.frame.tokens === 1 ? 'Mul' : 'MatMul';
    const placed = this.node(spread, [placement, fresh], `${present}/placed`);
    return this.node('Where', [this.feed({ role: 'kept', dtype: 'bool' }), past, placed], present);
  }
}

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

/** DirectML's fused attention ignores a window and a cap without a word. A window may cover a short cache. */
export function canStayFused(model: ModelProto, cacheLength: number): boolean {
  const nodes = graphOf(model).node.filter(({ opType }) => opType === 'GroupQueryAttention');
  return nodes.every((node) => {
    const window = integerAttribute(node, 'local_window_size');
    return !attributeNamed(node, 'softcap')?.f && (window <= 0 || window >= cacheLength);
  });
}

/** The query, key or value of a `GroupQueryAttention`, which may get all three side by side. */
export function projectionOf(
  edit: Edit,
  node: NodeProto,
  { heads: groups, size }: KvTensor,
  index: 0 | 1 | 2,
): string {
  if (node.input[1]) return at(node.input, index);
  const heads = integerAttribute(node, 'num_heads');
  const limits = [0, heads, heads + groups, heads + 2 * groups].map((head) => head * size);
  const name = `${at(node.output, 0)}/projection_${index}`;
  return edit.slice(at(node.input, 0), name, 2, [at(limits, index), at(limits, index + 1)]);
}

/**
 * Adds plain operators for one `GroupQueryAttention` over a fixed cache. No tensor has more than
 * four axes, and the keys are not repeated: a group's query heads become rows of one product.
 * In a frame that is `inPlace`, only the rotation is spelt out.
 */
export function plainAttention(
  edit: FixedEdit,
  node: NodeProto,
  [keys, values]: readonly [KvTensor, KvTensor],
  constants: ReadonlyMap<string, TensorProto>,
  readsCacheApart = false,
): void {
  const feature = unknownFeature(node);
  if (feature) throw unfixable(`its GroupQueryAttention uses "${feature}"`);
  const { tokens, writer } = edit.frame;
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
      // A device holds its own copy, so it gets only the rows that the stage can reach.
      tables: [cos, sin].map((table) =>
        edit.slice(table, `${table}/reached`, 0, [0, edit.positions]),
      ),
      pairs,
      interleaved: integerAttribute(node, 'rotary_interleaved') !== 0,
      isPartial: 2 * pairs < size,
    });
  };
  /** The query, key or value as `[1, heads, tokens, size]`. */
  const split = (index: 0 | 1 | 2, name: string, count: number): string => {
    const flat = projectionOf(edit, node, keys, index);
    const byToken = edit.reshape(flat, `${output}/${name}/heads`, [1, tokens, count, size]);
    return edit.transpose(name === 'value' ? byToken : turn(byToken), `${output}/${name}`, SWAP);
  };
  const stated = attributeNamed(node, 'scale')?.f ?? 0;
  const scale = stated === 0 ? 1 / Math.sqrt(size) : stated;
  if (edit.frame.inPlace) {
    const fresh = [split(0, 'query', heads), split(1, 'key', groups), split(2, 'value', groups)];
    const inputs = [
      ...fresh.map((input) => edit.reshape(input, `${input}/flat`, [1, 1, -1])),
      ...[keys.past, values.past, edit.feed({ role: 'last_position', dtype: 'int32' })],
      // DirectML needs this at load, and takes only the shape of its outputs from it.
      edit.constant('int32', edit.frame.context),
    ];
    const attributes = { num_heads: BigInt(heads), kv_num_heads: BigInt(groups), scale };
    const fused = makeNode('com.microsoft:GroupQueryAttention', inputs, node.output, attributes);
    edit.keep({ ...fused, name: node.name });
    return;
  }
  /** All keys or values: as one tensor, or as the cache and the chunk's own. */
  const withPast = (cache: KvTensor, fresh: string): string[] => {
    const stored = edit.store(cache, fresh);
    if (writer === 'graph') return [stored];
    if (readsCacheApart) return [cache.past, fresh];
    return [edit.node('Concat', [cache.past, fresh], `${fresh}/all`, { axis: 2n })];
  };
  const allKeys = withPast(keys, split(1, 'key', groups));
  const allValues = withPast(values, split(2, 'value', groups));

  const cap = attributeNamed(node, 'softcap')?.f ?? 0;
  // Scaled before the product, which could otherwise overflow in float16.
  const query = times(split(0, 'query', heads), 'scaled', cap > 0 ? scale / cap : scale);
  const grouped = (input: string): string =>
    edit.reshape(input, `${input}/grouped`, [1, groups, (heads / groups) * tokens, -1]);
  const byHead = (input: string): string =>
    edit.reshape(input, `${input}/by_head`, [1, heads, tokens, -1]);
  const parts = allKeys.map((part, index) => {
    const columns = edit.transpose(part, `${output}/columns_${index}`, [0, 1, 3, 2]);
    return byHead(step('MatMul', `scores_${index}`, grouped(query), columns));
  });
  let scores =
    parts.length > 1 ? edit.node('Concat', parts, `${output}/scores`, { axis: 3n }) : at(parts, 0);
  if (cap > 0) scores = times(step('Tanh', 'bent', scores), 'capped', cap);
  const window = integerAttribute(node, 'local_window_size');
  const bias = edit.feed({ role: 'bias', dtype, ...(window > 0 && { window }) });
  const masked = step('Add', 'masked', scores, bias);
  const shares = edit.node('Softmax', [masked], `${output}/shares`, { axis: 3n });
  const sums = allValues.map((part, index) => {
    const span: Span = index === 0 ? [0, edit.frame.context] : [edit.frame.context, TO_THE_END];
    const own = allValues.length > 1 ? edit.slice(shares, `${shares}_${index}`, 3, span) : shares;
    return byHead(step('MatMul', `mixed_${index}`, grouped(own), part));
  });
  const mixed = sums.length > 1 ? step('Add', 'mixed', ...sums) : at(sums, 0);
  edit.reshape(edit.transpose(mixed, `${output}/by_token`, SWAP), output, [1, tokens, -1]);
}

/** Between `[batch, tokens, heads, size]` and `[batch, heads, tokens, size]`. */
const SWAP = [0, 2, 1, 3];

export function unfixable(reason: string): StagecoachError {
  return new StagecoachError(
    'architecture_unsupported',
    `This device needs fixed shapes, which the model can't be given: ${reason}.`,
    "Use --device auto, or add the model from its safetensors files or from onnxruntime-genai's builder.",
  );
}

/**
 * Adds plain operators, in float32, for one `LinearAttention` with the gated delta rule. At each token
 * the rule decays the state S, and adds to it the key times a correction u = β (v − Sᵀk). A correction
 * depends on those before it, so a chunk's corrections are the solution of one triangular system.
 */
export function plainDeltaRule(
  edit: FixedEdit,
  node: NodeProto,
  state: RecurrentTensor,
  outputType: number,
): void {
  const { tokens } = edit.frame;
  const [heads = 0, keySize = 0, valueSize = 0] = state.shape;
  const keyHeads = integerAttribute(node, 'q_num_heads');
  const rule = textAttribute(node, 'update_rule') ?? 'gated_delta';
  if (rule !== 'gated_delta' || heads % keyHeads !== 0)
    throw unfixable(
      `its LinearAttention is not the gated delta rule with shared or equal key heads`,
    );
  const output = at(node.output, 0);
  let count = 0;
  const fresh = (): string => `${output}/${count++}`;
  const step = (operator: string, ...inputs: string[]): string =>
    edit.node(operator, inputs, fresh());
  const cast = (input: string, type: number, name = fresh()): string =>
    edit.node('Cast', [input], name, { to: BigInt(type) });
  /** An input as `[1, heads, tokens, size]`. Neighbouring heads may share a query and a key. */
  const byHead = (index: number, held: number, size: number): string => {
    const wide = cast(at(node.input, index), DTYPES.float32.onnx);
    const own = edit.transpose(edit.reshape(wide, fresh(), [1, tokens, held, size]), fresh(), SWAP);
    const sources = Array.from({ length: heads }, (_, head) => Math.floor((head * held) / heads));
    return held === heads
      ? own
      : edit.node('Gather', [own, edit.constant('int32', sources)], fresh(), { axis: 1n });
  };
  const [query, key] = [byHead(0, keyHeads, keySize), byHead(1, keyHeads, keySize)];
  const [value, decay, rate] = [
    byHead(2, heads, valueSize),
    byHead(4, heads, 1),
    byHead(5, heads, 1),
  ];
  const past = cast(state.past, DTYPES.float32.onnx);
  const keyColumns = edit.transpose(key, fresh(), [0, 1, 3, 2]);

  // How much is left, at each token, of the past state and of each earlier token's update.
  const upTo = edit.mask('up_to', tokens, (row, column) => column <= row);
  const before = edit.mask('before', tokens, (row, column) => column < row);
  const leftOfPast = step('Exp', step('MatMul', upTo, decay));
  const leftOfTokens = step(
    'Mul',
    step('Exp', step('MatMul', upTo, step('Mul', decay, before))),
    upTo,
  );
  const readPast = (input: string): string => step('Mul', step('MatMul', input, past), leftOfPast);
  const overlaps = (input: string): string =>
    step('Mul', step('MatMul', input, keyColumns), leftOfTokens);

  // The inverse of I + coupling grows from blocks of one token, by joining neighbouring blocks.
  const coupling = step('Mul', overlaps(key), rate);
  let inverse = edit.mask('identity', tokens, (row, column) => row === column);
  for (let width = 1; width < tokens; width *= 2) {
    const joins = edit.mask(`joins_${width}`, tokens, (row, column) => {
      const [later, earlier] = [Math.floor(row / width), Math.floor(column / width)];
      return later % 2 === 1 && earlier === later - 1;
    });
    const between = step('MatMul', step('MatMul', inverse, step('Mul', coupling, joins)), inverse);
    inverse = step('Sub', inverse, between);
  }
  const corrections = step('MatMul', inverse, step('Mul', step('Sub', value, readPast(key)), rate));

  const stated = attributeNamed(node, 'scale')?.f ?? 0;
  const scale = edit.constant('float32', stated === 0 ? 1 / Math.sqrt(keySize) : stated);
  const read = step('Add', readPast(query), step('MatMul', overlaps(query), corrections));
  const byToken = edit.transpose(step('Mul', read, scale), fresh(), SWAP);
  cast(edit.reshape(byToken, fresh(), [1, tokens, -1]), outputType, output);
  const atEnd = (input: string): string => edit.slice(input, fresh(), 2, [tokens - 1, tokens]);
  const updates = step('MatMul', step('Mul', keyColumns, atEnd(leftOfTokens)), corrections);
  const present = step('Add', step('Mul', past, atEnd(leftOfPast)), updates);
  cast(present, DTYPES[state.dtype].onnx, at(node.output, 1));
}
