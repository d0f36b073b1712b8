import fs from 'node:fs';
import path from 'node:path';
import { bytesOf, elementCount } from '../../../shared/tensor.ts';

/** The config.json of a Llama. */
export interface Shape {
  readonly model_type: string;
  readonly hidden_size: number;
  readonly intermediate_size: number;
  readonly num_hidden_layers: number;
  readonly num_attention_heads: number;
  readonly num_key_value_heads: number;
  readonly max_position_embeddings: number;
  readonly rms_norm_eps: number;
  readonly rope_theta: number;
  readonly vocab_size: number;
  readonly tie_word_embeddings: boolean;
}

const BFLOAT16_ONE = 0x3f80;

function tensorShapes(shape: Shape): [string, number[]][] {
  const { hidden_size: hidden, intermediate_size: mlp } = shape;
  const keys = (hidden / shape.num_attention_heads) * shape.num_key_value_heads;
  const layer = {
    input_layernorm: [hidden],
    'self_attn.q_proj': [hidden, hidden],
    'self_attn.k_proj': [keys, hidden],
    'self_attn.v_proj': [keys, hidden],
    'self_attn.o_proj': [hidden, hidden],
    post_attention_layernorm: [hidden],
    'mlp.gate_proj': [mlp, hidden],
    'mlp.up_proj': [mlp, hidden],
    'mlp.down_proj': [hidden, mlp],
  };
  const layers = Array.from({ length: shape.num_hidden_layers }, (_, index) =>
    Object.entries(layer).map(([name, sizes]): [string, number[]] => [
      `model.layers.${index}.${name}`,
      sizes,
    ]),
  );
  const table = [shape.vocab_size, hidden];
  const head: [string, number[]][] = shape.tie_word_embeddings ? [] : [['lm_head', table]];
  return [['model.embed_tokens', table], ...layers.flat(), ['model.norm', [hidden]], ...head];
}

/** Writes a bfloat16 checkpoint with seeded random weights. Speed does not depend on their values. */
export function writeRandomCheckpoint(folder: string, shape: Shape): void {
  const write = (name: string, value: object): void =>
    fs.writeFileSync(path.join(folder, name), JSON.stringify(value));
  fs.mkdirSync(folder, { recursive: true });
  write('config.json', shape);
  const vocab = Object.fromEntries(
    Array.from({ length: shape.vocab_size }, (_, id) => [`t${id}`, id]),
  );
  const parts = { normalizer: null, pre_tokenizer: null, post_processor: null };
  write('tokenizer.json', {
    ...parts,
    decoder: { type: 'ByteLevel', add_prefix_space: false, trim_offsets: true },
    added_tokens: [],
    model: { type: 'BPE', vocab, merges: [] },
  });

  const tensors = tensorShapes(shape);
  let offset = 0;
  const entries = tensors.map(([name, sizes]) => {
    const range = [offset, (offset += 2 * elementCount(sizes))];
    return [`${name}.weight`, { dtype: 'BF16', shape: sizes, data_offsets: range }] as const;
  });
  const header = Buffer.from(JSON.stringify(Object.fromEntries(entries)));
  const file = path.join(folder, 'model.safetensors');
  fs.writeFileSync(
    file,
    Buffer.concat([bytesOf(BigUint64Array.of(BigInt(header.length))), header]),
  );
  let state = 1;
  for (const [, sizes] of tensors) {
    const values = new Uint16Array(elementCount(sizes)).fill(BFLOAT16_ONE);
    for (let index = 0; sizes.length > 1 && index < values.length; index++) {
      state = (Math.imul(state, 1664525) + 1013904223) | 0;
      // Either sign, and a magnitude from 1/128 to 1/32.
      values[index] = 0x3c00 | ((state >>> 16) & 0x80ff);
    }
    fs.appendFileSync(file, bytesOf(values));
  }
}
