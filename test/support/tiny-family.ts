// Tiny checkpoints of a family. Each file in families/ is a group of them, and
// scripts/record-families.py records transformers' answers for a group in fixtures/families/.
import { seededRandom, type tinyCheckpoint, type Weights } from './tiny-checkpoint.ts';

/** What a file in families/ exports as `CHECKPOINTS`, by the names that the tests show. */
export type Checkpoints = Record<string, Parameters<typeof tinyCheckpoint>[0] & Checks>;

interface Checks {
  /** The base suite has time for one checkpoint of each family. */
  isInBaseSuite?: boolean;
  /** The mean error of a log-probability, where it may be larger than usual. */
  tolerance?: { int8?: number; int4?: number; float16?: number };
  /** Has it compared with llama.cpp, by default as F32, Q8_0 and Q4_0. The types are its quantiser's. */
  gguf?: { types?: string[]; tolerance?: { floats?: number; rounded?: number } };
  /** Whether devices that compute in float16 decline it. */
  exceedsFloat16?: boolean;
}

/** Draws tensors under the names that a family's files have. The tests write those by hand. */
export class Drawing {
  readonly weights: Weights = {};
  private readonly random = seededRandom(7);

  values(name: string, shape: number[], centre: number, spread: number) {
    const length = shape.reduce((a, b) => a * b);
    const values = Float32Array.from({ length }, () => centre + spread * (2 * this.random() - 1));
    this.weights[name] = { shape, values };
    return values;
  }

  /** A matrix, or a stack of them. Its columns differ in size, so that wrong balancing would show. */
  matrix(name: string, shape: number[], gain = 1) {
    const columns = shape.at(-1)!;
    const sizes = Array.from({ length: columns }, () => 0.2 + 1.4 * this.random());
    const values = this.values(name, shape, 0, (2 * gain) / Math.sqrt(columns));
    for (const index of values.keys()) values[index] *= sizes[index % columns];
  }

  linear(name: string, rows: number, columns: number, hasBias = false) {
    this.matrix(`${name}.weight`, [rows, columns]);
    if (hasBias) this.values(`${name}.bias`, [rows], 0, 0.3);
  }

  /** The centre is 0 for a norm that multiplies by `1 + weight`. */
  norm(name: string, size: number, centre = 1) {
    this.values(`${name}.weight`, [size], centre, 0.3);
  }

  attention(name: string, config, hasBias = false) {
    const { hidden_size: hidden, num_attention_heads: heads } = config;
    const size = config.head_dim ?? hidden / heads;
    this.linear(`${name}.q_proj`, heads * size, hidden, hasBias);
    this.linear(`${name}.k_proj`, config.num_key_value_heads * size, hidden, hasBias);
    this.linear(`${name}.v_proj`, config.num_key_value_heads * size, hidden, hasBias);
    this.linear(`${name}.o_proj`, hidden, heads * size, hasBias);
  }

  mlp(name: string, hidden: number, width: number, hasBias = false) {
    this.linear(`${name}.gate_proj`, width, hidden, hasBias);
    this.linear(`${name}.up_proj`, width, hidden, hasBias);
    this.linear(`${name}.down_proj`, hidden, width, hasBias);
  }
}

/** A `draw` for a model with Llama's tables and norms. `drawLayer` adds the rest of each layer. */
export function decoderOf(
  drawLayer: (drawing: Drawing, layer: string, config, index: number) => void,
  normCentre = 1,
) {
  return (config): Weights => {
    const drawing = new Drawing();
    const { hidden_size: hidden, vocab_size: tokens } = config;
    // With a small embedding, the layers would magnify each rounding until int4 told us nothing.
    drawing.matrix('model.embed_tokens.weight', [tokens, hidden], 16);
    for (let index = 0; index < config.num_hidden_layers; index++) {
      const layer = `model.layers.${index}`;
      drawing.norm(`${layer}.input_layernorm`, hidden, normCentre);
      drawLayer(drawing, layer, config, index);
      drawing.norm(`${layer}.post_attention_layernorm`, hidden, normCentre);
    }
    // It has either sign, or a tied head would only repeat the last token.
    drawing.values('model.norm.weight', [hidden], normCentre - 1, 0.96 / Math.sqrt(hidden));
    if (!config.tie_word_embeddings) drawing.matrix('lm_head.weight', [tokens, hidden], 16);
    return drawing.weights;
  };
}

/** The settings of config.json that name a family. */
export const named = (type: string, name: string) => ({
  model_type: type,
  architectures: [`${name}ForCausalLM`],
});
