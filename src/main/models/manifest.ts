import { z } from 'zod';
import { feedSchema } from '../../shared/decoder/layout.ts';
import { pipelinePartSchema, pipelineSchema } from '../../shared/decoder/pipeline.ts';
import { isStatic, stateTensorSchema } from '../../shared/decoder/state.ts';
import { messageOf, parseOrThrow, StagecoachError } from '../../shared/errors.ts';
import { sum, uniqueBy } from '../../shared/lists.ts';
import { compiledForSchema } from '../../shared/precompiled.ts';
import { deviceSchema } from '../../shared/protocol/providers.ts';
import { qdqFactsSchema } from '../../shared/qdq.ts';
import { MIB } from '../../shared/sizes.ts';
import { dtypeSchema, MAX_RANK, tensorInfoSchema } from '../../shared/tensor.ts';
import { checkJsonLimits } from '../home/text-files.ts';
import { blobSchema, blobsIn, hashSchema, type BlobRef } from './blob-ref.ts';
import { forEachSchema } from './tasks/for-each.ts';
import { picturesSchema } from './pictures.ts';
import { manifestTaskSchema } from './tasks/task.ts';
import { transcriptionSchema } from './tasks/transcription.ts';

export { hashSchema, type BlobRef };

const size = z.number().nonnegative();

/** What the CPU provider needs for a block, as far as its graph tells. */
const footprintSchema = z.object({
  nodes: size,
  /** The private copies of weights that the provider makes. */
  packed_bytes: size,
  /** The indexes of the weights that it reads straight from their files. Blocks share those pages. */
  mapped: z.array(z.int().nonnegative({ abort: true })),
  /** The most extra memory that one weight needs while it is packed; and while it is unpacked for a run. */
  loading_bytes: size,
  unpacking_bytes: size,
  /** The largest tensor that it computes, for one token or one picture. */
  tensor_bytes: size,
  /** Set if it calls functions that our kernels stand in for. They read all its weights in place. */
  for_kernels: z.literal(true).optional(),
});
export type Footprint = z.infer<typeof footprintSchema>;

/** A tensor of shape `[batch, tokens, ...shape]`. */
const activationsSchema = z.object({
  name: z.string(),
  dtype: dtypeSchema,
  shape: z.array(z.int().positive()).max(MAX_RANK - 2),
});
export type ActivationsInfo = z.infer<typeof activationsSchema>;

const blockSchema = z.object({
  /** An ONNX model whose external data are the `weights`, by hash. Their sizes are what the block stores. */
  graph: blobSchema,
  weights: z.array(blobSchema),
  inputs: z.array(tensorInfoSchema),
  outputs: z.array(tensorInfoSchema),
  /** How many bytes of its weights one token, or one run of a graph, reads. A table is only looked up. */
  read_bytes: size,
  /** Of a layer with experts: the bytes of them all, and how many of them `read_bytes` counts. */
  experts: z
    .object({ bytes: size, count: z.int().positive(), chosen: z.int().positive() })
    .refine(({ count, chosen }) => chosen <= count, 'more experts are chosen than there are')
    .optional(),
  /** Of a language model: how many of its layers the block holds, and what they remember. */
  layers: z.int().nonnegative().default(0),
  state: z.array(stateTensorSchema).default([]),
  /** Of a language model: the outputs that cross a cut on their way to later blocks. */
  activations: z.array(activationsSchema).default([]),
  /** Of a cut graph: how much crosses the cut before the block, relative to the other cuts. */
  width: z.number().nonnegative().optional(),
  /** Import always writes it. The estimate assumes the worst of a block without one. */
  footprint: footprintSchema.optional(),
  compiled_for: compiledForSchema.optional(),
  /** Of a published pipeline, which is one block. `graph` is its first part's, and the others are among the `weights`. */
  pipeline: pipelineSchema
    .extend({ parts: z.array(pipelinePartSchema.extend({ graph: blobSchema })).min(1) })
    .optional(),
});
export type Block = z.infer<typeof blockSchema>;

/** What a stage graph's author may say of a stage's placement. */
export const placementRulesSchema = z.object({
  devices: z.array(deviceSchema).min(1).optional(),
  min_fraction_on_target: z.number().min(0).max(1).optional(),
  tolerance: z.number().nonnegative().optional(),
  shapes: z
    .record(
      z.string(),
      z.union([z.int().positive(), z.array(z.int().nonnegative({ abort: true }))]),
    )
    .optional(),
});

const stageSchema = placementRulesSchema.extend({
  name: z.string(),
  /** Lists of tensors in MessagePack. */
  example_inputs: blobSchema.optional(),
  example_outputs: blobSchema.optional(),
  /** Such a stage has no edges. */
  for_each: forEachSchema.optional(),
});
export type NamedStage = z.infer<typeof stageSchema>;

export const MAX_EDGES = 10_000;
export const edgeSchema = z.object({ from: z.string(), to: z.string() });
export type Edge = z.infer<typeof edgeSchema>;

export const MANIFEST_VERSION = 2;

const common = {
  version: z.literal(MANIFEST_VERSION),
  blocks: z.array(blockSchema).min(1),
  /** What the owner should know of how the model runs. */
  notes: z.array(z.string()),
};
const ports = { inputs: z.array(tensorInfoSchema), outputs: z.array(tensorInfoSchema) };

export const samplingDefaultsSchema = z.object({
  temperature: z.number().nonnegative().optional(),
  top_k: z.int().nonnegative().optional(),
  top_p: z.number().min(0).max(1).optional(),
  min_p: z.number().min(0).max(1).optional(),
  repetition_penalty: z.number().positive().optional(),
  suppress_tokens: z
    .array(z.int().nonnegative({ abort: true }))
    .max(4096)
    .optional(),
});

const textFiles = {
  tokenizer: blobSchema,
  /** Holds the chat template too. */
  tokenizer_config: blobSchema,
};
export type TextFiles = Record<keyof typeof textFiles, BlobRef>;

export const poolingSchema = z.enum([
  'first',
  'last',
  'mean',
  'max',
  'mean_sqrt_len_tokens',
  'weightedmean',
]);
export type Pooling = z.infer<typeof poolingSchema>;

/** By their names in PyTorch. */
export const activationSchema = z.enum([
  ...(['CELU', 'ELU', 'GELU', 'Hardsigmoid', 'Hardswish', 'Hardtanh', 'Identity'] as const),
  ...(['LeakyReLU', 'LogSigmoid', 'Mish', 'ReLU', 'ReLU6', 'SELU', 'Sigmoid', 'SiLU'] as const),
  ...(['Softplus', 'Softsign', 'Tanh', 'Tanhshrink'] as const),
]);
export type Activation = z.infer<typeof activationSchema>;

/** A sentence-transformers module after the pooling. Its weights are float32, row by row. */
const stepSchema = z.discriminatedUnion('kind', [
  z.object({ kind: z.literal('normalize') }),
  z.object({ kind: z.literal('layer_norm'), weight: blobSchema, bias: blobSchema }),
  z.object({
    kind: z.literal('dense'),
    weight: blobSchema,
    bias: blobSchema.optional(),
    activation: activationSchema,
    /** Whether the input is added to the result, or the matrix that projects it for that. */
    residual: z.union([z.boolean(), blobSchema]),
  }),
]);
export type Step = z.infer<typeof stepSchema>;

export const MAX_MODULES = 16;
/** The requester holds their weights as float32, and applies them itself. */
export const MAX_MODULE_BYTES = 256 * MIB;
/** Starts the note that says why a graph that looks like an encoder has no `embedding`. */
export const NO_EMBEDDINGS = 'It gives no embeddings: ';

/** How a text becomes an encoder's input, and its output one vector. */
const embeddingSchema = z.object({
  ...textFiles,
  /** Texts to put before an input, and the name of the one that is used unless a request says. */
  prompts: z.array(z.object({ name: z.string(), text: z.string() })),
  default_prompt: z.string().optional(),
  max_tokens: z.int().positive(),
  output: z.string(),
  pooling: z.array(poolingSchema).min(1).max(MAX_MODULES),
  pools_prompt: z.boolean(),
  steps: z
    .array(stepSchema)
    .max(MAX_MODULES)
    .refine((steps) => totalBytes(weightsOfSteps(steps)) <= MAX_MODULE_BYTES, 'too many weights'),
  /** Whether the vector is normalised after the steps. */
  normalize: z.boolean(),
  /** How many of the vector's first values are kept in the end, unless a request names a number. */
  dimensions: z.int().positive().optional(),
});
export type Embedding = z.infer<typeof embeddingSchema>;

const plainSchema = z.object({
  kind: z.literal('graph'),
  ...common,
  ...ports,
  /** The graph as it was imported. One stage runs this rather than its blocks joined again. */
  whole: blockSchema.optional(),
  example_inputs: blobSchema.optional(),
  embedding: embeddingSchema.optional(),
  task: manifestTaskSchema.optional(),
  /** Set for a language model's encoder. */
  is_encoder: z.literal(true).optional(),
  /** Set for a copy that was quantised from examples. */
  qdq: qdqFactsSchema.optional(),
});

/**
 * A graph that runs before a language model's steps: Whisper's encoder, or a vision tower. It is placed
 * like a model of its own. So its manifest is stored as `file` too, whose hash is the id that peers know it by.
 */
const encoderSchema = z.object({
  file: blobSchema,
  manifest: plainSchema.extend({ is_encoder: z.literal(true) }),
});
export type Encoder = z.infer<typeof encoderSchema>;

/** A model's whole description. Its SHA-256 is the model's id. */
const manifestSchema = z.discriminatedUnion('kind', [
  plainSchema,
  z.object({
    kind: z.literal('stage_graph'),
    ...common,
    ...ports,
    /** One for each block, in an order that can run. */
    stages: z.array(stageSchema),
    edges: z.array(edgeSchema).max(MAX_EDGES),
    embedding: embeddingSchema.optional(),
    task: manifestTaskSchema.optional(),
    qdq: qdqFactsSchema.optional(),
  }),
  z.object({
    kind: z.literal('language'),
    // The blocks are the embedding, each layer and the head; or one, if the graph can't be cut.
    ...common,
    token_input: z.object({ name: z.string(), dtype: dtypeSchema }),
    feeds: z.array(feedSchema),
    logits: z.string(),
    in_place: z.boolean(),
    batches: z.boolean(),
    /** Whether a prompt, too, must go in steps of one token. */
    takes_one_token: z.boolean(),
    /** Whether its hidden states may be too large for a device that computes in float16. */
    exceeds_float16: z.boolean().optional(),
    context_limit: z.int().positive(),
    hidden_size: z.int().positive(),
    vocabulary_size: z.int().positive(),
    ...textFiles,
    end_tokens: z.array(z.int()),
    sampling: samplingDefaultsSchema,
    /** What an adapter must know of the model, where its graphs don't tell (sources/lora/base.ts). */
    matrices: blobSchema.optional(),
    encoder: encoderSchema.optional(),
    pictures: picturesSchema.optional(),
    transcription: transcriptionSchema.optional(),
  }),
  z.object({
    kind: z.literal('adapter'),
    // One block for each of the base's. adapter.ts says what they hold.
    ...common,
    /** The id of the language model whose matrices it changes. */
    base: hashSchema,
    // What it has of these takes the place of the base's.
    tokenizer: blobSchema.optional(),
    tokenizer_config: blobSchema.optional(),
    sampling: samplingDefaultsSchema.optional(),
    /** These end an answer too. */
    end_tokens: z.array(z.int()),
  }),
]);
export type Manifest = z.infer<typeof manifestSchema>;
export type LanguageManifest = Extract<Manifest, { kind: 'language' }>;
export type PlainManifest = Extract<Manifest, { kind: 'graph' }>;
export type AdapterManifest = Extract<Manifest, { kind: 'adapter' }>;
export type GraphManifest = Exclude<Manifest, LanguageManifest | AdapterManifest>;

/** What a plan must allow for, so that its route can serve adapters. They run only on the CPU. */
export interface AdapterNeeds {
  readonly ids: readonly string[];
  /** The memory that each host must have to spare. */
  readonly bytes: number;
  /** The name of one that is private. The route may then have no peer. */
  readonly privateName?: string;
  /** The ids of the peers that would not take one. */
  readonly refusedBy: readonly string[];
}

export interface Model<Kind extends Manifest = Manifest> {
  readonly id: string;
  readonly name: string;
  readonly manifest: Kind;
  /** Neither offered to peers nor run on them. */
  readonly isPrivate: boolean;
  /** A peer's model that is used here by its name. Its files come as they are needed. */
  readonly isBorrowed?: boolean;
  /** Set for a base that is being placed for adapters. */
  readonly forAdapters?: AdapterNeeds;
}

/** Whether it runs in steps of tokens, with state that its workers keep from one step to the next. */
export function isDecoder(manifest: Manifest): manifest is LanguageManifest {
  return manifest.kind === 'language';
}

/** Whether it runs once on tensors, without state. */
export function isGraph(manifest: Manifest): manifest is GraphManifest {
  return manifest.kind === 'graph' || manifest.kind === 'stage_graph';
}

export function isAdapter(manifest: Manifest): manifest is AdapterManifest {
  return manifest.kind === 'adapter';
}

export function isDecoderModel(model: Model): model is Model<LanguageManifest> {
  return isDecoder(model.manifest);
}

export function pipelineOf({ blocks }: Manifest): Block['pipeline'] {
  return blocks[0]?.pipeline;
}

/** Whether each of its sequences needs the output of its encoder. */
export function hasStaticState({ blocks }: Manifest): boolean {
  return blocks.some(({ state }) => state.some(isStatic));
}

/** Whether it goes on from a text alone, as in a chat. */
export function isTextDecoder(manifest: Manifest): manifest is LanguageManifest {
  return isDecoder(manifest) && !hasStaticState(manifest);
}

export function isTextDecoderModel(model: Model): model is Model<LanguageManifest> {
  return isTextDecoder(model.manifest);
}

export function isEncoder(manifest: Manifest): boolean {
  return manifest.kind === 'graph' && manifest.is_encoder === true;
}

/** A model's encoder as a model of its own. It has its owner's name and privacy. */
export function encoderOf(model: Model): Model<PlainManifest> | undefined {
  const encoder = isDecoder(model.manifest) ? model.manifest.encoder : undefined;
  if (!encoder) return undefined;
  return { ...model, id: encoder.file.hash, manifest: encoder.manifest, forAdapters: undefined };
}

/** The bytes whose hash is the model's id. Keys come in the schema's order, whoever built the manifest. */
export function encodeManifest(manifest: Manifest): Buffer {
  const checked = parseOrThrow(manifestSchema, manifest, {
    code: 'manifest_invalid',
    subject: "The model's manifest",
    remedy: 'Check its files, or export it again.',
  });
  return Buffer.from(JSON.stringify(checked));
}

export function parseManifest(id: string, bytes: Uint8Array): Manifest {
  const subject = `The manifest of model ${id}`;
  const remedy = 'Update Stagecoach on every host, or add the model again.';
  const text = new TextDecoder().decode(bytes);
  checkJsonLimits(subject, text);
  let json: unknown;
  try {
    json = JSON.parse(text);
  } catch (error) {
    const message = `${subject} is not valid JSON: ${messageOf(error)}.`;
    throw new StagecoachError('manifest_invalid', message, remedy);
  }
  return parseOrThrow(manifestSchema, json, { code: 'manifest_invalid', subject, remedy });
}

export function weightsOfSteps(steps: readonly Step[]): BlobRef[] {
  return steps
    .flatMap((step) => {
      if (step.kind === 'normalize') return [];
      return [step.weight, step.bias, step.kind === 'dense' && step.residual];
    })
    .filter((blob) => typeof blob === 'object');
}

/** What a requester needs beside the blocks: the tokenizer, an encoder's modules, and a task's files. */
export function textFilesOf(manifest: Manifest): BlobRef[] {
  if (manifest.kind === 'language')
    return [manifest.tokenizer, manifest.tokenizer_config, manifest.encoder?.file ?? []].flat();
  if (manifest.kind === 'adapter')
    return [manifest.tokenizer, manifest.tokenizer_config].filter((blob) => blob !== undefined);
  const { embedding, task } = manifest;
  if (!embedding)
    return blobsIn([task, 'stages' in manifest && manifest.stages.map((stage) => stage.for_each)]);
  return [embedding.tokenizer, embedding.tokenizer_config, ...weightsOfSteps(embedding.steps)];
}

export function blobsOfBlocks(blocks: readonly Block[]): BlobRef[] {
  const blobs = blocks.flatMap(({ graph, weights }) => [graph, ...weights]);
  return uniqueBy(blobs, ({ hash }) => hash);
}

export function examplesOf(manifest: Manifest): BlobRef[] {
  const stages = manifest.kind === 'stage_graph' ? manifest.stages : [];
  return [
    ...stages.flatMap((stage) => [stage.example_inputs, stage.example_outputs]),
    manifest.kind === 'graph' ? manifest.example_inputs : undefined,
  ].filter((blob) => blob !== undefined);
}

export function blobsOf(manifest: Manifest): BlobRef[] {
  const whole = manifest.kind === 'graph' ? manifest.whole : undefined;
  const blobs = [
    ...blobsOfBlocks(whole ? [...manifest.blocks, whole] : manifest.blocks),
    ...examplesOf(manifest),
    ...textFilesOf(manifest),
    ...(manifest.kind === 'language' && manifest.matrices ? [manifest.matrices] : []),
    ...(manifest.kind === 'language' && manifest.encoder ? blobsOf(manifest.encoder.manifest) : []),
  ];
  return uniqueBy(blobs, ({ hash }) => hash);
}

export function totalBytes(blobs: readonly BlobRef[]): number {
  return sum(blobs.map(({ bytes }) => bytes));
}

export function layerCount(blocks: readonly Block[]): number {
  return sum(blocks.map(({ layers }) => layers));
}
