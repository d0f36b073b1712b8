import { rotaryRowsName } from '../../../shared/decoder/feeds.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { apply, reshape, split, type Graph, type Value } from './graph.ts';
import { linear, stackedLinear, type LinearOptions } from './linear.ts';
import { rotaryTables, type Rotary } from './rotary.ts';

export interface Heads {
  readonly queries: number;
  readonly keys: number;
  readonly size: number;
}

/** Query, key and value, or one tensor that has all three side by side. */
type Inputs = readonly [query: Value, key: Value, value: Value] | readonly [packed: Value];
type Prepare = (projected: Value) => Value;

/** How a query's products with the keys become the scores that the softmax takes. */
export interface Scores {
  /** What they are multiplied by. Without it, they are divided by the root of the heads' size. */
  readonly scale?: number | null;
  /** They then become `cap * tanh(score / cap)`. */
  readonly cap?: number | null;
}

/**
 * Causal grouped-query attention, with rotary positions or with none. One of these serves all the
 * layers that have the same heads and the same rotation.
 */
export class Attention {
  private readonly tables: string[];
  /** Whether the fused operator rotates queries and keys itself: multiples of 16, by their positions. */
  private readonly fusesRotary: boolean;

  constructor(
    private readonly graph: Graph,
    readonly heads: Heads,
    private readonly rotary: Rotary | undefined,
    private readonly scores: Scores = {},
  ) {
    this.fusesRotary =
      rotary !== undefined && !rotary.long && heads.size % 16 === 0 && rotary.size % 16 === 0;
    this.tables = rotary ? rotaryTables(graph, rotary) : [];
    if (!graph.initializers.some(({ name }) => name === 'token_axis')) addLengths(graph);
  }

  /**
   * Projects `x` to query, key and value. The options can prepare the first two before they are
   * rotated. If neither needs work of its own, one multiplication makes all three.
   */
  project(
    x: Value,
    [query, key, value]: readonly [string, string, string],
    { bias, ...prepare }: Pick<LinearOptions, 'bias'> & { query?: Prepare; key?: Prepare } = {},
  ): Inputs {
    const { queries, keys, size } = this.heads;
    const options = { bias, precision: 'sensitive' } as const;
    if (
      (this.fusesRotary || !this.rotary) &&
      !this.rotary?.spansHead &&
      !prepare.query &&
      !prepare.key
    ) {
      const widths = { [query]: queries * size, [key]: keys * size, [value]: keys * size };
      return [stackedLinear(x, widths, options)];
    }
    return [
      this.rotate(linear(x, query, queries * size, options), prepare.query),
      this.rotate(linear(x, key, keys * size, options), prepare.key),
      linear(x, value, keys * size, options),
    ];
  }

  /** Prepares a query or a key, and rotates it unless the fused operator will. */
  rotate(projected: Value, prepare?: Prepare): Value {
    const { size } = this.heads;
    let prepared = prepare?.(projected) ?? projected;
    if (this.rotary?.spansHead) prepared = rotatedFirst(prepared, size, this.rotary.size);
    if (this.fusesRotary || !this.rotary) return prepared;
    const { long } = this.rotary;
    const part = {
      num_heads: BigInt(prepared.width / size),
      rotary_embedding_dim: BigInt(this.rotary.size),
    };
    return apply(
      'com.microsoft:RotaryEmbedding',
      prepared,
      [long ? rotaryRowsName(long.after) : 'position_ids', ...this.tables],
      `${projected.name}/rotated`,
      this.rotary.size < size ? part : {},
    );
  }

  /**
   * With a `window`, a token attends only to that many positions, its own included. `sinks` names a
   * tensor with one more score for each head, which takes its share of the softmax and has no value.
   */
  attend([query, key, value]: Inputs, window?: number | null, sinks?: string): Value {
    const { graph, fusesRotary } = this;
    const { scale, cap } = this.scores;
    const { queries, keys, size } = this.heads;
    const caches = ['key', 'value'].map((kind) => {
      const suffix = `${graph.layer?.index ?? 0}.${kind}`;
      const ports = { past: `past_key_values.${suffix}`, present: `present.${suffix}` };
      const sizes = { heads: keys, size, window: window ?? undefined };
      return { kind: 'kv', ...ports, dtype: 'float32', ...sizes } as const;
    });
    graph.block.state.push(...caches);
    const tables = fusesRotary ? this.tables : [];
    // The positions and a bias, which we don't give, come between the tables and the sinks.
    const optional = sinks
      ? [tables[0] ?? '', tables[1] ?? '', '', '', graph.parameter(sinks, { shape: [queries] })]
      : tables;
    const name = graph.node(
      'com.microsoft:GroupQueryAttention',
      [
        ...[query.name, key?.name ?? '', value?.name ?? '', ...caches.map(({ past }) => past)],
        ...['last_positions', 'total_length', ...optional],
      ],
      [graph.scoped('attention'), ...caches.map(({ present }) => present)],
      {
        num_heads: BigInt(queries),
        kv_num_heads: BigInt(keys),
        do_rotary: BigInt(fusesRotary),
        local_window_size: BigInt(window ?? -1),
        ...(scale && { scale }),
        ...(cap && { softcap: cap }),
      },
    );
    return { graph, name, width: queries * size };
  }
}

/**
 * Moves the rotated values from both halves of each head to its start, where the operators expect them.
 * Queries and keys move alike, so no score changes. Tables for whole heads would be four times as large.
 */
function rotatedFirst(x: Value, headSize: number, rotated: number): Value {
  const heads = reshape(x, [x.width / headSize, headSize], `${x.name}/halves`);
  const [turning, still] = [rotated / 2, (headSize - rotated) / 2];
  const [first, firstRest, second, secondRest] = split(heads, [turning, still, turning, still]);
  const others = [second, firstRest, secondRest].map(({ name }) => name);
  const joined = apply('Concat', first, others, `${x.name}/reordered`, { axis: -1n });
  return reshape(joined, [x.width], `${joined.name}/flat`);
}

/** The fused operator takes the sequences' lengths in place of a mask. */
function addLengths(graph: Graph): void {
  const int32 = { to: BigInt(DTYPES.int32.onnx) };
  const one = graph.constant('one', 'int64', [1]);
  graph.node('ReduceSum', ['attention_mask', one], ['lengths'], { keepdims: 0n });
  graph.node('Sub', ['lengths', one], ['last']);
  graph.node('Cast', ['last'], ['last_positions'], int32);
  graph.node('Shape', ['attention_mask'], ['mask_shape']);
  const tokenAxis = graph.constant('token_axis', 'int64', [1], []);
  graph.node('Gather', ['mask_shape', tokenAxis], ['mask_width']);
  graph.node('Cast', ['mask_width'], ['total_length'], int32);
}

/** Takes apart two tensors whose heads alternate in `x`. */
export function unzipHeads(x: Value, size: number): [Value, Value] {
  const pairs = reshape(x, [x.width / (2 * size), 2 * size], `${x.name}/pairs`);
  const [first, second] = split(pairs, [size, size]);
  const flat = (heads: Value): Value => reshape(heads, [x.width / 2], `${heads.name}/flat`);
  return [flat(first), flat(second)];
}
