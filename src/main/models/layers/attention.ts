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

/** Causal grouped-query attention with rotary positions. One of these serves all of a model's layers. */
export class Attention {
  private readonly tables: string[];
  /** Whether the fused operator rotates queries and keys itself, which it can for multiples of 16. */
  private readonly fusesRotary: boolean;

  constructor(
    private readonly graph: Graph,
    readonly heads: Heads,
    private readonly rotary: Rotary,
  ) {
    this.fusesRotary = heads.size % 16 === 0 && rotary.size % 16 === 0;
    this.tables = rotaryTables(graph, rotary);
    // The fused operator takes the sequences' lengths in place of a mask.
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
    if (this.fusesRotary && !prepare.query && !prepare.key) {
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
    const prepared = prepare?.(projected) ?? projected;
    if (this.fusesRotary) return prepared;
    const { size } = this.heads;
    const part = {
      num_heads: BigInt(prepared.width / size),
      rotary_embedding_dim: BigInt(this.rotary.size),
    };
    return apply(
      'com.microsoft:RotaryEmbedding',
      prepared,
      ['position_ids', ...this.tables],
      `${projected.name}/rotated`,
      this.rotary.size < size ? part : {},
    );
  }

  /** With a `window`, a token attends only to that many positions, its own included. */
  attend([query, key, value]: Inputs, window?: number | null): Value {
    const { graph, fusesRotary } = this;
    const { queries, keys, size } = this.heads;
    const caches = ['key', 'value'].map((kind) => {
      const suffix = `${graph.layer?.index ?? 0}.${kind}`;
      const ports = { past: `past_key_values.${suffix}`, present: `present.${suffix}` };
      const sizes = { heads: keys, size, window: window ?? undefined };
      return { kind: 'kv', ...ports, dtype: 'float32', ...sizes } as const;
    });
    graph.block.state.push(...caches);
    const name = graph.node(
      'com.microsoft:GroupQueryAttention',
      [
        ...[query.name, key?.name ?? '', value?.name ?? '', ...caches.map(({ past }) => past)],
        ...['last_positions', 'total_length', ...(fusesRotary ? this.tables : [])],
      ],
      [graph.scoped('attention'), ...caches.map(({ present }) => present)],
      {
        num_heads: BigInt(queries),
        kv_num_heads: BigInt(keys),
        do_rotary: BigInt(fusesRotary),
        local_window_size: BigInt(window ?? -1),
      },
    );
    return { graph, name, width: queries * size };
  }
}

/** Takes apart two tensors whose heads alternate in `x`. */
export function unzipHeads(x: Value, size: number): [Value, Value] {
  const pairs = reshape(x, [x.width / (2 * size), 2 * size], `${x.name}/pairs`);
  const [first, second] = split(pairs, [size, size]);
  const flat = (heads: Value): Value => reshape(heads, [x.width / 2], `${heads.name}/flat`);
  return [flat(first), flat(second)];
}
