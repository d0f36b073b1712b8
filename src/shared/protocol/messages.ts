import { z } from 'zod';
import { decoderLayoutSchema } from '../decoder/layout.ts';
import { parseOrThrow } from '../errors.ts';

/** A field of a reply that an outside worker may leave out, or fill with something else. */
function lenient<Schema extends z.ZodType>(schema: Schema): z.ZodCatch<z.ZodNullable<Schema>> {
  return schema.nullable().catch(null);
}

export function parseBody<Schema extends z.ZodType>(
  schema: Schema,
  frame: { op: string; body: unknown },
): z.output<Schema> {
  return parseOrThrow(schema, frame.body, {
    code: 'invalid_request',
    subject: `The body of "${frame.op}"`,
    remedy: 'See docs/protocol.md.',
  });
}

export const helloSchema = z.object({
  token: z.string(),
  secret: lenient(z.string()),
  available_providers: z.array(z.string()).catch([]),
});
export type Hello = z.infer<typeof helloSchema>;

/** In a `load` without `graph_path`, the tensor with the graph's bytes. Further graphs add `.1`, … */
export const GRAPH_TENSOR = 'stagecoach.graph';

export const loadRequestSchema = z.object({
  graph_path: z.string().nullish(),
  /** The folder that the external weights of a graph given as bytes are relative to. */
  weights_dir: z.string().nullish(),
  ep: z.string().default('cpu'),
  profile: z.boolean().nullish(),
  device_id: z.int().nonnegative().nullish(),
  intra_op_num_threads: z.int().nonnegative().nullish(),
  artifact_files: z.array(z.string()).nullish(),
  decoder: decoderLayoutSchema.nullish(),
});
export type LoadRequest = z.infer<typeof loadRequestSchema>;

export const loadReportSchema = z.object({
  node_counts: z.record(z.string(), z.number()).catch({}),
  fraction_on_target: lenient(z.number().min(0).max(1)),
  rss_bytes: lenient(z.number()),
});
export type LoadReport = z.infer<typeof loadReportSchema>;

export const statsSchema = z.object({
  rss_bytes: lenient(z.number()),
  peak_rss_bytes: lenient(z.number()),
});
