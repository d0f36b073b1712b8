import { once } from 'node:events';
import fs from 'node:fs';
import path from 'node:path';
import OpenAI, { toFile } from 'openai';
import { afterAll, beforeAll, describe, expect, onTestFinished, test, vi } from 'vitest';
import { RemoteStage } from '../src/main/network/loans/remote-stage.ts';
import { LogMel } from '../src/main/tasks/media/log-mel.ts';
import { cutAtSeam, spansOf } from '../src/main/tasks/transcription/segments.ts';
import { srtOf, vttOf } from '../src/shared/subtitles.ts';
import { listOf, runBatch } from './support/batches.ts';
import { folderWith, ROOT } from './support/folders.ts';
import { openHost, openLender, startHost, type TestHost } from './support/host.ts';
import { eventually, meddle, killWorker } from './support/network.ts';
import { wavOf } from './support/sounds.ts';
import { tinyWhisper, tune, tuneFile, WHISPERS } from './support/tiny-whisper.ts';

const RECORDED = JSON.parse(fs.readFileSync(path.join(ROOT, 'test/fixtures/whisper.json'), 'utf8'));
const [PLAIN, TIMED] = RECORDED.multilingual;
/** A random model doubts all that it writes. */
const GREEDY = {
  temperature: 0,
  max_new_tokens: 24,
  generate_kwargs: { no_speech_threshold: null },
};

let shared: TestHost;
let client: OpenAI;

const add = ({ call }: TestHost, name: string, quantize = 'none') =>
  call('add', { source: folderWith(tinyWhisper(WHISPERS[name]), name), quantize, private: false });

async function transcribe(
  { call }: TestHost,
  model: string,
  inputs: Uint8Array[],
  parameters = {},
) {
  return (await call('task', { model, inputs, parameters: { ...GREEDY, ...parameters } })).results;
}

/** The tokens that the model is given and writes for a recording's first window. */
async function firstWindow(host: TestHost, model: string, { seed, parameters }) {
  const run = vi.spyOn(host.host.engine, 'run');
  await transcribe(host, model, [tuneFile(seed)], parameters);
  const [, { tokens, sampler }] = run.mock.calls[1];
  run.mockRestore();
  return { prompt_ids: tokens, output_ids: sampler.written };
}
const idsOf = ({ prompt_ids, output_ids }) => ({ prompt_ids, output_ids });

beforeAll(async () => {
  shared = await startHost();
  client = new OpenAI({ baseURL: `${shared.url}/v1`, apiKey: 'unused', maxRetries: 0 });
  await add(shared, 'multilingual');
});
afterAll(() => shared.close());

describe("OpenAI's routes", () => {
  const request = async (fields = {}) => ({
    ...{ model: 'whisper-1', temperature: 0.01, ...fields },
    file: await toFile(tuneFile(TIMED.seed, 3), 'a.wav'),
  });

  test('give one transcript in each format, and as a stream', async () => {
    const ask = async (fields) => client.audio.transcriptions.create(await request(fields));
    const verbose = await ask({ response_format: 'verbose_json', language: 'de' });
    expect(verbose).toMatchObject({ task: 'transcribe', language: 'german', duration: 3 });
    const chunks = verbose.segments.map(({ text, start, end }) => ({
      text,
      timestamp: [start, end],
    }));
    const times = chunks.flatMap(({ timestamp }) => timestamp);
    expect(times).toEqual(times.toSorted((a, b) => a - b));
    expect(times.at(-1)).toBeGreaterThan(2);
    expect(times.at(-1)).toBeLessThanOrEqual(3);
    expect(await ask({ response_format: 'srt', language: 'German' })).toBe(srtOf(chunks));
    expect(await ask({ response_format: 'vtt', language: 'de-AT' })).toBe(vttOf(chunks));
    expect(await ask({ response_format: 'text', language: 'de' })).toBe(`${verbose.text}\n`);
    const events = [];
    for await (const event of await ask({ stream: true, language: 'de' })) events.push(event);
    expect(events.pop()).toEqual({ type: 'transcript.text.done', text: verbose.text });
    expect(events.map(({ delta }) => delta).join('')).toBe(verbose.text);
    const translated = await client.audio.translations.create(await request());
    expect(translated.text).not.toBe(verbose.text);
  });

  test.each([
    [{ timestamp_granularities: ['segment', 'word'] }, 'timestamp_granularities', /not of words/],
    [{ language: 'Klingon' }, 'language', /de, en, fr/],
    [{ response_format: 'diarized_json' }, 'response_format', /verbose_json/],
    [{ stream: true, response_format: 'srt' }, 'stream', /no srt/],
  ])('refuse %j by name', async (fields, param, message) => {
    await expect(client.audio.transcriptions.create(await request(fields))).rejects.toMatchObject({
      ...{ status: 400, param },
      message: expect.stringMatching(message),
    });
  });

  test('refuse what is no form, a cut form, and what is no sound', async () => {
    const route = '/v1/audio/transcriptions';
    expect((await shared.post(route, { file: 'a.wav' })).status).toBe(400);
    const headers = { 'content-type': 'multipart/form-data; boundary=b' };
    const body = '--b\r\ncontent-disposition: form-data; name="file"; filename="a"\r\n\r\nRIFF';
    expect((await shared.post(route, {}, { headers, body })).status).toBe(400);
    const file = await toFile(Buffer.from('This is no sound.'), 'a.mp3');
    await expect(
      client.audio.transcriptions.create({ model: 'whisper-1', file }),
    ).rejects.toMatchObject({ status: 400 });
    expect(shared.host.engine.running).toBe(0);
  });

  test('do not offer it for chat', async () => {
    expect((await shared.status()).models[0].tasks).toEqual(['automatic-speech-recognition']);
    const response = await shared.post('/v1/completions', { model: 'multilingual', prompt: 'a' });
    expect((await response.json()).error.code).toBe('wrong_model_kind');
  });
});

describe('a tiny Whisper', () => {
  test.each(Object.keys(WHISPERS))("gives transformers' tokens: %s", async (model) => {
    await add(shared, model);
    for (const recorded of RECORDED[model])
      expect(await firstWindow(shared, model, recorded)).toEqual(idsOf(recorded));
  });

  test('writes the same for recordings that share its batches as for each alone', async () => {
    const files = RECORDED.multilingual.map(({ seed }) => tuneFile(seed));
    const parameters = { max_new_tokens: 50 };
    const alone = [];
    for (const file of files)
      alone.push(...(await transcribe(shared, 'multilingual', [file], parameters)));
    expect(new Set(alone.map(({ text }) => text)).size).toBe(files.length);
    expect(await transcribe(shared, 'multilingual', files, parameters)).toEqual(alone);
  });

  test('writes nothing for silence, and finds the time of a sound after it', async () => {
    const silence = new Float32Array(16_000 * 5);
    const files = [silence, Float32Array.from([...silence, ...tune(1)])].map((one) =>
      wavOf(one, 16_000),
    );
    const [silent, late] = await transcribe(shared, 'multilingual', files, {
      return_timestamps: true,
    });
    expect(silent).toEqual({ text: '', chunks: [] });
    expect(late.chunks[0].timestamp[0]).toBeGreaterThan(3);
  });

  test('stops when it is cancelled, and frees its slot', async () => {
    const cancel = new AbortController();
    const found = await shared.host.tasks.find('multilingual', cancel.signal);
    const onProgress = ({ fraction = 0 }) => fraction > 0 && cancel.abort();
    const request = { inputs: [tuneFile(1, 20)], parameters: GREEDY };
    await expect(
      shared.host.tasks.run(found, request, { signal: cancel.signal, onProgress }),
    ).rejects.toThrow(/abort|cancel/i);
    expect(shared.host.engine.running).toBe(0);
  });

  test('waits for one of eight media programs without a slot, and so keeps no batch waiting', async () => {
    const { media, engine, store } = shared.host;
    const { id } = await store.model('multilingual');
    const ending = new AbortController();
    onTestFinished(() => ending.abort());
    const sessions = vi.spyOn(media, 'session');
    const held = Array.from({ length: 8 }, () =>
      media.session(id, ending.signal, () => once(ending.signal, 'abort')),
    );
    const done = vi.fn();
    const request = transcribe(shared, 'multilingual', [tuneFile(1)]).then(done);
    await eventually(() => sessions.mock.calls).toHaveLength(9);
    expect(engine.running).toBe(0);
    const { lines } = await runBatch(shared, [listOf(tuneFile(1), 'a.wav')], {
      ...{ model: 'multilingual', parameters: GREEDY },
    });
    expect(done).not.toHaveBeenCalled();
    ending.abort();
    await Promise.all([...held, request]);
    expect(done).toHaveBeenCalledWith([lines[0].result]);
    sessions.mockRestore();
  });

  test('runs on two peers that hand their results straight on', async () => {
    const a = await openHost({ max_layers: 0 });
    for (const name of ['b', 'c']) await openLender(a, { name, max_layers: 2 });
    await add(a, 'multilingual');
    await eventually(() => a.lenders()).toHaveLength(2);
    const steps = vi.spyOn(RemoteStage.prototype, 'submit');
    onTestFinished(() => steps.mockRestore());
    expect(await firstWindow(a, 'multilingual', PLAIN)).toEqual(idsOf(PLAIN));
    expect(steps.mock.lastCall![2].awaits).toBeDefined();
    expect(steps.mock.contexts.filter(({ forwardFailures }) => forwardFailures > 0)).toEqual([]);
  });

  test('goes on when a peer that holds some of its layers loses its worker', async () => {
    const a = await openHost({ max_layers: 2 });
    const b = await openLender(a);
    await add(a, 'multilingual');
    const { stages } = await a.call('load', { model: 'multilingual' });
    expect(stages.map(({ name, peer }) => [name, peer?.name])).toEqual([
      ['encoder', undefined],
      [expect.any(String), undefined],
      [expect.any(String), 'lender'],
      ['head', undefined],
    ]);
    const killed = vi.fn(() => killWorker(b));
    meddle(b, (_, count) => count === 6 && killed());
    expect(await firstWindow(a, 'multilingual', PLAIN)).toEqual(idsOf(PLAIN));
    expect(killed).toHaveBeenCalledOnce();

    // A lent slot may hold another member's recording.
    const [stage] = b.host.stages.list();
    await stage.claim('other');
    onTestFinished(() => stage.release('other').catch(() => {}));
    const step = { sequence: 'other', position: 0, length: 1, tensors: [] };
    await expect(stage.step([step], 0)).rejects.toThrow(/must bring/);
    await a.call('unload', { model: 'multilingual' });
    expect((await a.status()).stages).toEqual([]);
  });
});

describe('segments', () => {
  const FIRST = 1000;
  /** Numbers are times in seconds. Gives the kept segments' times, and the seam. */
  const read = (
    written: (number | string)[],
    { isLast = false, isComplete = true, frames = 3000, pauses = [] } = {},
  ) => {
    const tokens = written.map((one, at) => (typeof one === 'number' ? FIRST + 50 * one : at));
    const spans = spansOf(tokens, FIRST, frames).map((span) => ({
      ...span,
      text: span.tokens.map((token) => written[token] ?? '').join(''),
    }));
    const loudness = new Float32Array(frames);
    for (const pause of pauses) loudness.fill(-3, 100 * pause - 5, 100 * pause + 5);
    const { kept, seam } = cutAtSeam(spans, { frames, isLast, isComplete, loudness });
    return `${kept.map(({ start, end }) => `${start / 100}-${end / 100}`).join(' ')} | ${seam / 100}`;
  };

  test('that the window cuts, or may have cut, are left for the next window', () => {
    expect(read([0, 'a', 10, 11, 'b', 25, 25, 'cut'])).toBe('0-10 11-25 | 25');
    expect(read([0, 'a', 10, 10, 'b', 26])).toBe('0-10 10-26 | 26');
    expect(read([0, 'a', 10, 10, 'b', 29.5, 29.5])).toBe('0-10 | 10');
  });

  test('end in a pause that their punctuation confirms, if one is near', () => {
    const pauses = [9.5, 23.5, 27.5];
    expect(read([0, 'a.', 24, 24, 'b.', 28], { pauses })).toBe('0-24 24-27.5 | 27.5');
    expect(read([0, 'a.', 24, 24, 'b', 28], { pauses })).toBe('0-23.5 | 23.5');
    expect(read([0, 'a.', 10, 10, 'b', 28], { pauses })).toBe('0-10 10-28 | 28');
  });

  test('always move the window on, and end with the recording', () => {
    expect(read([0, 'a'])).toBe('0-30 | 30');
    expect(read([0, 'a', 30])).toBe('0-30 | 30');
    expect(read([])).toBe(' | 30');
    expect(read([0, 'a', 5, 5, 'b', 9], { isLast: true, frames: 800 })).toBe('0-5 5-8 | 8');
    expect(read([0, 'a', 5, 5], { isLast: true, frames: 800 })).toBe('0-5 | 5');
  });

  test('that fill the room for text do not end the recording', () => {
    const last = { isLast: true, frames: 800 };
    expect(read([0, 'a', 5], last)).toBe('0-5 | 8');
    expect(read([0, 'a', 5], { ...last, isComplete: false })).toBe('0-5 | 5');
  });

  test('stay text in subtitles', () => {
    const chunks = [{ text: ' a <b> &\n\nc --> d', timestamp: [59.9996, 3725.5] }];
    expect(srtOf(chunks)).toBe('1\n00:01:00,000 --> 01:02:05,500\na <b> & c -> d\n\n');
    expect(vttOf(chunks)).toBe(
      'WEBVTT\n\n00:01:00.000 --> 01:02:05.500\na &lt;b&gt; &amp; c --&gt; d\n\n',
    );
  });
});

test('a spectrogram is the same in whatever pieces its sound comes and it is read', async () => {
  const samples = tune(1, 0.5);
  const read = async (pieceSamples: number, frames: number) => {
    const pieces = (async function* () {
      for (let at = 0; at < samples.length; at += pieceSamples)
        yield await Promise.resolve(samples.subarray(at, at + pieceSamples));
    })();
    const [logMel, values] = [new LogMel(pieces, 80), []];
    for (let piece; piece?.samples === undefined;)
      values.push(...(piece = await logMel.read(frames)).values);
    return values;
  };
  const whole = await read(samples.length, 100);
  expect(whole).toHaveLength(52 * 80);
  expect(await read(333, 7)).toEqual(whole.map((value) => expect.closeTo(value, 4)));
});
