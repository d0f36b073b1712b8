// Adapters on one host. lent-adapters.test.ts has peers, and full/adapters.test.ts every family.
import path from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { afterAll, describe, expect, onTestFinished, test, vi } from 'vitest';
import { LocalStage } from '../src/main/stages/local-stage.ts';
import { instructionSet } from '../src/shared/kernel-library.ts';
import { addAdapter, addHere, expectAllAtOnce, PEFT } from './support/adapter-checks.ts';
import { meanError } from './support/family-checks.ts';
import { folderWith } from './support/folders.ts';
import { homeWithTiny, startHost } from './support/host.ts';
import { importHere } from './support/import-here.ts';
import { answer } from './support/network.ts';
import { SHORT } from './support/reference.ts';
import { ADAPTERS, tinyAdapter, tinyGgufAdapter, UNEVEN } from './support/tiny-adapter.ts';
import { tinyCheckpoint } from './support/tiny-checkpoint.ts';
import { ggufFile, tinyGgufContents } from './support/tiny-gguf.ts';

const host = await startHost({ parallel: 8 }, { home: await homeWithTiny() });
const { call, status } = host;
afterAll(host.close);

const [{ prompt_ids: PROMPT, output_ids: ANSWER }] = PEFT.plain.answers;
const GREEDY = { temperature: 0, ignore_eos: true, max_tokens: ANSWER.length };
const generate = async (body: object) =>
  (await host.post('/generate', { input_ids: PROMPT, ...GREEDY, ...body })).json();
const stored = (name: string) => ({ ...host.host.store.entry(name), aliases: [] });
const fileWith = (name: string, bytes: Uint8Array) =>
  path.join(folderWith({ [name]: bytes }), name);

/** From now on, the most different adapters that one call of a stage has had. The base counts as one. */
function watchBatches() {
  const { step } = LocalStage.prototype;
  // Slow steps let all requests arrive before the first has ended.
  const { mock, mockRestore } = vi
    .spyOn(LocalStage.prototype, 'step')
    .mockImplementation(async function (...parameters) {
      await sleep(40);
      return step.apply(this, parameters);
    });
  onTestFinished(mockRestore);
  return () =>
    Math.max(...mock.calls.map(([steps]) => new Set(steps.map(({ adapter }) => adapter)).size));
}

async function set(key: string, value: unknown) {
  const before = host.host.settings.current[key];
  await call('config_set', { key, value });
  onTestFinished(async () => void (await call('config_set', { key, value: before })));
}

describe('on a float32 base', () => {
  test("two adapters and the base share a worker and a batch, and give PEFT's tokens", async () => {
    // Its config names the base.
    const added = await addAdapter(host, 'plain', { base: undefined });
    expect(added).toMatchObject({ name: 'plain', kind: 'adapter', base: { name: 'tiny' } });
    await addAdapter(host, 'patterned');
    expect(await answer(host)).toEqual(SHORT.output_ids);
    const before = await status();
    // The first time, the base answers while the adapters are loaded.
    await expectAllAtOnce(host);
    const mostInBatch = watchBatches();
    await expectAllAtOnce(host);
    expect(mostInBatch()).toBe(3);
    for (const name of ['plain', 'patterned'] as const)
      expect(await meanError(host, name, PEFT[name])).toBeLessThan(1e-4);
    const after = await status();
    expect(after.stages).toMatchObject([{ pid: before.stages[0].pid }]);

    const weightsOf = ({ memory }) => memory.reservations[0].items.weights_bytes;
    expect(weightsOf(after) - weightsOf(before)).toBeGreaterThan(0.9 * added.bytes);
    for (const model of ['plain', 'patterned']) await call('unload', { model });
    expect(weightsOf(await status())).toBe(weightsOf(before));
  });

  test('the prefix cache keeps them apart', async () => {
    const input_ids = Array.from({ length: 40 }, (_, index) => 3 * index);
    const cached = [];
    for (const model of ['tiny', 'plain', 'patterned', 'plain', 'tiny'])
      cached.push(
        (await generate({ model, input_ids })).usage.prompt_tokens_details.cached_tokens > 0,
      );
    expect(cached).toEqual([false, false, false, true, true]);
  });

  test('an adapter is listed as a model, and "lora_path" names one', async () => {
    const { data } = await (await fetch(`${host.url}/v1/models`)).json();
    expect(data).toContainEqual(expect.objectContaining({ id: 'plain', parent: 'tiny' }));
    for (const model of ['tiny', 'plain', undefined])
      expect((await generate({ model, lora_path: 'plain' })).choices[0].output_ids).toEqual(ANSWER);
    const refusals = [
      [{ model: 'tiny', lora_path: folderWith(tinyAdapter()) }, /never a path/],
      [{ model: 'tiny', lora_path: 'tiny' }, /no adapter/],
      [{ model: 'patterned', lora_path: 'plain' }, /only one/],
      [{ model: 'tiny', lora_path: ['plain'] }, /adapter's name/],
    ] as const;
    for (const [body, message] of refusals) {
      const { error } = await generate(body);
      expect([error.param, JSON.stringify(error)]).toEqual([
        'lora_path',
        expect.stringMatching(message),
      ]);
    }
  });

  test('its own chat template is used, and the owner is told', async () => {
    const source = folderWith({
      ...tinyAdapter(),
      'chat_template.jinja': '{{ messages[0].content }}!',
    });
    const { notes } = await call('add', { source, name: 'own' });
    expect(notes).toContainEqual(expect.stringMatching(/its own .*chat template/));
    const messages = [{ role: 'user', content: 'Hi' }];
    const lengths = [];
    for (const names of [{ model: 'own' }, { model: 'tiny', lora_path: 'own' }, { model: 'plain' }])
      lengths.push(
        (await generate({ ...names, input_ids: undefined, messages })).usage.prompt_tokens,
      );
    expect(lengths).toEqual([3, 3, 21]);
    await call('remove', { model: 'own' });
  });

  test('they give the same tokens on three stages', async () => {
    await set('stages', 3);
    await expectAllAtOnce(host);
    expect((await status()).stages).toHaveLength(3);
  });
});

describe('what is not served is refused by name', () => {
  const withConfig = (config) => tinyAdapter({ config });
  const withTensor = (name: string) =>
    tinyAdapter({
      edit: (weights) =>
        void (weights[`base_model.model.${name}`] = { shape: [1, 1], values: Float32Array.of(1) }),
    });
  const { 'adapter_config.json': config, 'adapter_model.safetensors': weights } = tinyAdapter();
  const gguf = (metadata: object) => ({ 'a.gguf': tinyGgufAdapter({}, metadata) });
  const withNan = (drawn) =>
    void Object.values<{ values: Float32Array }>(drawn).at(-1)!.values.fill(NaN);

  test.each([
    [/DoRA/, withConfig({ use_dora: true })],
    [/modules_to_save/, withConfig({ modules_to_save: ['lm_head'] })],
    [/trained biases/, withConfig({ bias: 'all' })],
    [/experts/, withConfig({ target_parameters: ['mlp.experts.down_proj'] })],
    [/IA3/, withConfig({ peft_type: 'IA3' })],
    [/pissa/, withConfig({ init_lora_weights: 'pissa' })],
    [/use_something_new/, withConfig({ use_something_new: true })],
    [/on embeddings/, withTensor('model.embed_tokens.lora_embedding_A')],
    [/on the head/, withTensor('lm_head.lora_A.weight')],
    [/on experts/, withTensor('model.layers.0.mlp.experts.3.up_proj.lora_A.weight')],
    [/the config says 5/, { ...tinyAdapter(), 'adapter_config.json': { ...config, r: 5 } }],
    [/"rank_pattern" can't be matched/, withConfig({ rank_pattern: { '(': 1 } })],
    [/NaN/, tinyAdapter({ edit: withNan })],
    [
      /adapter_model.safetensors/,
      { ...tinyAdapter(), 'adapter_model.safetensors': weights.subarray(0, -9) },
    ],
    [/adapter_model.bin/, { 'adapter_config.json': config, 'adapter_model.bin': 'PK' }],
    [/another base .*\[32, 32\]/, tinyAdapter({ base: { config: { hidden_size: 32 } } })],
    [/another base .*layers\.6\./, tinyAdapter({ base: { config: { num_hidden_layers: 7 } } })],
    [/another base .*all of 5 layers/, tinyAdapter({ base: { config: { num_hidden_layers: 5 } } })],
    [/another base .*gpt2/, gguf({ 'general.architecture': 'gpt2' })],
    [/activated LoRA/, gguf({ 'adapter.alora.invocation_tokens': [1] })],
  ])('%s', async (message, files) => {
    const base = stored('tiny');
    const storeFolder = host.host.store.blobs.folder;
    await expect(importHere(folderWith(files), { base, storeFolder })).rejects.toThrow(message);
  });
});

describe('on other bases', () => {
  /** The mean error of a log-probability, with the adapter and without. */
  async function errorsOn(base: string, source: string, recorded = PEFT.plain) {
    await addHere(host, source, { base: stored(base), name: 'other' });
    return [await meanError(host, 'other', recorded), await meanError(host, base, recorded)];
  }
  const uneven = folderWith(tinyCheckpoint(UNEVEN), 'uneven');
  const ofUneven = folderWith(tinyAdapter(ADAPTERS.uneven));

  test.each([
    ['int4', 'auto'],
    ['int4', 'runtime'],
  ] as const)('%s, with the kernels "%s", stays close to PEFT', async (quantize, kernels) => {
    await set('kernels', kernels);
    await addHere(host, uneven, { quantize, name: quantize });
    const [adapted, bare] = await errorsOn(quantize, ofUneven, PEFT.uneven);
    expect(adapted).toBeLessThan(0.1);
    expect(bare).toBeGreaterThan(1);
  });

  test.runIf(instructionSet())('on our kernels, no bit of a row depends on its batch', async () => {
    const small = tinyAdapter({
      base: UNEVEN,
      config: { r: 3, target_modules: ['k_proj', 'up_proj'] },
    });
    await addHere(host, folderWith(small), { base: stored('int4'), name: 'small' });
    await set('prefix_cache', false);
    const ask = async (model: string) =>
      (await generate({ model, logprobs: 1 })).choices[0].logprobs.token_logprobs;
    // The base runs first, in a graph that has no updates yet.
    const models = ['int4', 'small', 'other'];
    const alone = [];
    for (const model of models) alone.push(await ask(model));
    expect(new Set(alone.map(String)).size).toBe(3);
    const mostInBatch = watchBatches();
    expect(await Promise.all(models.map(ask))).toEqual(alone);
    expect(mostInBatch()).toBe(3);
  });

  test("adapters of either format suit bases of either format, despite Llama's order of rows", async () => {
    const [peft, gguf] = [folderWith(tinyAdapter()), fileWith('a.gguf', tinyGgufAdapter())];
    expect((await errorsOn('tiny', gguf))[0]).toBeLessThan(1e-4);
    const source = fileWith('q8.gguf', ggufFile(tinyGgufContents({ isQuantized: true })));
    await addHere(host, source, { name: 'q8' });
    for (const [kernels, adapter] of Object.entries({ runtime: peft, auto: gguf })) {
      await call('config_set', { key: 'kernels', value: kernels });
      const [adapted, bare] = await errorsOn('q8', adapter);
      expect([adapted < 0.15, bare > 1]).toEqual([true, true]);
    }
  });
});
