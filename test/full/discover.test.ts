// The real SmolLM2 in each program's store. huggingface_hub writes its own cache.
import fs from 'node:fs';
import path from 'node:path';
import { expect, test } from 'vitest';
import { newFolder } from '../support/folders.ts';
import { openHost } from '../support/host.ts';
import { needsHub, SMOLLM } from '../support/hub-models.ts';
import { askLlamaCpp } from '../support/llama-cpp.ts';
import { pullIntoOllama, stateOf, write } from '../support/other-stores.ts';
import { referencePython } from '../support/python.ts';

const DOWNLOAD = `
import sys
from huggingface_hub import snapshot_download
print(snapshot_download(sys.argv[1], cache_dir=sys.argv[2], allow_patterns=["*.json", "model.safetensors"]))
`;

test('SmolLM2 is found in each store, and still chats once that store is gone', async (context) => {
  await needsHub(context);
  const [home, scratch] = [newFolder(), newFolder()];
  const cache = path.join(home, '.cache/huggingface/hub');
  const checkpoint = (await referencePython('-c', DOWNLOAD, SMOLLM, cache)).trim();
  const [floats, file] = ['floats', 'model.gguf'].map((name) => path.join(scratch, name));
  await askLlamaCpp(context, [
    { checkpoint, floats, file, tokens: [1, 2], type: 'Q8_0', pre: 'smollm' },
  ]);
  const gguf = fs.readFileSync(file);
  const ollama = path.join(home, '.ollama/models');
  pullIntoOllama(ollama, 'smollm2/135m', { model: gguf });
  write(path.join(home, '.lmstudio/models/acme/SmolLM2-135M-Instruct-GGUF'), {
    'SmolLM2-135M-Instruct-Q8_0.gguf': gguf,
  });
  const before = stateOf(home);

  const environment = { HOME: home, USERPROFILE: home, OLLAMA_MODELS: ollama };
  const { call } = await openHost();
  const found = await call('discover', { environment });
  expect(found.map(({ name, store, problem, notes }) => [name, store, problem, notes])).toEqual([
    ['smollm2:135m', 'ollama', null, []],
    ['SmolLM2-135M-Instruct-Q8_0', 'lmstudio', null, []],
    ['SmolLM2-135M-Instruct', 'huggingface', null, []],
  ]);
  for (const { source } of found) await call('add', { source });
  // The first two are the same file, and so one model.
  const names = (await call('discover', { environment })).map(({ added }) => added!);
  expect(names).toEqual(['smollm2:135m', 'smollm2:135m', 'SmolLM2-135M-Instruct']);
  expect(stateOf(home)).toEqual(before);

  fs.rmSync(home, { recursive: true });
  const messages = [{ role: 'user', content: 'What is the capital of France?' }];
  for (const model of new Set(names)) {
    const { text } = await call('chat', { model, messages, max_tokens: 16, temperature: 0 });
    expect(text).toContain('Paris');
  }
  const [listed] = await call('catalogue', {});
  expect(listed).toMatchObject({ added: 'SmolLM2-135M-Instruct', speed_measured: true });
});
