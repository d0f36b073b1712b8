// Gemma's settings, and its published sizes in outline. families.test.ts runs tiny checkpoints.
import { describe, expect, test } from 'vitest';
import { totalsOf } from '../src/main/machine/block-totals.ts';

import { architectureOf } from '../src/main/models/families/architecture.ts';
import { gemma3 } from '../src/main/models/families/gemma3.ts';
import type { LanguageManifest } from '../src/main/models/manifest.ts';
import { outlineBlocks } from '../src/main/models/outline.ts';
import { configOfGguf } from '../src/main/models/sources/gguf/config.ts';
import { bytesAcross } from '../src/main/models/part.ts';
import { render } from '../src/main/tasks/text/chat-template.ts';
import { sum } from '../src/shared/lists.ts';
import { MIB } from '../src/shared/sizes.ts';
import { elementCount } from '../src/shared/tensor.ts';

const typesOf = (layers: number, pattern: number) =>
  Array.from({ length: layers }, (_, index) =>
    (index + 1) % pattern === 0 ? 'full_attention' : 'sliding_attention',
  );

const FOUR_B = {
  model_type: 'gemma3',
  text_config: { hidden_size: 2560, intermediate_size: 10_240, num_hidden_layers: 34 },
};
const E2B = {
  model_type: 'gemma4_text',
  ...{ hidden_size: 1536, intermediate_size: 6144, num_key_value_heads: 1 },
  ...{ num_hidden_layers: 35, layer_types: typesOf(35, 5) },
  ...{ num_kv_shared_layers: 20, use_double_wide_mlp: true },
};
const A4B = {
  model_type: 'gemma4_text',
  ...{ hidden_size: 2816, intermediate_size: 2112, hidden_size_per_layer_input: 0 },
  ...{ num_attention_heads: 16, num_key_value_heads: 8 },
  ...{ attention_k_eq_v: true, num_global_key_value_heads: 2 },
  ...{ enable_moe_block: true, num_experts: 128, top_k_experts: 8, moe_intermediate_size: 704 },
};

// The counts are those of transformers' own models for these settings.
test.each([
  [FOUR_B, 3_880_263_168],
  [E2B, 4_628_569_379],
  [A4B, 25_233_141_790],
])('the defaults give a published size its weights', (config, count) => {
  const { shapes, contextLimit } = architectureOf(config);
  expect(sum([...shapes.values()].map(elementCount))).toBe(count);
  expect(contextLimit).toBe(131_072);
});

test.each([
  [{ ...FOUR_B, hidden_activation: 'silu' }, 'hidden_activation'],
  [{ ...FOUR_B, attn_logit_softcapping: 50 }, 'attn_logit_softcapping'],
  [{ ...FOUR_B, use_bidirectional_attention: true }, 'use_bidirectional_attention'],
  [{ ...FOUR_B, rope_parameters: { rope_theta: 5 } }, 'rope_parameters'],
  [{ ...E2B, use_bidirectional_attention: 'all' }, 'use_bidirectional_attention'],
  [{ ...E2B, num_kv_shared_layers: 32 }, 'num_kv_shared_layers'],
  [{ ...E2B, vocab_size_per_layer_input: 1000 }, 'vocab_size_per_layer_input'],
  [{ ...E2B, per_layer_config: { 4: { skip: ['mlp'] } } }, 'per_layer_config.4.skip'],
  [{ ...A4B, top_k_experts: 129 }, 'top_k_experts'],
  [{ ...A4B, moe_intermediate_size: null }, 'moe_intermediate_size'],
])('a setting that changes the maths is refused by name (%#)', (config, setting) => {
  expect(() => architectureOf(config)).toThrow(`"${setting}"`);
});

describe('Gemma 4 E2B', () => {
  const blocks = outlineBlocks(architectureOf(E2B).describe('int8').graph);
  const manifest = { kind: 'language', blocks, in_place: true } as LanguageManifest;

  test('only looks its second table up', () => {
    expect(sum(blocks[0].weights.map(({ bytes }) => bytes))).toBeGreaterThan(2500 * MIB);
    expect(blocks[0].read_bytes).toBeLessThan(16 * MIB);
  });

  test('passes on the inputs of the layers to come, and the keys and values that they share', () => {
    expect(bytesAcross(manifest, 1)).toBe(4 * (1536 + 35 * 256));
    expect(bytesAcross(manifest, 21)).toBe(4 * (1536 + 15 * 256 + 2 * 256 + 2 * 512));
    expect(bytesAcross(manifest, 36)).toBe(4 * 1536);
  });

  test('is charged once in each stage for the pages that its layers share', () => {
    const totalsFrom = (start: number) =>
      totalsOf(manifest, { start, end: 36, context: 8192, slots: 1 }, true);
    const [full, windowed] = [2 * 2 * 512, 2 * 2 * 256];
    expect(totalsFrom(1)).toMatchObject({
      wholeTokenBytes: 3 * full,
      windowedTokenBytes: 12 * windowed,
    });
    expect(totalsFrom(21)).toMatchObject({ wholeTokenBytes: full, windowedTokenBytes: windowed });
  });
});

describe("what Gemma 3's GGUF files leave out", () => {
  function configOf(settings: object) {
    const sizes = { embedding_length: 5376, 'attention.head_count': 32, context_length: 131_072 };
    const own = Object.entries({ ...sizes, 'attention.key_length': 128, ...settings });
    const values = new Map<string, unknown>(own.map(([key, value]) => [`gemma3.${key}`, value]));
    values.set('general.architecture', 'gemma3');
    const header = { name: 'file', keys: [...values.keys()], get: (key) => values.get(key) };
    return configOfGguf({ ...header, tensors: [] }, [], new Map());
  }
  const OF_LLAMA_CPP = { 'attention.layer_norm_rms_epsilon': 1e-6 };

  test('the scale of the scores, which only the 27B does not take from its heads', () => {
    expect(configOf({ ...OF_LLAMA_CPP, block_count: 62 }).query_pre_attn_scalar).toBe(168);
    expect(configOf({ ...OF_LLAMA_CPP, block_count: 48 }).query_pre_attn_scalar).toBe(128);
  });

  test("the stretch of the larger sizes, in Ollama's alone", () => {
    const factorOf = (settings) => configOf(settings).rope_parameters['full_attention'].factor;
    expect(factorOf({ block_count: 34 })).toBe(8);
    expect(factorOf({ block_count: 26 })).toBeUndefined();
    expect(factorOf({ ...OF_LLAMA_CPP, block_count: 34 })).toBeUndefined();
  });

  test("that Ollama's 1B has no cap", () => {
    const capped = { ...OF_LLAMA_CPP, block_count: 26, final_logit_softcapping: 30 };
    expect(configOf(capped).final_logit_softcapping).toBe(30);
    expect(configOf({ ...capped, 'rope.local.freq_base': 1e4 }).final_logit_softcapping).toBeNull();
  });

  test('a chat template', () => {
    const roles = ['system', 'user', 'assistant', 'user'];
    const messages = roles.map((role, index) => ({ role, content: `${index}` }));
    const config = { chat_template: gemma3.gguf!.tokenizer!([]).chatTemplate, bos_token: '<bos>' };
    expect(render(config, { messages, tools: [], continueFinal: false, variables: {} })).toBe(
      '<bos><start_of_turn>user\n0\n\n1<end_of_turn>\n<start_of_turn>model\n2<end_of_turn>\n' +
        '<start_of_turn>user\n3<end_of_turn>\n<start_of_turn>model\n',
    );
  });
});
