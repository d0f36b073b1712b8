import fs from 'node:fs';
import path from 'node:path';
import OpenAI, { toFile } from 'openai';
import { expect, test } from 'vitest';
import { orSkip } from '../support/available.ts';
import { newFolder, ROOT } from '../support/folders.ts';
import { openHost } from '../support/host.ts';
import { needsHub } from '../support/hub-models.ts';
import { cached, referencePython } from '../support/python.ts';
import { wavOf } from '../support/sounds.ts';
import { seededRandom } from '../support/tiny-checkpoint.ts';
import { PIPER_NAME, piperVoice } from '../support/voices.ts';

const WHISPER = 'openai/whisper-tiny';
const SHORT =
  'The last bus had gone, and the rain showed no sign of stopping. She read the list twice.';
const NUMBERS = 'first second third fourth fifth sixth seventh eighth ninth tenth'.split(' ');
const PLACES = 'river market forest station garden village mountain castle island kitchen'.split(
  ' ',
);
/** Over two windows. Each sentence has a word of its own, which shows if it is lost or doubled. */
const LONG = NUMBERS.map(
  (number, at) => `On the ${number} day, we walked to the ${PLACES[at]} and back again.`,
);

const wordsOf = (text: string) => text.toLowerCase().match(/[a-z]+/g) ?? [];
const support = (name: string) => path.join(ROOT, 'test/support', name);

test("whisper-tiny gives transformers' text through the official clients, and reads back a Piper voice", async (context) => {
  await needsHub(context);
  await orSkip(context, () => referencePython('-c', ''));
  const voice = await piperVoice();
  const folder = path.join(ROOT, '.cache/read-aloud');
  const short = path.join(folder, 'short.wav');
  await cached(folder, support('read-aloud.py'), () => {
    fs.mkdirSync(folder);
    return referencePython(support('read-aloud.py'), voice, SHORT, short);
  });
  const { call, url } = await openHost();
  await call('add', { source: WHISPER });

  const texts = JSON.parse(
    await referencePython(support('whisper-clients.py'), url, WHISPER, short),
  );
  expect(wordsOf(texts.plain)).toContain('stopping');
  expect([texts.hub, texts.openai]).toEqual([texts.plain, texts.plain.trim()]);
  // The default is int8, which may choose a neighbouring timestamp.
  const chunks = texts.chunks.map(({ text, timestamp }) => ({
    text,
    timestamp: timestamp.map((seconds) => expect.closeTo(seconds, 0)),
  }));
  expect([texts.hub_chunks, texts.openai_chunks]).toEqual([chunks, chunks]);

  await call('add', { source: voice });
  const { audio } = new OpenAI({ baseURL: `${url}/v1`, apiKey: 'unused', maxRetries: 0 });
  const speech = await audio.speech.create({
    model: PIPER_NAME,
    voice: 'alloy',
    input: LONG.join(' '),
  });
  const file = await toFile(speech, 'walks.mp3');
  const heard = await audio.transcriptions.create({
    model: WHISPER,
    file,
    response_format: 'verbose_json',
  });
  expect(heard.duration).toBeGreaterThan(30);
  expect(heard.language).toBe('english');
  // The voice differs each time, so a few words may be misheard.
  const places = wordsOf(heard.text).filter((word) => PLACES.includes(word));
  expect(places).toEqual(PLACES.filter((place) => places.includes(place)));
  expect(places.length).toBeGreaterThanOrEqual(8);
  expect(wordsOf(heard.text).filter((word) => word === 'day')).toHaveLength(10);

  // One sentence has more tokens than this context leaves room for.
  const small = await openHost({ context: 24 });
  await small.call('add', { source: WHISPER });
  const pieces = await small.call('task', { model: WHISPER, inputs: [{ path: short }] });
  expect(wordsOf(pieces.results[0].text)).toEqual(
    expect.arrayContaining(['bus', 'stopping', 'twice']),
  );

  const random = seededRandom(1);
  const noise = path.join(newFolder(), 'noise.wav');
  fs.writeFileSync(
    noise,
    wavOf(
      Float32Array.from({ length: 80_000 }, () => 0.01 * (random() - 0.5)),
      16_000,
    ),
  );
  const { results } = await call('task', { model: WHISPER, inputs: [{ path: noise }] });
  expect(results).toEqual([{ text: '' }]);
});
