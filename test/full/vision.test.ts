// Tiny random models that see, against what transformers answers about real photos.
import fs from 'node:fs';
import path from 'node:path';
import { afterEach, describe, expect, test, vi } from 'vitest';
import { draftFrom } from '../support/drafts.ts';
import { newFolder } from '../support/folders.ts';
import { openHost, openLender, type TestHost } from '../support/host.ts';
import { blamesAt, eventually, killWorker, meddle } from '../support/network.ts';
import { pullIntoOllama, write } from '../support/other-stores.ts';
import { askAbout, pictureOf } from '../support/picture-chats.ts';
import { ggufWithProjector, visionModels } from '../support/vision-models.ts';

const FOLDER = await visionModels();
afterEach(() => void vi.restoreAllMocks());

const MODELS = [
  'qwen3.5',
  'qwen3.5-moe',
  'gemma3',
  'gemma4-small',
  'gemma4-large',
  'gemma4-unified',
];
const CHATS = ['one', 'later', 'other', 'text'];

async function hostWith(folder: string, flags = {}, quantize = 'none') {
  const host = await openHost({ speculation: false, ...flags });
  await host.call('add', {
    source: path.join(FOLDER, folder),
    name: 'tiny',
    quantize,
    private: false,
  });
  return host;
}

const furthest = (a: number[], b: number[]) =>
  Math.max(...a.map((value, at) => Math.abs(value - b[at])));

describe.each(MODELS)('%s', (model) => {
  const recorded = JSON.parse(fs.readFileSync(path.join(FOLDER, model, 'chats.json'), 'utf8'));
  const partOf = (part: string) =>
    /\.(png|jpg)$/.test(part) ? pictureOf(fs.readFileSync(path.join(FOLDER, part))) : part;
  const ask = (host: TestHost, chat: string, fields = {}) =>
    askAbout(
      host,
      recorded[chat].turns.map((parts) => parts.map(partOf)),
      fields,
    );

  async function expectAnswer(host: TestHost, chat: string) {
    const { tokens, logprobs, prompt_tokens: promptTokens } = recorded[chat];
    const answer = await ask(host, chat);
    expect(answer, chat).toMatchObject({ error: undefined, tokens, promptTokens });
    expect(furthest(answer.logprobs, logprobs), chat).toBeLessThan(1e-4);
    return answer;
  }

  test("gives transformers' tokens, and reuses a picture's state only for that picture", async () => {
    const host = await hostWith(model);
    await expectAnswer(host, 'text');
    expect(host.host.stages.list()).toHaveLength(1);
    const first = await expectAnswer(host, 'one');
    expect(host.host.stages.list()).toHaveLength(2);
    // A recurrent state is kept from before the opening of the answer.
    expect((await expectAnswer(host, 'later')).cachedTokens).toBeGreaterThan(
      first.promptTokens - 16,
    );
    expect((await expectAnswer(host, 'other')).cachedTokens).toBeLessThan(30);
  });

  test('gives them from GGUF with an mmproj, over three stages, to chats that run together', async () => {
    const host = await hostWith(`${model}-gguf/tiny-F32.gguf`, { stages: 3 });
    await Promise.all(CHATS.map((chat) => expectAnswer(host, chat)));
  });

  test.runIf(['qwen3.5', 'gemma3', 'gemma4-large'].includes(model))(
    'stays close to them at int8, with our kernels',
    async () => {
      const host = await hostWith(model, { stages: 2 }, 'int8');
      const answers = await Promise.all(CHATS.map((chat) => ask(host, chat)));
      for (const [index, { tokens, logprobs }] of answers.entries()) {
        const wanted = recorded[CHATS[index]];
        const shared = tokens.findIndex((token, at) => token !== wanted.tokens[at]);
        // After another token, the two texts can't be compared.
        const comparable = logprobs.slice(0, shared < 0 ? undefined : shared + 1);
        expect(furthest(comparable, wanted.logprobs)).toBeLessThan(0.3);
      }
    },
  );

  test.runIf(['qwen3.5', 'gemma4-large'].includes(model))(
    'gives them over lenders, of which one is lost',
    async () => {
      const a = await hostWith(model, { max_layers: 0, spot_check: 100, speculation: true });
      const lenders = [
        await openLender(a, { name: 'x', max_layers: 2 }),
        await openLender(a, { name: 'y', max_layers: 2 }),
      ];
      const passed = vi.spyOn(a.host.network.standing, 'notePassedCheck');
      const blames = blamesAt(a);
      await expectAnswer(a, 'one');
      await eventually(() => passed.mock.calls.length).toBe(2);
      const [{ stages }] = (await a.status()).routes;
      expect(stages[0]).toMatchObject({ name: 'encoder', peer: null });
      const lost = lenders.find(
        ({ host }) => host.name === stages.findLast((s) => s.peer).peer.name,
      );
      await openLender(a, { name: 'z', max_layers: 2 });
      let answering = 0;
      meddle(
        lost,
        (_, __, [step]) =>
          step.position > recorded.later.prompt_tokens && ++answering === 1 && killWorker(lost),
      );
      draftFrom(recorded.later.tokens);
      await expectAnswer(a, 'later');
      expect(blames()).toEqual([[lost.host.name, expect.stringMatching(/worker died/)]]);
    },
  );
});

test("an mmproj is taken from Ollama's store and by its name, and never another model's", async () => {
  const { call } = await openHost();
  const { model, projector } = await ggufWithProjector('gemma3');
  const among = (files) =>
    path.join(write(newFolder(), { 'a-F32.gguf': model, ...files }), 'a-F32.gguf');
  const outcomeOf = async (source: string) => {
    const { tasks, notes } = await call('add', { source });
    return tasks.includes('image-text-to-text') ? 'sees' : notes.join();
  };
  expect(await outcomeOf(pullIntoOllama(newFolder(), 'tiny/1b', { model, projector }))).toBe(
    'sees',
  );
  expect(await outcomeOf(among({ 'b-F32.gguf': model, 'mmproj-a-F32.gguf': projector }))).toBe(
    'sees',
  );
  expect(await outcomeOf(among({ 'b-F32.gguf': model, 'mmproj-b-F32.gguf': projector }))).toMatch(
    /Nothing says that/,
  );
  const { projector: foreign } = await ggufWithProjector('qwen3.5');
  expect(await outcomeOf(among({ 'mmproj-F32.gguf': foreign }))).toMatch(/another kind of model/);
  expect(await outcomeOf(among({ 'mmproj-F32.gguf': projector.subarray(0, -5000) }))).toMatch(
    /takes no pictures/,
  );
});
