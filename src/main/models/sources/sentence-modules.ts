// Reads what sentence-transformers does around an encoder's graph, in the layouts of its versions 2
// to 6. Any setting that would change a vector is either applied or refused by name.
import path from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../../shared/errors.ts';
import { formatSize } from '../../../shared/sizes.ts';
import {
  activationSchema,
  MAX_MODULE_BYTES,
  MAX_MODULES,
  poolingSchema,
  totalBytes,
  weightsOfSteps,
  type BlobRef,
  type Embedding,
  type Step,
} from '../manifest.ts';
import { storeRows } from '../weights/convert.ts';
import type { Job } from './job.ts';
import { besideFile, type ModelFiles } from './model-files.ts';
import { readSafetensors } from './safetensors.ts';
import { Unserved } from './tasks/reader.ts';

/** What happens to a text before the graph. */
export interface TextSettings extends Pick<Embedding, 'prompts' | 'default_prompt' | 'dimensions'> {
  readonly maxTokens?: number;
  readonly lowersCase: boolean;
}

/** What happens to the tokens' states after the graph. */
export type Modules = Pick<Embedding, 'pooling' | 'pools_prompt' | 'steps' | 'normalize'>;

const SENTENCE = 'sentence_embedding';

/** The flags of versions before 6, in the order in which their vectors are joined. */
const POOLING_FLAGS = {
  pooling_mode_cls_token: 'cls',
  pooling_mode_max_tokens: 'max',
  pooling_mode_mean_tokens: 'mean',
  pooling_mode_mean_sqrt_len_tokens: 'mean_sqrt_len_tokens',
  pooling_mode_weightedmean_tokens: 'weightedmean',
  pooling_mode_lasttoken: 'lasttoken',
};
const TRANSFORMER_CONFIGS = [
  'bert',
  'roberta',
  'distilbert',
  'camembert',
  'albert',
  'xlm-roberta',
  'xlnet',
].map((family) => `sentence_${family}_config.json`);

const size = z.int().positive();
const object = z.looseObject({});
const listSchema = z.array(z.object({ path: z.string(), type: z.string() })).max(MAX_MODULES);
const modelSchema = z.object({
  model_type: z.string().nullish(),
  prompts: z.record(z.string(), z.string().nullable()).nullish(),
  default_prompt_name: z.string().nullish(),
  truncate_dim: size.nullish(),
});
const tokenizerArguments = z.looseObject({ model_max_length: size.optional() }).nullish();
const transformerSchema = z.looseObject({
  max_seq_length: size.nullish(),
  do_lower_case: z.boolean().nullish(),
  tokenizer_args: tokenizerArguments,
  processor_kwargs: tokenizerArguments,
});
const poolingConfigSchema = z.looseObject({
  pooling_mode: z.union([z.string(), z.array(z.string()).min(1).max(MAX_MODULES)]).nullish(),
  include_prompt: z.boolean().default(true),
});
const denseSchema = z.looseObject({
  in_features: size,
  out_features: size,
  bias: z.boolean().default(true),
  activation_function: z.string().default('torch.nn.Tanh'),
  use_residual: z.boolean().default(false),
});

const tooHeavy = (): Unserved =>
  new Unserved(`its modules' weights take over ${formatSize(MAX_MODULE_BYTES)}`);

/** Throws unless each setting is among those that we `read`, has the value in `served`, or is empty. */
function checkSettings(
  file: string,
  settings: object,
  read: readonly string[],
  served: Record<string, unknown> = {},
): void {
  for (const [key, value] of Object.entries(settings)) {
    const saysNothing = value === null || isDeepStrictEqual(value, {});
    if (saysNothing || read.includes(key) || isDeepStrictEqual(value, served[key])) continue;
    const shown = JSON.stringify(value).slice(0, 200);
    throw new Unserved(`${file} sets "${key}" to ${shown}, which Stagecoach doesn't serve`);
  }
}

/** A folder with a modules.json. */
export class SentenceModel {
  private constructor(
    private readonly files: ModelFiles,
    private readonly listFile: string,
    private readonly modules: readonly { kind: string; folder: string }[],
  ) {}

  static async near(files: ModelFiles, file: string): Promise<SentenceModel | undefined> {
    const listFile = files.near(file, 'modules.json');
    if (listFile === undefined) return undefined;
    const modules = (await read(files, listFile, listSchema)).map(({ type, path: folder }) => ({
      // Other packages keep their prefix, since a class of the same name may do something else there.
      kind: type.replace(/^sentence_transformers\.(.*\.)?/, ''),
      folder,
    }));
    return new SentenceModel(files, listFile, modules);
  }

  async textSettings(): Promise<TextSettings> {
    const [first] = this.modules;
    if (first?.kind !== 'Transformer')
      throw new Unserved(`its first module is ${first?.kind ?? 'missing'}, not Transformer`);
    const modelFile = this.fileOf('', 'config_sentence_transformers.json');
    const model = await this.optional(modelFile, modelSchema);
    checkSettings(modelFile, model, ['prompts', 'default_prompt_name', 'truncate_dim'], {
      model_type: 'SentenceTransformer',
    });
    const prompts = Object.entries({ query: '', document: '', ...model.prompts }).map(
      ([name, text]) => ({ name, text: (text as string | null) ?? '' }),
    );
    const defaultPrompt = model.default_prompt_name ?? undefined;
    if (defaultPrompt !== undefined && !prompts.some(({ name }) => name === defaultPrompt))
      throw new Unserved(`${modelFile} has no prompt "${defaultPrompt}", its default_prompt_name`);

    // An ONNX copy of the model may have moved the first module's files to the top folder.
    const names = [first.folder, ''].flatMap((folder) =>
      TRANSFORMER_CONFIGS.map((name) => this.fileOf(folder, name)),
    );
    const file = names.find((name) => this.files.has(name)) ?? '';
    const config = await this.optional(file, transformerSchema);
    // The first settings say how to build the model, which the export has done. The others are for training.
    const settled = ['model_args', 'model_kwargs', 'config_args', 'config_kwargs', 'backend'];
    const unused = ['unpad_inputs', 'query_length', 'document_length'];
    checkSettings(file, config, [...Object.keys(transformerSchema.shape), ...settled, ...unused], {
      transformer_task: 'feature-extraction',
      modality_config: { text: { method: 'forward', method_output_name: 'last_hidden_state' } },
      module_output_name: 'token_embeddings',
    });
    const tokenizer = config.tokenizer_args ?? config.processor_kwargs ?? {};
    checkSettings(file, tokenizer, ['model_max_length', 'padding_side', 'trust_remote_code']);
    return {
      prompts,
      default_prompt: defaultPrompt,
      dimensions: model.truncate_dim ?? undefined,
      maxTokens: tokenizer.model_max_length ?? config.max_seq_length ?? undefined,
      lowersCase: config.do_lower_case ?? false,
    };
  }

  /** Stores the weights of the modules after the graph. `width` is that of a token's state, if known. */
  async storeModules(job: Job, width: number | undefined): Promise<Modules> {
    // Dropout does nothing outside training.
    const [pooler, ...rest] = this.modules.slice(1).filter(({ kind }) => kind !== 'Dropout');
    if (pooler?.kind !== 'Pooling')
      throw new Unserved(`it has ${pooler?.kind ?? 'nothing'} in place of a Pooling module`);
    const pooling = await this.pooling(pooler.folder);
    let length = width && width * pooling.pooling.length;
    const steps: Step[] = [];
    for (const { kind, folder } of rest) {
      const { step, takes = length, gives = takes } = await this.step(job, kind, folder);
      if (length !== undefined && takes !== length)
        throw new Unserved(`its module ${folder} takes ${takes} values, and would get ${length}`);
      length = gives;
      steps.push(step);
      if (totalBytes(weightsOfSteps(steps)) > MAX_MODULE_BYTES) throw tooHeavy();
    }
    const normalize = steps.at(-1)?.kind === 'normalize';
    return { ...pooling, steps: normalize ? steps.slice(0, -1) : steps, normalize };
  }

  endsInNormalize(): boolean {
    return this.modules.at(-1)?.kind === 'Normalize';
  }

  /** Whether it has prompts whose tokens its pooling must not see. */
  async leavesOutPrompts(): Promise<boolean> {
    const pooler = this.modules.find(({ kind }) => kind === 'Pooling');
    if (!pooler) return false;
    const config = await this.optional(
      this.fileOf(pooler.folder, 'config.json'),
      poolingConfigSchema,
    );
    const { prompts } = await this.textSettings();
    return !config.include_prompt && prompts.some(({ text }) => text !== '');
  }

  private async pooling(folder: string): Promise<Pick<Modules, 'pooling' | 'pools_prompt'>> {
    const file = this.needed(folder, 'config.json');
    const config = await read(this.files, file, poolingConfigSchema);
    const flags = Object.entries(POOLING_FLAGS);
    const known = [...Object.keys(poolingConfigSchema.shape), ...Object.keys(POOLING_FLAGS)];
    checkSettings(file, config, [...known, 'word_embedding_dimension', 'embedding_dimension']);
    const flagged = flags.filter(([flag]) => config[flag]).map(([, mode]) => mode);
    const modes = [config.pooling_mode ?? (flagged.length > 0 ? flagged : 'mean')].flat();
    const pooling = modes.map((mode) => {
      const ours = poolingSchema.safeParse({ cls: 'first', lasttoken: 'last' }[mode] ?? mode).data;
      if (ours === undefined) throw new Unserved(`Stagecoach doesn't have its pooling, "${mode}"`);
      return ours;
    });
    return { pooling, pools_prompt: config.include_prompt };
  }

  private async step(
    job: Job,
    kind: string,
    folder: string,
  ): Promise<{ step: Step; takes?: number; gives?: number }> {
    const file = this.fileOf(folder, 'config.json');
    const onSentence = { module_input_name: SENTENCE, module_output_name: SENTENCE };
    switch (kind) {
      case 'Normalize':
        checkSettings(file, await this.optional(file, object), [], onSentence);
        return { step: { kind: 'normalize' } };
      case 'LayerNorm': {
        const schema = z.looseObject({ dimension: size });
        const config = await read(this.files, this.needed(folder, 'config.json'), schema);
        checkSettings(file, config, ['dimension']);
        const shape = [config.dimension];
        const take = await this.weights(job, folder, ['norm.weight', 'norm.bias']);
        const [weight, bias] = [await take('norm.weight', shape), await take('norm.bias', shape)];
        return { step: { kind: 'layer_norm', weight, bias }, takes: config.dimension };
      }
      case 'Dense': {
        const config = await read(this.files, this.needed(folder, 'config.json'), denseSchema);
        checkSettings(file, config, Object.keys(denseSchema.shape), onSentence);
        const { in_features: takes, out_features: gives, activation_function: name } = config;
        const activation = activationSchema.safeParse(name.replace(/^torch\.nn\.(.*\.)?/, '')).data;
        if (activation === undefined)
          throw new Unserved(`Stagecoach doesn't have ${name}, the activation of ${folder}`);
        const projects = config.use_residual && takes !== gives;
        const take = await this.weights(job, folder, [
          'linear.weight',
          ...(config.bias ? ['linear.bias'] : []),
          ...(projects ? ['residual.weight'] : []),
        ]);
        const step: Step = {
          kind: 'dense',
          weight: await take('linear.weight', [gives, takes]),
          bias: config.bias ? await take('linear.bias', [gives]) : undefined,
          activation,
          residual: projects ? await take('residual.weight', [gives, takes]) : config.use_residual,
        };
        return { step, takes, gives };
      }
      default:
        throw new Unserved(`Stagecoach doesn't have its ${kind} module`);
    }
  }

  /** Opens a module's weights, which may hold only `names`. Returns a function that stores one of them. */
  private async weights(
    { blobs }: Job,
    folder: string,
    names: readonly string[],
  ): Promise<(name: string, shape: number[]) => Promise<BlobRef>> {
    const pickled = this.fileOf(folder, 'pytorch_model.bin');
    if (this.files.has(pickled) && !this.files.has(this.fileOf(folder, 'model.safetensors')))
      throw new Unserved(`${pickled} is a PyTorch file; save the model again, as safetensors`);
    const file = this.needed(folder, 'model.safetensors');
    if (this.files.sizeOf(file) > MAX_MODULE_BYTES) throw tooHeavy();
    const tensors = await readSafetensors(await this.files.open(file), file);
    const misfit = (what: string): StagecoachError =>
      new StagecoachError(
        'file_damaged',
        `"${file}" ${what}.`,
        'Check that it and the config.json beside it belong to the same model.',
      );
    const extra = tensors.find(({ name }) => !names.includes(name));
    if (extra) throw misfit(`has a tensor "${extra.name}" that its config does not call for`);
    return async (name, shape) => {
      const tensor = tensors.find((candidate) => candidate.name === name);
      if (!tensor || !isDeepStrictEqual(tensor.shape, shape))
        throw misfit(`has no tensor "${name}" of the shape [${shape.join(', ')}]`);
      return (await storeRows(blobs, [tensor])).data;
    };
  }

  private fileOf(folder: string, name: string): string {
    return besideFile(this.listFile, path.posix.join(folder, name));
  }

  private needed(folder: string, name: string): string {
    const file = this.fileOf(folder, name);
    if (!this.files.has(file)) throw new Unserved(`${file} is missing`);
    return file;
  }

  private async optional<Schema extends z.ZodType>(
    file: string,
    schema: Schema,
  ): Promise<z.output<Schema>> {
    return this.files.has(file) ? read(this.files, file, schema) : schema.parse({});
  }
}

async function read<Schema extends z.ZodType>(
  files: ModelFiles,
  file: string,
  schema: Schema,
): Promise<z.output<Schema>> {
  return parseOrThrow(schema, await files.json(file), {
    code: 'config_unreadable',
    subject: file,
    remedy: 'Use the file that was published with the model.',
  });
}
