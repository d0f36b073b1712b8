// The real SmolLM2, as llama.cpp quantises it to each type.
import fs from 'node:fs';
import path from 'node:path';
import { afterAll, beforeEach, expect, test } from 'vitest';
import { readGgufHeader } from '../../src/main/models/sources/gguf/header.ts';
import { FolderFiles } from '../../src/main/models/sources/model-files.ts';
import { newFolder } from '../support/folders.ts';
import { startHost } from '../support/host.ts';
import { needsHub, publishedFile, SMOLLM } from '../support/hub-models.ts';
import { askLlamaCpp, errorsOf } from '../support/llama-cpp.ts';
import { storedTokenizer } from '../support/stored-tokenizer.ts';

/**
 * Each type, with what llama.cpp's quantiser calls it. Of this model's matrices only the down
 * projections have rows that K-quants divide, and the quantiser gives the others another type.
 */
const TYPES = Object.entries({
  ...Object.fromEntries(
    [
      'F32',
      'F16',
      'BF16',
      'Q8_0',
      'Q5_1',
      'Q5_0',
      'Q4_1',
      'Q4_0',
      'Q6_K',
      'Q2_K',
      'IQ4_NL',
      'IQ4_XS',
    ].map((type) => [type, type]),
  ),
  Q5_K: 'Q5_K_S',
  Q4_K: 'Q4_K_S',
  Q3_K: 'Q3_K_S',
  MXFP4: 'MXFP4_MOE',
});
const QUESTION = 'What is the capital of France?';
const CHAT = `<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n${QUESTION}<|im_end|>\n<|im_start|>assistant\n`;
const SEQUEL = 'The capital of France is Paris. It lies on the Seine, and has 2,102,650 people.';

const folder = newFolder();
const host = await startHost();
afterAll(host.close);
beforeEach(needsHub);

async function published() {
  let file = '';
  for (const name of [
    'config.json',
    'tokenizer.json',
    'tokenizer_config.json',
    'model.safetensors',
  ])
    file = await publishedFile(SMOLLM, name);
  return path.dirname(file);
}

test.for(TYPES)(
  'as %s it chats, with the tokens of its own tokenizer',
  async ([type, name], context) => {
    const checkpoint = await published();
    const { tokenizer } = await storedTokenizer(checkpoint);
    const idsOf = async (text: string) => (await tokenizer.encode(text)).getIds();
    const tokens = await idsOf(CHAT + SEQUEL);
    const [floats, file] = ['floats', `smollm2-${type}.gguf`].map((one) => path.join(folder, one));
    // Only a pure file has MXFP4 outside of experts.
    const job = {
      checkpoint,
      floats,
      file,
      tokens,
      type: name,
      pre: 'smollm',
      isPure: type === 'MXFP4',
      // The usual mix has no Q2_K in down projections, and with it in all of them the model talks nonsense.
      types: type === 'Q2_K' ? { 'blk\\.1[2-9]\\.ffn_down': type } : undefined,
    };
    const [reference] = await askLlamaCpp(context, [job]);
    const { tensors } = await readGgufHeader(new FolderFiles(folder), path.basename(file));
    expect(tensors.filter((tensor) => tensor.type === type).length).toBeGreaterThanOrEqual(8);

    const { name: model, notes } = await host.call('add', { source: file });
    fs.rmSync(file);
    expect([model, notes[0]]).toEqual([`smollm2-${type}`, expect.stringContaining(type)]);
    const messages = [
      { role: 'system', content: 'Be brief.' },
      { role: 'user', content: QUESTION },
    ];
    const reply = await (
      await host.post('/v1/chat/completions', { model, messages, max_tokens: 12 })
    ).json();
    const { ours, theirs } = await errorsOf(host, model, tokens, reference);
    const [{ message, finish_reason }] = reply.choices;
    expect(message.content).toContain('Paris');
    // With fewer bits, so small a model may talk on.
    if (/F16|F32|Q8_0/.test(type)) expect(finish_reason).toBe('stop');
    expect(reply.usage.prompt_tokens).toBe((await idsOf(CHAT)).length);
    expect(ours).toBeLessThan(Math.max(1.5 * theirs, type === 'F32' ? 1e-3 : 0.02));
    await host.call('remove', { model });
  },
);
