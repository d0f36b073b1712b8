// Makes transformers' config.json of a GGUF file's metadata, with the help of its family's declaration.
import { z } from 'zod';
import { StagecoachError } from '../../../../shared/errors.ts';
import { at, greatest } from '../../../../shared/lists.ts';
import { MAX_LAYERS } from '../../cut/decoder-ports.ts';
import type { Family } from '../../families/family.ts';
import type { Metadata, Settings } from '../../families/gguf.ts';
import * as registry from '../../families/registry.ts';
import type { GgufHeader, GgufTensor } from './header.ts';
import { requiredValue, unsupportedValue, valueOf } from './metadata.ts';

const FAMILIES: Family[] = Object.values(registry);
const ARCHITECTURE = 'general.architecture';
/** Keys that say nothing about text, or nothing that the tensors don't say too. */
const HARMLESS =
  /^(vision|audio|mm)\.|_token_(id|index)$|^(vocab_size|tensor_data_layout|rope\.scaling\.finetuned)$/;

/** Tensors that hold a part of the config: a divisor for each rotary frequency. */
export const FACTORS = /^(?:blk\.0\.)?(rope_freqs|rope_factors_short|rope_factors_long)\.weight$/;

export function familyOfGguf(header: GgufHeader): Family {
  const architecture = requiredValue(header, ARCHITECTURE, z.string());
  const family = FAMILIES.find(({ gguf }) => gguf?.architectures.includes(architecture));
  if (family) return family;
  const known = FAMILIES.flatMap(({ gguf }) => gguf?.architectures[0] ?? []);
  throw unsupportedValue(header, ARCHITECTURE, `builds ${known.join(', ')}`);
}

/** `factors` has the values of the tensors that `FACTORS` matches. */
export function configOfGguf(
  header: GgufHeader,
  tensors: readonly GgufTensor[],
  factors: ReadonlyMap<string, readonly number[]>,
): Settings {
  const family = familyOfGguf(header);
  const metadata = new FileMetadata(header, tensors, factors);
  const usual = usualSettings(metadata, tensors);
  const own = family.gguf?.config?.(metadata, usual);
  metadata.refuseUnread();
  return { model_type: at(family.modelTypes, 0), ...usual, ...own };
}

const numberOrFlag = z.union([z.number(), z.boolean().transform(Number)]);

class FileMetadata implements Metadata {
  readonly layerCount: number;
  private readonly prefix: string;
  /** The keys and the tensors of factors that somebody has asked for. */
  private readonly known = new Set<string>();

  constructor(
    private readonly header: GgufHeader,
    private readonly tensors: readonly GgufTensor[],
    private readonly factorTensors: ReadonlyMap<string, readonly number[]>,
  ) {
    this.prefix = `${requiredValue(header, ARCHITECTURE, z.string())}.`;
    const count = z.int().min(0).max(MAX_LAYERS);
    const blocks = this.required('block_count', count);
    // The last blocks may predict further tokens, which text doesn't need.
    this.layerCount = blocks - (this.read('nextn_predict_layers', count.max(blocks)) ?? 0);
  }

  read<Value>(key: string, schema: z.ZodType<Value>): Value | undefined {
    this.known.add(key);
    return valueOf(this.header, this.prefix + key, schema);
  }

  required<Value>(key: string, schema: z.ZodType<Value>): Value {
    this.known.add(key);
    return requiredValue(this.header, this.prefix + key, schema);
  }

  number(key: string): number | undefined {
    return this.read(key, z.number());
  }

  /** Converters write 0 for a setting that the model doesn't have. */
  nonzero(key: string): number | undefined {
    const value = this.number(key);
    return value === 0 ? undefined : value;
  }

  perLayer(key: string): readonly number[] | undefined {
    const { layerCount } = this;
    const value = this.read(key, z.union([numberOrFlag, z.array(numberOrFlag).min(layerCount)]));
    return typeof value === 'number'
      ? Array.from({ length: layerCount }, () => value)
      : value?.slice(0, layerCount);
  }

  allowOnly(key: string, ...allowed: unknown[]): void {
    const value = this.read(key, z.unknown());
    if (value === undefined || allowed.includes(value)) return;
    const values = allowed.map((one) => JSON.stringify(one)).join(', ');
    throw unsupportedValue(this.header, this.prefix + key, `builds only ${values}`);
  }

  ignore(...keys: string[]): void {
    for (const key of keys) this.known.add(key);
  }

  shapeOf(tensor: string): readonly number[] | undefined {
    return this.tensors.find(({ name }) => name === tensor)?.shape;
  }

  factors(tensor: string): readonly number[] | undefined {
    return this.factorTensors.get(tensor);
  }

  /** A setting that nobody knows may change the maths. */
  refuseUnread(): void {
    const unread = this.header.keys
      .filter((key) => key.startsWith(this.prefix))
      .map((key) => key.slice(this.prefix.length))
      .find((key) => !this.known.has(key) && !HARMLESS.test(key));
    if (unread !== undefined)
      throw unsupportedValue(this.header, this.prefix + unread, "doesn't know that setting");
  }
}

function usualSettings(metadata: FileMetadata, tensors: readonly GgufTensor[]): Settings {
  const size = z.int().positive();
  const width = metadata.required('embedding_length', size);
  // Layers without attention have 0 heads. Any other difference shows in their tensors' shapes.
  const mostOf = (key: string): number | undefined => {
    const most = greatest(metadata.perLayer(key) ?? []);
    return most > 0 ? most : undefined;
  };
  const heads = mostOf('attention.head_count') ?? metadata.required('attention.head_count', size);
  const headSize = metadata.nonzero('attention.key_length') ?? Math.floor(width / heads);
  const experts = metadata.nonzero('expert_count');
  const expertWidth =
    metadata.nonzero('expert_feed_forward_length') ??
    metadata.shapeOf('blk.0.ffn_down_exps.weight')?.at(-1);
  metadata.allowOnly('attention.value_length', headSize, 0);
  metadata.allowOnly('attention.causal', true);
  metadata.allowOnly('pooling_type', 0);
  metadata.allowOnly('expert_group_count', 0, 1);
  metadata.allowOnly('expert_group_used_count', 0, 1);
  return {
    vocab_size: metadata.shapeOf('token_embd.weight')?.[0],
    hidden_size: width,
    intermediate_size: metadata.perLayer('feed_forward_length')?.find(Boolean) ?? expertWidth,
    num_hidden_layers: metadata.layerCount,
    num_attention_heads: heads,
    num_key_value_heads: mostOf('attention.head_count_kv') ?? heads,
    head_dim: headSize,
    max_position_embeddings: metadata.required('context_length', size),
    rms_norm_eps: metadata.number('attention.layer_norm_rms_epsilon'),
    tie_word_embeddings: metadata.shapeOf('output.weight') === undefined,
    attention_bias: tensors.some(({ name }) => /^blk\.\d+\.attn_(q|qkv|output)\.bias$/.test(name)),
    num_experts: experts,
    num_local_experts: experts,
    num_experts_per_tok: metadata.nonzero('expert_used_count'),
    moe_intermediate_size: expertWidth,
    rope_parameters: {
      rope_theta: metadata.nonzero('rope.freq_base'),
      partial_rotary_factor: rotatedShare(metadata.nonzero('rope.dimension_count'), headSize),
      frequency_factors: metadata.factors('rope_freqs'),
      ...scalingOf(metadata),
    },
  };
}

/** The family multiplies it by the head's size and rounds down, so it must not come out too small. */
function rotatedShare(rotated: number | undefined, headSize: number): number | undefined {
  if (rotated === undefined || rotated === headSize) return undefined;
  const share = rotated / headSize;
  return share * headSize < rotated ? share + Number.EPSILON : share;
}

function scalingOf(metadata: FileMetadata): Settings {
  const scaling = (key: string): number | undefined => metadata.nonzero(`rope.scaling.${key}`);
  metadata.allowOnly('rope.scaling.type', 'none', 'linear', 'yarn', 'longrope', 'default', '');
  const kind = metadata.read('rope.scaling.type', z.string());
  const factor = scaling('factor') ?? metadata.nonzero('rope.scale_linear');
  const trained = { original_max_position_embeddings: scaling('original_context_length') };
  const [short, long] = ['short', 'long'].map((range) => metadata.factors(`rope_factors_${range}`));
  if (short ?? long ?? kind === 'longrope') {
    metadata.allowOnly('rope.scaling.factor', 0, 1);
    const factors = { short_factor: short, long_factor: long };
    const amplitude = scaling('attn_factor') ?? 1;
    return { rope_type: 'longrope', ...trained, ...factors, attention_factor: amplitude };
  }
  metadata.allowOnly('rope.scaling.attn_factor', 1);
  if (kind === 'yarn') {
    metadata.allowOnly('rope.scaling.yarn_ext_factor', 1);
    return {
      rope_type: 'yarn',
      factor,
      ...trained,
      attention_factor: scaling('yarn_attn_factor'),
      beta_fast: scaling('yarn_beta_fast'),
      beta_slow: scaling('yarn_beta_slow'),
    };
  }
  // As in llama.cpp, a factor without a kind is linear.
  return factor === undefined || kind === 'none' ? {} : { rope_type: 'linear', factor };
}

/** The families' messages speak of config.json, which the owner of a GGUF file has never seen. */
export function inTermsOf<Result>(header: GgufHeader, work: () => Result): Result {
  try {
    return work();
  } catch (error) {
    if (!(error instanceof StagecoachError)) throw error;
    const message = error.message.replace('config.json', () => `The metadata of "${header.name}"`);
    throw new StagecoachError(error.code, message, 'Add another model, or another file of it.');
  }
}
