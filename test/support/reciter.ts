import path from 'node:path';
import { folderWith } from './folders.ts';
import { safetensors, TEMPLATE, tinyCheckpoint, type Weights } from './tiny-checkpoint.ts';
import { ggufFile, tinyGgufContents } from './tiny-gguf.ts';

const [NEWLINE, START, END] = [10, 256, 257];
const [HIDDEN, MLP, KEYS, LAYERS] = [64, 128, 32, 6];

/** `texts` are the tokens after the bytes. */
function recital(pieces: string[], special: string[]) {
  const texts = [...new Set(['<|start|>', '<|end|>', ...pieces, ...special])];
  const vocabulary = START + texts.length;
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
  // The prompt ends in a newline, or in the piece that comes before the first one later on.
  const chain = [NEWLINE, ...pieces.map((piece) => START + texts.indexOf(piece)), END];
  const distinct = [...new Set(chain)];
  for (let step = 0; step < chain.length - 1; step++) {
    const place = distinct.indexOf(chain[step]!);
    embedding[chain[step]! * HIDDEN + place] = 1;
    head[chain[step + 1]! * HIDDEN + place] ||= 10 - step / 100;
  }
  return { texts, vocabulary, weights };
}

/**
 * A folder with a real Llama checkpoint, called "reciter", that answers anything with these pieces
 * (at most 63 different ones), one token each. Its layers add nothing, and its head maps each token
 * to the next. Where a piece comes again, a repetition penalty has it go on to another than before.
 * `special` are further special tokens.
 */
export function reciter(pieces: string[], template = TEMPLATE, special: string[] = []) {
  const { texts, vocabulary, weights } = recital(pieces, special);
  const files = tinyCheckpoint({ config: { vocab_size: vocabulary } });
  const { added_tokens: tokens } = files['tokenizer.json'] as { added_tokens: object[] };
  tokens.push(
    ...texts.slice(2).map((content, index) => ({
      ...tokens[0],
      id: END + 1 + index,
      content,
      special: special.includes(content),
    })),
  );
  Object.assign(files['tokenizer_config.json'], { chat_template: template });
  if (new Set(pieces).size < pieces.length)
    files['generation_config.json'] = { repetition_penalty: 1.2 };
  return folderWith({ ...files, 'model.safetensors': safetensors(weights) }, 'reciter');
}

/** The same as a GGUF file in Q8_0, whose only end token is `<|end|>`. Pieces that come again need a `frequency_penalty`. */
export function ggufReciter(pieces: string[], template: string, special: string[]) {
  const { texts, vocabulary, weights } = recital(pieces, special);
  const config = { vocab_size: vocabulary };
  const contents = tinyGgufContents({ config, isQuantized: true, draw: () => weights });
  const bytes = (contents.metadata['tokenizer.ggml.tokens'] as string[]).slice(0, START);
  const types = texts.map((text, index) => (index < 2 || special.includes(text) ? 3 : 4));
  const file = ggufFile(contents, {
    'tokenizer.ggml.tokens': [...bytes, ...texts],
    'tokenizer.ggml.token_type': [...bytes.map(() => 1), ...types],
    'tokenizer.chat_template': template,
  });
  return path.join(folderWith({ 'reciter.gguf': file }), 'reciter.gguf');
}
