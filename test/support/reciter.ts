import { folderWith } from './folders.ts';
import { safetensors, tinyCheckpoint, type Weights } from './tiny-checkpoint.ts';

const [NEWLINE, END, FIRST_PIECE] = [10, 257, 258];
const [HIDDEN, MLP, KEYS, LAYERS] = [64, 128, 32, 6];

/**
 * A folder with a real Llama checkpoint, called "reciter", that answers anything with these pieces
 * (at most 63, all different), one token each. Its layers add nothing, and its head maps each token
 * to the next.
 */
export function reciter(pieces: string[]) {
  const vocabulary = FIRST_PIECE + pieces.length;
  const weights: Weights = {};
  const add = (name: string, shape: number[], value = 0) => {
    const values = new Float32Array(shape.reduce((a, b) => a * b)).fill(value);
    weights[`${name}.weight`] = { shape, values };
    return values;
  };
  for (let index = 0; index < LAYERS; index++) {
    const layer = `model.layers.${index}`;
    for (const [name, rows] of Object.entries({ q: HIDDEN, k: KEYS, v: KEYS, o: HIDDEN })) {
      add(`${layer}.self_attn.${name}_proj`, [rows, HIDDEN]);
    }
    add(`${layer}.mlp.gate_proj`, [MLP, HIDDEN]);
    add(`${layer}.mlp.up_proj`, [MLP, HIDDEN]);
    add(`${layer}.mlp.down_proj`, [HIDDEN, MLP]);
    add(`${layer}.input_layernorm`, [HIDDEN], 1);
    add(`${layer}.post_attention_layernorm`, [HIDDEN], 1);
  }
  add('model.norm', [HIDDEN], 1);
  const embedding = add('model.embed_tokens', [vocabulary, HIDDEN]);
  const head = add('lm_head', [vocabulary, HIDDEN]);
  // The chat template ends in a newline.
  const chain = [NEWLINE, ...pieces.map((_, index) => FIRST_PIECE + index), END];
  for (let step = 0; step < chain.length - 1; step++) {
    embedding[chain[step]! * HIDDEN + step] = 1;
    head[chain[step + 1]! * HIDDEN + step] = 10;
  }

  const files = tinyCheckpoint({ config: { vocab_size: vocabulary } });
  const { added_tokens: tokens } = files['tokenizer.json'] as { added_tokens: object[] };
  tokens.push(
    ...pieces.map((content, index) => ({
      ...tokens[0],
      id: FIRST_PIECE + index,
      content,
      special: false,
    })),
  );
  return folderWith({ ...files, 'model.safetensors': safetensors(weights) }, 'reciter');
}
