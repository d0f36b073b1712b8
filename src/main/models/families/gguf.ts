// How a family's file declares its GGUF form, and what families share of it. A declaration leads back
// from what llama.cpp's converter wrote to transformers' config.json and tensors.
import type { z } from 'zod';

export interface GgufForm<FamilyConfig> {
  /** The values of `general.architecture` that mean this family. The first is llama.cpp's. */
  readonly architectures: readonly string[];
  /**
   * Its own part of config.json, which overrides `usual`: what sources/gguf/config.ts makes of the
   * sizes, heads, epsilon, rotation and tied tables. A key of the file that nobody reads is refused.
   */
  config?(metadata: Metadata, usual: Settings): Settings;
  /** Its own tensors, which override `USUAL_TENSORS`. */
  tensors?(config: FamilyConfig): TensorRules;
  /** What its original tokenizer does and a file doesn't say. `tokens` are the file's, by their ids. */
  tokenizer?(tokens: readonly string[]): TokenizerHints;
}

export interface TokenizerHints {
  /** For files whose `tokenizer.ggml.pre` is missing or `default`, as Ollama's may be. */
  readonly pre?: string;
  /** When SentencePiece puts a space before a text, unless the file turns that off. By default, always. */
  readonly addsSpace?: 'never' | 'always' | 'if it has none';
  /** The added tokens that swallow the white space before them, and those that do so after them. */
  readonly stripsLeft?: RegExp;
  readonly stripsRight?: RegExp;
  /** For files without a chat template, as Ollama's may be. */
  readonly chatTemplate?: string;
}

/** A part of config.json. A setting that is undefined takes the family's default. */
export type Settings = Readonly<Record<string, unknown>>;

/** Keys are given without the architecture's name, as in `attention.sliding_window`. */
export interface Metadata {
  readonly layerCount: number;
  number(key: string): number | undefined;
  /** A number for each layer, from a list or from one value for all. A flag counts as 0 or 1. */
  perLayer(key: string): readonly number[] | undefined;
  /** Any other kind of value. */
  read<Value>(key: string, schema: z.ZodType<Value>): Value | undefined;
  /** Refuses the key by name, unless it has one of these values or none. */
  allowOnly(key: string, ...allowed: unknown[]): void;
  /** Accepts keys that change nothing for text. */
  ignore(...keys: string[]): void;
  /** By a tensor's whole name in the file. The outermost axis comes first. */
  shapeOf(tensor: string): readonly number[] | undefined;
  /** The values of `rope_freqs`, `rope_factors_short` or `rope_factors_long`. */
  factors(tensor: string): readonly number[] | undefined;
}

/** How to make one of the graph's tensors of one in the file. Axes of size 1 come back by themselves. */
export interface TensorRule {
  readonly name: string;
  /** For each of its rows, the row of the file that holds it. In a stack, this goes for each matrix. */
  readonly rows?: () => readonly number[];
  /** The same for columns. Blocks can't be cut, so the graph reorders its input instead. */
  readonly columns?: () => readonly number[];
  /** Undoes what the converter did to each number. */
  readonly values?: (stored: number) => number;
}

/**
 * By the names in the file, without `blk.N.`. A name without `.weight` or `.bias` stands for both, and
 * its rule's name then has neither. A list cuts one tensor into several, and an empty one leaves it out.
 */
export type TensorRules = Readonly<Record<string, string | TensorRule | readonly TensorRule[]>>;

export const USUAL_TENSORS = {
  token_embd: 'embed_tokens',
  output_norm: 'norm',
  output: 'lm_head',
  attn_norm: 'input_layernorm',
  attn_q: 'self_attn.q_proj',
  attn_k: 'self_attn.k_proj',
  attn_v: 'self_attn.v_proj',
  attn_q_norm: 'self_attn.q_norm',
  attn_k_norm: 'self_attn.k_norm',
  attn_output: 'self_attn.o_proj',
  ffn_norm: 'post_attention_layernorm',
  ffn_gate: 'mlp.gate_proj',
  ffn_up: 'mlp.up_proj',
  ffn_down: 'mlp.down_proj',
  ffn_gate_inp: 'mlp.gate',
  ffn_gate_exps: 'mlp.experts.gate_proj',
  ffn_up_exps: 'mlp.experts.up_proj',
  ffn_down_exps: 'mlp.experts.down_proj',
} as const satisfies TensorRules;

/** `count` rows, from `first` on. */
export function rowRange(first: number, count: number): number[] {
  return Array.from({ length: count }, (_, index) => first + index);
}

/** A norm that multiplies by `1 + weight`. The converter has added the 1. */
export function zeroCentered(name: string): TensorRule {
  return { name, values: (stored) => stored - 1 };
}

/** transformers rotates a head's two halves against each other. In these files, they are interleaved. */
export function interleavedHeads(config: {
  hidden_size: number;
  num_attention_heads: number;
  num_key_value_heads?: number | null;
  head_dim?: number | null;
}): TensorRules {
  const queries = config.num_attention_heads;
  const size = config.head_dim ?? config.hidden_size / queries;
  const rule = (name: string, heads: number): TensorRule => ({
    name,
    rows: () =>
      rowRange(0, heads * size).map((row) => {
        const inHead = row % size;
        return row - inHead + (inHead < size / 2 ? 2 * inHead : 2 * inHead - size + 1);
      }),
  });
  return {
    attn_q: rule(USUAL_TENSORS.attn_q, queries),
    attn_k: rule(USUAL_TENSORS.attn_k, config.num_key_value_heads ?? queries),
  };
}
