import { z } from 'zod';
import { updatesSchema } from '../decoder/adapters.ts';
import { decoderLayoutSchema, type DecoderLayout } from '../decoder/layout.ts';
import { deviceInfoSchema, offerSchema, pluginSchema } from '../devices.ts';
import { parseOrThrow } from '../errors.ts';
import { instructionSetSchema } from '../kernels.ts';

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
  /** Whether the runtime keeps a pool of memory between runs, which it doubles ahead of need. */
  memory_arena: z.boolean().default(true),
  ep: z.string().default('cpu'),
  /** The folder of the plugin that has `ep`. */
  ep_dir: z.string().nullish(),
  /** One of the reply to `devices`. It overrides `ep`, `ep_dir` and `device_id`. */
  device: deviceInfoSchema.nullish(),
  provider_options: z.record(z.string(), z.string()).nullish(),
  /** Offers the graph our own operators, in this instruction set. */
  kernels: instructionSetSchema.nullish(),
  /** Where to keep what a plugin compiles. */
  compiled_dir: z.string().nullish(),
  profile: z.boolean().nullish(),
  device_id: z.int().nonnegative().nullish(),
  intra_op_num_threads: z.int().nonnegative().nullish(),
  artifact_files: z.array(z.string()).nullish(),
  /** Replaces only the graph of the decoder that is loaded. Its sequences and adapters stay. */
  keeps_state: z.boolean().nullish(),
  decoder: decoderLayoutSchema
    .omit({ state: true })
    .extend({ caches: decoderLayoutSchema.shape.state })
    .transform(({ caches, ...layout }): DecoderLayout => ({ ...layout, state: caches }))
    .nullish(),
});
export type LoadRequest = z.infer<typeof loadRequestSchema>;

/** A layout as `load` carries it, which lists the state tensors under `caches`. */
export function layoutOnWire({ state, ...layout }: DecoderLayout): object {
  return { ...layout, caches: state };
}

/** In an `add_adapter`, the tensor with the updates' values. */
export const UPDATES_TENSOR = 'stagecoach.updates';

export const dropAdapterSchema = z.object({ adapter: z.string().max(64) });
export const addAdapterSchema = dropAdapterSchema.extend({ updates: updatesSchema });

export const loadReportSchema = z.object({
  node_counts: z.record(z.string(), z.number()).catch({}),
  fraction_on_target: lenient(z.number().min(0).max(1)),
  weight_fraction_on_target: lenient(z.number().min(0).max(1)),
  fallback_ops: z.record(z.string(), z.int().nonnegative()).catch({}),
  from_cache: z.boolean().catch(false),
  rss_bytes: lenient(z.number()),
  peak_rss_bytes: lenient(z.number()),
});
export type LoadReport = z.infer<typeof loadReportSchema>;

export const devicesRequestSchema = z.object({ plugin: pluginSchema.nullish() });
export const devicesReplySchema = z.object({
  onnxruntime: z.string(),
  devices: z.array(deviceInfoSchema),
});

/** `library` is the copy of Windows ML that the owner has fetched. */
export const providersRequestSchema = z.object({
  source: z.enum(['catalog', 'packages']),
  library: z.string().optional(),
});
export const providersReplySchema = z.object({
  offers: z.array(offerSchema),
  plugins: z.array(pluginSchema),
});
export const installRequestSchema = z.object({ name: z.string(), library: z.string().optional() });

export const statsSchema = z.object({
  /** Of an `install`, from 0 to 1. */
  progress: lenient(z.number()),
  device_memory_bytes: lenient(z.number()),
  rss_bytes: lenient(z.number()),
  peak_rss_bytes: lenient(z.number()),
});
