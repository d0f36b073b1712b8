import { execFileSync } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { afterAll, describe, expect, test } from 'vitest';
import { OtherStores } from '../src/main/models/other-stores.ts';
import { hubCache } from '../src/main/models/sources/stores/hub-cache.ts';
import { lmStudio } from '../src/main/models/sources/stores/lm-studio.ts';
import { ollama, serviceFolders } from '../src/main/models/sources/stores/ollama.ts';
import { stagecoach } from './support/cli.ts';
import { newFolder } from './support/folders.ts';
import { startHost } from './support/host.ts';
import { downloadIntoCache, pullIntoOllama, stateOf, write } from './support/other-stores.ts';
import { SHORT } from './support/reference.ts';
import { tinyAdapter, tinyGgufAdapter } from './support/tiny-adapter.ts';
import { tinyCheckpoint } from './support/tiny-checkpoint.ts';
import { ggufFile, splitGguf, tinyGgufContents, withUnreadType } from './support/tiny-gguf.ts';

const host = await startHost();
afterAll(host.close);

const TINY = tinyGgufContents();
const FILE = ggufFile(TINY);
const SMALL = tinyGgufContents({ config: { num_hidden_layers: 1 }, isQuantized: true });
const CHECKPOINT = tinyCheckpoint({ config: { num_hidden_layers: 1 } });

/** A user's folder, with each store in its usual place. */
function newUser() {
  const home = newFolder();
  const stores = {
    ollama: path.join(home, '.ollama/models'),
    lmStudio: path.join(home, '.lmstudio/models'),
    cache: path.join(home, '.cache/huggingface/hub'),
  };
  // The variable keeps out the models of a service on the PC that runs the tests.
  const environment = { HOME: home, USERPROFILE: home, OLLAMA_MODELS: stores.ollama };
  return { home, ...stores, environment, discover: () => host.call('discover', { environment }) };
}

const problemsOf = (found) =>
  Object.fromEntries(found.map(({ name, problem }) => [name, problem?.message ?? null]));

test("each store's models are added under the listed names, and neither copy needs the other", async () => {
  const user = newUser();
  const manifest = pullIntoOllama(user.ollama, 'tiny/1.7b', {
    model: FILE,
    projector: 'GGUF of a projector',
    template: '{{ .Prompt }}',
  });
  const repository = write(path.join(user.lmStudio, 'acme/Small-GGUF'), {
    ...splitGguf(SMALL, 'Small-Q8_0', 2),
    'mmproj-Small-F16.gguf': FILE,
    'downloading_Small-F32.gguf.part': FILE.subarray(0, 1000),
  });
  const snapshot = downloadIntoCache(user.cache, 'acme/Small-Instruct', CHECKPOINT);
  const before = stateOf(user.home);

  const found = await user.discover();
  const parts = [1, 2].map((part) => path.join(repository, `Small-Q8_0-0000${part}-of-00002.gguf`));
  expect(found).toMatchObject([
    {
      ...{ source: manifest, name: 'tiny:1.7b', store: 'ollama', bytes: FILE.length },
    },
    {
      ...{ source: parts[0], name: 'Small-Q8_0', store: 'lmstudio' },
      bytes: fs.statSync(parts[0]).size + fs.statSync(parts[1]).size,
    },
    { source: snapshot, name: 'Small-Instruct', store: 'huggingface' },
  ]);
  for (const { source, name, added, problem } of found) {
    expect([added, problem]).toEqual([null, null]);
    expect(await host.call('add', { source })).toMatchObject({ name, private: true });
  }
  await host.call('rename', { model: 'Small-Q8_0', name: 'mine' });
  await host.call('remove', { model: 'Small-Instruct' });
  expect((await user.discover()).map(({ added }) => added)).toEqual(['tiny:1.7b', 'mine', null]);
  expect(stateOf(user.home)).toEqual(before);

  pullIntoOllama(user.ollama, 'tiny/1.7b', { model: ggufFile(SMALL) });
  expect((await user.discover())[0]).toMatchObject({ source: manifest, added: null });
  fs.rmSync(user.home, { recursive: true });
  const { prompt_ids: prompt, output_ids: expected } = SHORT;
  expect(await host.greedy('tiny:1.7b', prompt, expected.length)).toEqual(expected);
});

test('an Ollama model with an adapter is added as that adapter on its base', async () => {
  const user = newUser();
  const before = await host.call('models', {});
  const misfit = pullIntoOllama(newUser().ollama, 'misfit/latest', {
    model: ggufFile(TINY, { 'general.sampling.top_k': 7 }),
    adapter: tinyGgufAdapter({}, { 'general.architecture': 'qwen3' }),
  });
  await expect(host.call('add', { source: misfit })).rejects.toThrow('qwen3');
  expect(await host.call('models', {})).toEqual(before);

  const source = pullIntoOllama(user.ollama, 'registry.ollama.ai/ada/tuned/latest', {
    model: FILE,
    adapter: tinyGgufAdapter(),
  });
  const added = await host.call('add', { source });
  expect(added).toMatchObject({ name: 'ada/tuned:latest', private: true });
  expect(await user.discover()).toMatchObject([{ added: added.name, problem: null, notes: [] }]);
  const { prompt_ids: prompt, output_ids: ofBase } = SHORT;
  expect(await host.greedy(added.base!.name!, prompt, ofBase.length)).toEqual(ofBase);
  expect(await host.greedy(added.name, prompt, ofBase.length)).not.toEqual(ofBase);
});

test("what can't be added says why, and damage hides nothing else", async () => {
  const user = newUser();
  const small = ggufFile(SMALL);
  pullIntoOllama(user.ollama, 'hf.co/acme/Sound-GGUF/Q8_0', { model: small });
  pullIntoOllama(user.ollama, 'other/latest', {
    model: ggufFile(SMALL, { 'general.architecture': 'mamba' }),
  });
  pullIntoOllama(user.ollama, 'plain/latest', {
    model: ggufFile(SMALL, { 'tokenizer.chat_template': undefined }),
  });
  pullIntoOllama(user.ollama, 'tensors/mlx', { tensor: 'weights' });
  pullIntoOllama(user.ollama, 'remote/cloud', {});
  const layer = (digest) => ({
    layers: [{ mediaType: 'application/vnd.ollama.image.model', digest }],
  });
  const broken = write(path.join(user.ollama, 'manifests/registry.ollama.ai/library/broken'), {
    empty: '',
    cut: '{"layers": [',
    pruned: layer(`sha256:${'0'.repeat(64)}`),
    outside: layer('../../../.lmstudio/models/acme/Bad/Cut-Q8_0.gguf'),
  });
  const [firstPart] = Object.entries(splitGguf(SMALL, 'Half-Q8_0', 2));
  const bad = write(path.join(user.lmStudio, 'acme/Bad'), {
    'Cut-Q8_0.gguf': small.subarray(0, small.length - 100),
    'Odd-NVFP4.gguf': ggufFile(SMALL, {}, withUnreadType(SMALL)),
    [firstPart[0]]: firstPart[1],
  });
  write(path.join(user.home, '.lmstudio'), { 'settings.json': '{"downloadsFolder": ' });
  if (process.platform !== 'win32') {
    execFileSync('mkfifo', [path.join(broken, 'pipe'), path.join(bad, 'Pipe.gguf')]);
    fs.symlinkSync(user.lmStudio, path.join(bad, 'loop'));
    fs.symlinkSync('nowhere', path.join(bad, 'Gone.gguf'));
  }
  const { 'model.safetensors': weights, ...described } = CHECKPOINT;
  downloadIntoCache(user.cache, 'acme/Begun', described);
  write(user.cache, { 'models--acme--Begun/blobs/0123.incomplete': weights, 'models--file': '' });
  downloadIntoCache(user.cache, 'acme/Sharded', {
    ...described,
    'model-00001-of-00002.safetensors': weights,
  });
  downloadIntoCache(user.cache, 'acme/Pickled', { ...described, 'pytorch_model.bin': 'pickle' });
  downloadIntoCache(user.cache, 'acme/Dora', tinyAdapter({ config: { use_dora: true } }));
  downloadIntoCache(user.cache, 'acme/Lora', tinyAdapter());

  const found = await user.discover();
  expect(problemsOf(found)).toEqual({
    'hf.co/acme/Sound-GGUF:Q8_0': null,
    'other:latest': expect.stringContaining('mamba'),
    'plain:latest': null,
    'tensors:mlx': expect.stringContaining('not stored as one GGUF file'),
    'Cut-Q8_0': expect.stringMatching(/truncated|cut/),
    'Half-Q8_0': expect.stringContaining('Half-Q8_0-00002-of-00002.gguf'),
    'Odd-NVFP4': expect.stringContaining('is NVFP4'),
    Dora: expect.stringContaining('DoRA'),
    Lora: null,
    Pickled: expect.stringContaining('PyTorch'),
    Sharded: expect.stringContaining('model-00002-of-00002.safetensors'),
  });
  expect(found.flatMap(({ notes }) => notes)).toEqual([
    expect.stringContaining('no chat template'),
    expect.stringContaining('an adapter for tiny'),
  ]);
  const { source, problem } = found.find(({ name }) => name === 'other:latest')!;
  await expect(host.call('add', { source })).rejects.toThrow(problem!.message);
  await expect(host.call('add', { source: path.join(broken, 'cut') })).rejects.toThrow(
    "Ollama's manifest of broken:cut can't be read",
  );
});

test("a store that doesn't answer in time is listed as such", async () => {
  const impatient = new OtherStores(host.host.store, 1);
  const found = await impatient.discover(newUser().environment, new AbortController().signal);
  expect(found.map(({ store, problem }) => [store, problem?.code])).toEqual([
    ['ollama', 'timed_out'],
    ['lmstudio', 'timed_out'],
    ['huggingface', 'timed_out'],
  ]);
});

test.each([true, false])(
  "the hub's cache lists each branch, and of an old revision what they lack (links: %s)",
  (links) => {
    const cache = newFolder();
    const fetch = (files, revision, ref = 'main') =>
      downloadIntoCache(cache, 'acme/Model', files, { revision, ref, links });
    const old = fetch({ 'M-Q8_0.gguf': 'old', 'M-Q4_0.gguf': 'q4', 'model.safetensors': '1' }, 'a');
    const tag = fetch({ 'model.safetensors': '2' }, 'b', 'refs/pr/1');
    const main = fetch({ 'M-Q8_0.gguf': 'new', 'README.md': '' }, 'c');
    expect(hubCache.list(cache).map(({ source }) => source)).toEqual([
      path.join(main, 'M-Q8_0.gguf'),
      tag,
      path.join(old, 'M-Q4_0.gguf'),
    ]);
  },
);

describe('the folders', () => {
  test("of the hub's cache follow huggingface_hub's variables", () => {
    const { home, environment } = newUser();
    const steps = [
      [{}, '.cache/huggingface/hub'],
      [{ XDG_CACHE_HOME: path.join(home, 'xdg') }, 'xdg/huggingface/hub'],
      [{ HF_HOME: '~/hf' }, 'hf/hub'],
      [{ HUGGINGFACE_HUB_CACHE: 'older', PWD: home }, 'older'],
      [{ HF_HUB_CACHE: ` "${path.join(home, 'my cache')}"` }, 'my cache'],
    ] as const;
    for (const [variables, folder] of steps) {
      const folders = hubCache.folders(Object.assign(environment, variables));
      expect(folders).toEqual([path.join(home, folder)]);
    }
  });

  test("of LM Studio include its older home, a moved home and the chosen models' folder", () => {
    const { home, environment } = newUser();
    write(home, {
      '.lmstudio-home-pointer': `${path.join(home, 'moved')}\r\n`,
      'moved/settings.json': `\ufeff${JSON.stringify({ downloadsFolder: path.join(home, 'D') })}`,
    });
    expect(lmStudio.folders(environment)).toEqual(
      ['D', 'moved/models', '.lmstudio/models', '.cache/lm-studio/models'].map((folder) =>
        path.join(home, folder),
      ),
    );
  });

  test("of Ollama include its app's and its service's", () => {
    const home = newFolder();
    const moved = path.join(home, 'AI models');
    const logged = JSON.stringify(
      `map[OLLAMA_MAX_QUEUE:512 OLLAMA_MODELS:${moved} OLLAMA_NOPRUNE:false]`,
    );
    write(home, {
      'Ollama/server.log': `level=INFO msg="server config" env=${logged}\n`,
      'etc/systemd/system/ollama.service': '[Service]\n#Environment="OLLAMA_MODELS=/old"\n',
      'etc/systemd/system/ollama.service.d/override.conf': `[Service]\nEnvironment="OLLAMA_KEEP_ALIVE=1h" "OLLAMA_MODELS=${moved}"\n`,
    });
    const folders = ollama.folders({ HOME: home, USERPROFILE: home, LOCALAPPDATA: home });
    expect(folders.slice(0, 2)).toEqual([moved, path.join(home, '.ollama/models')]);
    expect(serviceFolders(home)).toEqual([
      moved,
      path.join(home, 'usr/share/ollama/.ollama/models'),
    ]);
  });
});

test('the command goes by its own variables while a host runs, and a linked store counts once', async () => {
  const user = newUser();
  const hfHome = newFolder();
  const files = { 'Small-Q8_0.gguf': ggufFile(SMALL) };
  const snapshot = downloadIntoCache(path.join(hfHome, 'hub'), 'acme/Small-GGUF', files);
  write(path.join(user.lmStudio, 'acme/Small-GGUF'), files);
  fs.mkdirSync(path.join(user.home, '.cache'));
  fs.symlinkSync(path.dirname(user.lmStudio), path.join(user.home, '.cache/lm-studio'), 'junction');
  const env = { ...user.environment, HF_HOME: hfHome, HF_HUB_CACHE: '', HUGGINGFACE_HUB_CACHE: '' };
  const { stdout } = await stagecoach(host.home.folder, ['discover'], { env });
  expect(stdout.trim().split('\n')).toEqual([
    expect.stringMatching(/^Small-Q8_0 \(LM Studio, [\d.]+ KiB\)$/),
    expect.stringContaining(user.lmStudio),
    expect.stringContaining("Small-Q8_0 (Hugging Face's cache"),
    expect.stringMatching(
      new RegExp(`^  stagecoach add ['"].*${path.basename(snapshot)}.*gguf['"]$`),
    ),
  ]);
});
