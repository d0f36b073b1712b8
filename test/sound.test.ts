import fs from 'node:fs';
import path from 'node:path';
import { describe, expect, test } from 'vitest';
import { Encoder } from '../src/main/tasks/media/sound/encode.ts';
import { newFolder } from './support/folders.ts';
import { accuracyDb, decoded, sampled, sweepAt, wavOf } from './support/sounds.ts';

const EXPECTED = sampled(sweepAt, 16_000, 1);

async function encoded(format: 'mp3' | 'flac' | 'opus' | 'aac') {
  const encoder = await Encoder.open(format, 16_000);
  return Buffer.concat([await encoder.add(EXPECTED), await encoder.finish()]);
}

describe('a WAV file', () => {
  test.each([
    [8000, { bits: 8 }, 35],
    [11_025, { bits: 16 }, 60],
    [44_100, { bits: 24, isExtensible: true }, 60],
    [48_000, { bits: 32 }, 60],
    [96_000, { bits: 32, isFloat: true, isExtensible: true }, 60],
    [16_000, { bits: 64, isFloat: true }, 120],
  ])('at %i Hz with %o gives the same sound at 16 kHz', async (rate, format, decibels) => {
    const samples = await decoded(wavOf(sampled(sweepAt, rate, 1), rate, format));
    expect(samples.length).toBe(16_000);
    expect(accuracyDb(samples, EXPECTED)).toBeGreaterThan(decibels);
  });

  test('gives the mean of its channels', async () => {
    const channels = [...EXPECTED].flatMap((sample) => [2 * sample, 0.25, sample - 0.25]);
    const samples = await decoded(wavOf(channels, 16_000, { channels: 3 }));
    expect(accuracyDb(samples, EXPECTED)).toBeGreaterThan(80);
  });

  test('loses a tone that the lower rate would fold into another', async () => {
    const tone = sampled((seconds) => 0.9 * Math.sin(2 * Math.PI * 11_000 * seconds), 44_100, 1);
    const samples = await decoded(wavOf(tone, 44_100));
    expect(Math.max(...samples.subarray(100, -100).map(Math.abs))).toBeLessThan(0.001);
  });

  test.each([
    ['a pipe', 0xffffffff, 0xffffffff],
    ['SoX, to a pipe', 0x7ffff024, 0x7ffff000],
    ['a recorder that never went back to its header', 36, 0],
  ])('is read to its end, as written by %s', async (_, fileBytes, dataBytes) => {
    const bytes = wavOf(EXPECTED, 16_000);
    bytes.writeUInt32LE(fileBytes, 4);
    bytes.writeUInt32LE(dataBytes, 40);
    expect((await decoded(bytes)).length).toBe(16_000);
  });
});

test.each(['mp3', 'flac', 'opus', 'aac'] as const)(
  '%s is written and read back',
  async (format) => {
    const samples = await decoded(await encoded(format));
    // A stream of MP3 or AAC doesn't say how much silence its encoder put first.
    const shifts = Array.from(
      { length: format === 'mp3' || format === 'aac' ? 1000 : 1 },
      (_, shift) => shift,
    );
    const part = EXPECTED.subarray(0, 4000);
    const best = Math.max(
      ...shifts.map((shift) => accuracyDb(samples.subarray(shift), part, 1000)),
    );
    expect(best).toBeGreaterThan(format === 'flac' ? 80 : 15);
    expect(samples.length / 16_000).toBeCloseTo(1.05, 0.7);
  },
);

test('a file that is no whole recording gets an error that names the cause', async () => {
  const wav = wavOf(EXPECTED, 16_000);
  const cut = (bytes: Buffer) => bytes.subarray(0, Math.floor(bytes.length / 2));
  const cases: [Uint8Array, RegExp][] = [
    [new Uint8Array(), /is empty/],
    [Buffer.from('<html>Not found</html>'), /is not a WAV, MP3/],
    [wavOf([], 16_000), /holds no sound/],
    [cut(wav), /cut short: it has 16022 of its 32044 bytes/],
    [cut(await encoded('flac')), /cut short/],
    [cut(await encoded('opus')), /cut short/],
    [wavOf(EXPECTED, 10), /has 10 samples a second/],
    [wavOf([0, NaN], 16_000, { bits: 32, isFloat: true }), /not a number/],
  ];
  for (const [bytes, cause] of cases) {
    const failure = { code: 'media_unreadable', message: expect.stringMatching(cause) };
    await expect(decoded(bytes)).rejects.toMatchObject(failure);
  }
});

test('a recording past the limit is refused by its header', async () => {
  const file = path.join(newFolder(), 'long.wav');
  fs.writeFileSync(file, wavOf([0], 1000, { bits: 8 }).fill(0xff, 4, 8).fill(0xff, 40, 44));
  fs.truncateSync(file, 25 * 3600 * 1000);
  await expect(decoded({ path: file })).rejects.toMatchObject({
    code: 'media_too_large',
    message: expect.stringMatching(/limit of 24 hours/),
  });
});
