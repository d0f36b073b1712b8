// What import records of a model for the adapters that may come later: whatever lies between a matrix
// as transformers has it and as it is stored. A model whose graphs tell all that gets no record, and so
// has the same id as when it was added before there were adapters.
import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { at, sum } from '../../../../shared/lists.ts';
import { pack } from '../../../../shared/packing.ts';
import type { Architecture } from '../../families/architecture.ts';
import { QUERY_KEY_VALUE, type Config, type Family } from '../../families/family.ts';
import type { Graph } from '../../layers/graph.ts';

const size = z.int().positive();
const order = z.array(z.int().nonnegative()).optional();

const matrixSchema = z.object({
  name: z.string(),
  rows: size,
  /** The stored matrix that has its rows, from the row `first` on. */
  stack: z.string(),
  first: z.int().nonnegative(),
  /** What all its weights were multiplied by. */
  scale: z.number().optional(),
  /** The factors that its columns were multiplied by, and those that its rows were divided by. */
  columns_by: z.string().optional(),
  rows_by: z.string().optional(),
});
export type RecordedMatrix = z.infer<typeof matrixSchema>;

/** A family's `TensorRules`, with their orders worked out. */
const rulesSchema = z.record(
  z.string(),
  z.array(z.object({ name: z.string(), rows: order, columns: order })),
);
export type GgufRules = z.infer<typeof rulesSchema>;

export const recordSchema = z.object({
  matrices: z.array(matrixSchema),
  /** Lists of float32, by the name of the matrix that was measured for them (weights/balance.ts). */
  factors: z.record(z.string(), z.instanceof(Uint8Array)),
  /** See `Family`. */
  renamed: z.record(z.string(), z.string()),
  fused: z.record(z.string(), z.array(z.string()).readonly()),
  gguf: z.object({
    architectures: z.array(z.string()).readonly(),
    rules: rulesSchema,
    /** Whether the model is from such a file, and so has its columns in that file's order. */
    is_source: z.boolean(),
  }),
});
export type MatrixRecord = z.infer<typeof recordSchema>;

/** The sizes that a stored graph shows. */
export type Sizes = Pick<
  Config,
  'hidden_size' | 'num_attention_heads' | 'num_key_value_heads' | 'head_dim'
>;

/** With sizes alone, a rule that needs more of the config comes out without rows. */
export function ggufRulesOf({ gguf }: Family, config: Sizes): GgufRules {
  const rules = Object.entries(gguf?.tensors?.(config as Config) ?? {}).map(([stem, own]) => [
    stem,
    [typeof own === 'string' ? { name: own } : own]
      .flat()
      .map(({ name, rows, columns }) => ({ name, rows: rows?.(), columns: columns?.() })),
  ]);
  return rulesSchema.parse(Object.fromEntries(rules));
}

/** The record's bytes. Undefined if the graphs tell it all. */
export function recordMatrices(
  { family, config }: Architecture,
  graph: Graph,
  factors: ReadonlyMap<string, readonly number[]>,
  isFromGguf: boolean,
): Uint8Array | undefined {
  const names = graph.blocks
    .flatMap(({ projections }) => projections)
    .flatMap(({ matrices }) => matrices);
  const rowsOf = (name: string): number => graph.tensors.get(name)?.shape[0] ?? 0;
  const measured = (name: string | undefined): string | undefined =>
    name !== undefined && factors.has(name) ? name : undefined;
  const matrices = names.map((name): RecordedMatrix => {
    const { stack = [name], transform, columnsBy, rowsBy } = graph.tensors.get(name) ?? {};
    return {
      ...{ name, rows: rowsOf(name), stack: at(stack, 0) },
      first: sum(stack.slice(0, stack.indexOf(name)).map(rowsOf)),
      scale: transform && transform(1) - transform(0),
      ...{ columns_by: measured(columnsBy), rows_by: measured(rowsBy) },
    };
  });
  const rules = ggufRulesOf(family, config);
  const [renamed, fused] = [family.renamed?.(config) ?? {}, family.fused ?? {}];
  const { hidden_size, num_attention_heads, num_key_value_heads, head_dim } = config;
  const sizes = { hidden_size, num_attention_heads, num_key_value_heads, head_dim };
  const [query] = QUERY_KEY_VALUE;
  const isPlain = ({ first, stack, scale }: RecordedMatrix): boolean =>
    scale === undefined &&
    (stack.endsWith(`.${query}.weight`)
      ? QUERY_KEY_VALUE.every((part) => names.includes(stack.replace(query, part)))
      : first === 0);
  const isToldByGraphs =
    !isFromGguf &&
    graph.quantization !== 'int4' &&
    Object.keys({ ...renamed, ...fused }).length === 0 &&
    matrices.every(isPlain) &&
    isDeepStrictEqual(rules, ggufRulesOf(family, sizes));
  if (isToldByGraphs) return undefined;
  // In the graph's order, which doesn't depend on how the checkpoint was split into files.
  const floats = names.flatMap((name) => {
    const own = factors.get(name);
    return own ? [[name, new Uint8Array(Float32Array.from(own).buffer)] as const] : [];
  });
  const gguf = { architectures: family.gguf?.architectures ?? [], rules, is_source: isFromGguf };
  const record: MatrixRecord = {
    matrices,
    factors: Object.fromEntries(floats),
    renamed,
    fused,
    gguf,
  };
  return pack(record);
}
