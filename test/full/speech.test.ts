import fs from 'node:fs';
import path from 'node:path';
import { expect, test } from 'vitest';
import { sentencesOf } from '../../src/main/tasks/speech.ts';
import { MIB } from '../../src/shared/sizes.ts';
import { orSkip } from '../support/available.ts';
import { json } from '../support/cli.ts';
import { folderWith, newFolder, ROOT } from '../support/folders.ts';
import { openHost } from '../support/host.ts';
import { publishedFile } from '../support/hub-models.ts';
import { referencePython } from '../support/python.ts';
import { accuracyDb, decoded } from '../support/sounds.ts';
import { piperVoice } from '../support/voices.ts';

const TEXT = 'The coach leaves at noon, said Dr. Smith. Will it cost $3.50?';
const CASES = Object.entries({
  'en-us': `${TEXT} "Don’t say café…" — it's 10:30; see example.com!\n\nthe end`,
  'en-gb-x-rp': 'A. B. Smith is e.g. here (at last): the other one?! No.',
  es: '¿Cómo estás? ¡Muy bien, gracias! El niño tiene 12 años.',
  fr: "Bonjour, comment allez-vous ? Les enfants ont mangé 21 pommes : c'est très bien !",
  nl: 'Goedemorgen, hoe gaat het? Het is mooi weer.',
  pl: 'Dzień dobry, jak się masz? Dziś jest piękna pogoda.',
  ru: 'Доброе утро, как дела? Сегодня хорошая погода.',
  el: 'Καλημέρα, τι κάνεις; Είμαι καλά.',
  hi: 'नमस्ते, आप कैसे हैं? मैं ठीक हूँ। धन्यवाद।',
  cmn: '早上好，你好吗？今天天气很好。',
});

test("a real Piper voice gives piper-tts's phonemes and, without its noise, its sound", async (context) => {
  const published = await orSkip(context, piperVoice);
  const config = JSON.parse(fs.readFileSync(`${published}.json`, 'utf8'));
  const folder = folderWith({
    'quiet.onnx': fs.readFileSync(published),
    'quiet.onnx.json': JSON.stringify({ ...config, inference: { noise_scale: 0, noise_w: 0 } }),
  });
  const [voice, expectedFile] = [
    path.join(folder, 'quiet.onnx'),
    path.join(newFolder(), 'piper.wav'),
  ];
  const script = path.join(ROOT, 'test/support/piper-reference.py');
  const phonemes: string[][] = JSON.parse(
    await orSkip(context, () =>
      referencePython(script, voice, expectedFile, TEXT, JSON.stringify(CASES)),
    ),
  );
  const { host, home, call, post } = await openHost({ device: 'cpu' });
  const { signal } = new AbortController();
  for (const [index, [language, text]] of CASES.entries()) {
    const sentences = sentencesOf(await host.media.run('phonemize', { language, text }, signal));
    // piper-tts's newer eSpeak marks the glide between two English vowels, and no voice was trained with that.
    const expected = phonemes[index].map((one) =>
      language.startsWith('en') ? one.replaceAll('ʲ', '') : one,
    );
    expect(sentences.map((one) => one.normalize('NFD'))).toEqual(expected);
  }

  await call('add', { source: voice });
  const expected = await decoded({ path: expectedFile }, 22_050);
  const response = await post('/v1/audio/speech', { input: TEXT, response_format: 'flac' });
  const samples = await decoded(new Uint8Array(await response.arrayBuffer()), 22_050);
  expect(samples.length).toBe(expected.length);
  expect(accuracyDb(samples, expected)).toBeGreaterThan(50);

  const output = path.join(newFolder(), 'fast.mp3');
  await json(
    home.path(),
    'run',
    'quiet',
    '--text',
    TEXT,
    '--parameter',
    'speed=2',
    '--output',
    output,
  );
  expect(fs.readFileSync(output)[0]).toBe(0xff);
  expect((await decoded({ path: output }, 22_050)).length).toBeLessThan(0.8 * expected.length);
});

// The voice is made up, so this shows that the real graph takes our inputs, and not how it sounds.
test('Kokoro speaks within 2 GiB, and then reserves about what it took', async (context) => {
  const files: Record<string, Uint8Array> = { 'voices/af_zero.bin': new Uint8Array(510 * 256 * 4) };
  for (const name of ['onnx/model.onnx', 'tokenizer.json']) {
    const file = await orSkip(context, () =>
      publishedFile('onnx-community/Kokoro-82M-v1.0-ONNX', name),
    );
    files[name] = fs.readFileSync(file);
  }
  const { host, call, post } = await openHost({ device: 'cpu', memory: '2GiB' });
  await call('add', { source: folderWith(files), name: 'kokoro' });
  const response = await post('/v1/tasks/kokoro', { inputs: 'Hello there.' });
  const samples = await decoded(new Uint8Array(await response.arrayBuffer()));
  expect(samples.length / 16_000).toBeGreaterThan(0.5);
  expect(samples.some((sample) => Math.abs(sample) > 0.01)).toBe(true);
  const peakBytes = host.stages.list()[0].figures().peak_rss_bytes;
  expect(host.ledger.reservedBytes).toBeGreaterThan(peakBytes);
  expect(host.ledger.reservedBytes).toBeLessThan(1.3 * peakBytes + 64 * MIB);
});
