// Chats with pictures, and a tiny model that takes them.
import { folderWith } from './folders.ts';
import type { TestHost } from './host.ts';
import {
  byteTokenizer,
  HYBRIDS,
  seededRandom,
  tinyCheckpoint,
  type Weights,
} from './tiny-checkpoint.ts';

export const pictureOf = (bytes: Uint8Array, detail?: string) => ({
  type: 'image_url',
  image_url: { url: `data:image/png;base64,${Buffer.from(bytes).toString('base64')}`, detail },
});

/** Turns of the user and the assistant, each a list of texts and pictures. */
export const messagesOf = (turns: (string | object)[][]) =>
  turns.map((parts, index) => ({
    role: index % 2 ? 'assistant' : 'user',
    content: parts.map((part) => (typeof part === 'string' ? { type: 'text', text: part } : part)),
  }));

/** The greedy answer of the model "tiny", or the error. */
export async function askAbout({ post }: TestHost, turns: (string | object)[][], fields = {}) {
  const response = await post('/v1/chat/completions', {
    ...{ model: 'tiny', temperature: 0, ignore_eos: true, max_tokens: 10, logprobs: true },
    messages: messagesOf(turns),
    ...fields,
  });
  const { choices, usage, error } = await response.json();
  return {
    status: response.status,
    error,
    tokens: choices?.[0].output_ids as number[],
    logprobs: choices?.[0].logprobs?.content.map(({ logprob }) => logprob) as number[],
    promptTokens: usage?.prompt_tokens as number,
    cachedTokens: usage?.prompt_tokens_details.cached_tokens as number,
  };
}

const WIDTH = 32;
const TOWER_SHAPES = {
  'patch_embed.proj': [WIDTH, 3, 2, 4, 4],
  'blocks.0.norm1': [WIDTH],
  'blocks.0.attn.qkv': [3 * WIDTH, WIDTH],
  'blocks.0.attn.proj': [WIDTH, WIDTH],
  'blocks.0.norm2': [WIDTH],
  'blocks.0.mlp.linear_fc1': [WIDTH, WIDTH],
  'blocks.0.mlp.linear_fc2': [WIDTH, WIDTH],
  'merger.norm': [WIDTH],
  'merger.linear_fc1': [4 * WIDTH, 4 * WIDTH],
  'merger.linear_fc2': [64, 4 * WIDTH],
};

/** A Qwen3.5 with a vision tower. A token is a square of 8 pixels. */
export function tinySeer(edit?: (weights: Weights) => void) {
  const { config, publish, edit: nest } = HYBRIDS['qwen3_5 as published, beside a vision tower'];
  const random = seededRandom(3);
  const drawn = (shape: number[]) => ({
    shape,
    values: Float32Array.from({ length: shape.reduce((a, b) => a * b) }, () => random() - 0.5),
  });
  const vision_config = {
    ...{ depth: 1, hidden_size: WIDTH, intermediate_size: WIDTH, num_heads: 2 },
    ...{ patch_size: 4, num_position_embeddings: 16 },
  };
  const files = tinyCheckpoint({
    config,
    publish: (text) => ({ ...publish(text), vision_config }),
    edit(weights) {
      nest(weights);
      weights['model.visual.pos_embed.weight'] = drawn([16, WIDTH]);
      for (const [name, shape] of Object.entries(TOWER_SHAPES)) {
        weights[`model.visual.${name}.weight`] = drawn(shape);
        weights[`model.visual.${name}.bias`] = drawn(shape.slice(0, 1));
      }
      edit?.(weights);
    },
  });
  const tokenizer = byteTokenizer();
  const [special] = tokenizer.added_tokens;
  for (const [index, content] of ['<|vision_start|>', '<|vision_end|>'].entries())
    tokenizer.added_tokens.push({ ...special, id: 258 + index, content });
  return folderWith(
    {
      ...files,
      'tokenizer.json': tokenizer,
      'preprocessor_config.json': { size: { shortest_edge: 64, longest_edge: 2 ** 24 } },
    },
    'tiny',
  );
}
