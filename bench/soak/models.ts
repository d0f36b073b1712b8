import fs from 'node:fs';
import path from 'node:path';
import { writeRandomCheckpoint } from '../random-checkpoint.ts';

/** The most layers of a model that the requester holds, and that a lender does. */
export const HELD_LAYERS = { requester: 2, lender: 4 };

/** The requester holds a model of two layers alone, and needs both lenders for a longer one. */
export const LAYERS = { local: 2, split: 8, steady: 9, passing: 3 };
export type LanguageModel = keyof typeof LAYERS;

/** Never unloaded or killed, so that what a long-lived route or worker gathers can show. */
export const STEADY = 'steady';
/** Added and removed again and again. */
export const PASSING = 'passing';
export const SAMPLE = 'find-edges';

const TEMPLATE =
  "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}<|end|>{% endfor %}" +
  '{% if add_generation_prompt %}assistant: {% endif %}';

/** A tiny chat model with a token for each ASCII letter, so that a grammar can spell JSON. */
export function writeChatCheckpoint(folder: string, layers: number): void {
  const write = (name: string, value: object): void =>
    fs.writeFileSync(path.join(folder, name), JSON.stringify(value));
  const visible = Array.from({ length: 94 }, (_, index) => String.fromCharCode(33 + index));
  // Byte-level tokenizers write a space so.
  const letters = [...visible, 'Ġ'];
  writeRandomCheckpoint(folder, {
    model_type: 'llama',
    hidden_size: 64,
    intermediate_size: 128,
    num_hidden_layers: layers,
    num_attention_heads: 4,
    num_key_value_heads: 2,
    max_position_embeddings: 1024,
    rms_norm_eps: 1e-5,
    rope_theta: 10_000,
    vocab_size: letters.length + 1,
    tie_word_embeddings: false,
  });
  const level = { type: 'ByteLevel', add_prefix_space: false, use_regex: false };
  write('tokenizer.json', {
    added_tokens: [{ id: letters.length, content: '<|end|>', special: true, normalized: false }],
    normalizer: null,
    pre_tokenizer: level,
    post_processor: null,
    decoder: level,
    model: {
      type: 'BPE',
      vocab: Object.fromEntries(letters.map((letter, id) => [letter, id])),
      merges: [],
    },
  });
  write('tokenizer_config.json', { eos_token: '<|end|>', chat_template: TEMPLATE });
}
