import OpenAI from 'openai';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { bytesOf } from '../src/shared/tensor.ts';
import { folderWith } from './support/folders.ts';
import { startHost, type TestHost } from './support/host.ts';
import { decoded } from './support/sounds.ts';
import { echo, PIPER, piperConfig, SYMBOLS } from './support/voices.ts';

const kokoroFiles = {
  'onnx/model.onnx': echo({
    input_ids: ['int64', [1, 'phonemes']],
    style: ['float32', [1, 2]],
    speed: ['float32', [1]],
  }),
  'tokenizer.json': JSON.stringify({
    model: { vocab: Object.fromEntries(SYMBOLS.map((symbol, id) => [symbol, id])) },
  }),
};
/** Each row holds the voice's number and its own. */
const styles = (voice: number) =>
  bytesOf(Float32Array.from({ length: 1020 }, (_, index) => (index % 2 ? index >> 1 : voice)));

let host: TestHost;
let client: OpenAI;
const add = (name: string, files: Record<string, string | Uint8Array>) =>
  host.call('add', { source: folderWith(files), name });

beforeAll(async () => {
  host = await startHost({ device: 'cpu' });
  client = new OpenAI({ baseURL: `${host.url}/v1`, apiKey: 'none', maxRetries: 0 });
  await add('piper', { 'v.onnx': PIPER, 'v.onnx.json': piperConfig() });
});
afterAll(() => host.close());

/** The numbers that each run of the graph was given. */
async function runsFor(model: string, inputs: string, parameters = {}, rate = 16_000) {
  const response = await host.post(`/v1/tasks/${model}`, { inputs, parameters });
  if (!response.ok) throw new Error(await response.text());
  expect(response.headers.get('content-type')).toBe('audio/wav');
  const runs: number[][] = [];
  for (const sample of await decoded(new Uint8Array(await response.arrayBuffer()), rate)) {
    if (sample > 0.999) runs.push([]);
    else runs.at(-1)!.push(Math.round(sample * 10_000) / 10);
  }
  return runs;
}
const spelled = (ids: number[]) => ids.map((id) => SYMBOLS[id]).join('');
const phonemesFor = async (text: string) =>
  (await runsFor('piper', text)).map((run) => spelled(run.slice(0, -5)).replace(/[_^$]/g, ''));

describe('a Piper voice', () => {
  test('gets its phonemes between pads, its scales at the speed, and the speaker', async () => {
    const [run] = await runsFor('piper', 'One.', { voice: 'bob', speed: 2 });
    expect(spelled(run.slice(0, -5))).toBe('^_w_ˌ_ʌ_n_._$');
    expect(run.slice(-5)).toEqual([13, 0.5, 0.6, 0.8, 1]);
  });

  // Recorded from piper-tts 1.8.
  test.each([
    ['"One," he said. "Two."', ['wˌʌn, hiː sˈɛd.', 'tˈuː.']],
    ['One (two). Three - four — five', ['wˈʌn tˈuː.', 'θɹˈiː fˈɔːɹ; fˈaɪv']],
    [
      'Dr. Smith is e.g. here. U.S. Army',
      ['dˈɑːktɚ.', 'smˈɪθ ɪz fˌɔːɹɛɡzˈæmpəl hˈɪɹ.', 'jˌuːˈɛs.', 'ˈɑːɹmi'],
    ],
    ['One.\r\n\r\nTwo?! One', ['wˌʌn', 'tˈuː?', 'wˌʌn']],
  ])('says %j as piper-tts does', async (text, sentences) => {
    expect(await phonemesFor(text)).toEqual(sentences);
  });

  test('says each word of a sentence that is too long for one run', async () => {
    const runs = await phonemesFor('horse '.repeat(400));
    expect(Math.max(...runs.map(({ length }) => length))).toBeLessThanOrEqual(400);
    expect(runs.flatMap((run) => run.trim().split(' '))).toEqual(Array(400).fill('hˈɔːɹs'));
  });
});

describe("OpenAI's route", () => {
  const request = { model: 'tts-1', voice: 'alloy', input: 'Hello there. '.repeat(20) } as const;

  test.each([
    [undefined, 'audio/mpeg', /^\xff/],
    ['wav', 'audio/wav', /^RIFF/],
    ['opus', 'audio/ogg', /^OggS/],
  ] as const)('answers to its own names, in the format %s', async (format, type, start) => {
    const response = await client.audio.speech.create({ ...request, response_format: format });
    const bytes = Buffer.from(await response.arrayBuffer());
    expect(response.headers.get('content-type')).toBe(type);
    expect(bytes.toString('latin1')).toMatch(start);
    expect((await decoded(bytes)).length).toBeGreaterThan(600);
  });

  test('gives raw samples at 24 kHz', async () => {
    const bytesIn = async (format: 'wav' | 'pcm') =>
      (
        await (
          await client.audio.speech.create({ ...request, response_format: format })
        ).arrayBuffer()
      ).byteLength;
    expect((await bytesIn('pcm')) / ((await bytesIn('wav')) - 44)).toBeCloseTo(1.5, 1);
  });

  test.each([
    [{ voice: 'zoe' }, /no voice "zoe".*ann, bob/],
    [{ response_format: 'wma' }, /response_format.*mp3/],
    [{ instructions: 'Shout.' }, /"instructions" is not served/],
    [{ speed: 9 }, /speed/],
    [{ input: ' … ' }, /nothing that this voice can say/],
    [{ input: 'a'.repeat(100_001) }, /input/],
  ])('refuses what it cannot do, by name (%#)', async (change, message) => {
    const asking = client.audio.speech.create({ ...request, ...change } as never);
    await expect(asking).rejects.toMatchObject({
      status: 400,
      message: expect.stringMatching(message),
    });
  });
});

test("Kokoro gets the row of a voice's file for the sentence's length", async () => {
  const voices = { af_bella: 1, af_heart: 2, bm_fable: 3, zf_xiaoni: 4 };
  const files = Object.entries(voices).map(([name, voice]) => [
    `voices/${name}.bin`,
    styles(voice),
  ]);
  await add('kokoro', { ...kokoroFiles, ...Object.fromEntries(files) });
  const [run] = await runsFor('kokoro', 'One.', { speed: 1.5 }, 24_000);
  expect([spelled(run.slice(0, -3)), ...run.slice(-3)]).toEqual(['_wˌʌn._', 2, 5, 1.5]);
  expect((await runsFor('kokoro', 'One.', { voice: 'fable' }, 24_000))[0].at(-3)).toBe(3);
  const chinese = await host.post('/v1/tasks/kokoro', {
    inputs: 'One.',
    parameters: { voice: 'zf_xiaoni' },
  });
  expect(await chinese.text()).toMatch(/Its voices are: af_heart, af_bella, bm_fable\./);
});

test.each([
  ['no-config', { 'v.onnx': PIPER }, /v\.onnx\.json, which must lie beside it, is missing/],
  ['pinyin', { 'v.onnx': PIPER, 'v.onnx.json': piperConfig({ phoneme_type: 'pinyin' }) }, /pinyin/],
  [
    'klingon',
    { 'v.onnx': PIPER, 'v.onnx.json': piperConfig({ espeak: { voice: 'tlh-x' } }) },
    /speaks .{1,2}tlh-x/,
  ],
  ['no-voices', kokoroFiles, /its voices are missing/],
])('a model that cannot speak says why: %s', async (name, files, reason) => {
  await add(name, files);
  const response = await host.post(`/v1/tasks/${name}`, { inputs: 'One.' });
  expect([response.status, await response.text()]).toEqual([400, expect.stringMatching(reason)]);
});
