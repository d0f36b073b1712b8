import { execFileSync } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import fc from 'fast-check';
import { expect, test, type TestContext } from 'vitest';
import { orSkip } from '../support/available.ts';
import { newFolder } from '../support/folders.ts';
import { damagedBytes, runs } from '../support/mutations.ts';
import { accuracyDb, decoded } from '../support/sounds.ts';

const ffmpeg = (...words: string[]) => execFileSync('ffmpeg', ['-v', 'error', '-y', ...words]);
const STEREO = 'aevalsrc=0.4*sin(2*PI*(200+400*t)*t)|0.3*sin(2*PI*700*t):s=44100:d=3';

/** With ffmpeg's options for each, and whether the file tells that it was cut. */
const FILES: Record<string, [options: string, tellsCut: boolean]> = {
  'six-channels.wav': ['-c:a pcm_s24le -ac 6', true],
  'telephone.wav': ['-c:a pcm_mulaw -ar 8000', true],
  'stereo.mp3': ['', true],
  'headerless.mp3': ['-ar 16000 -ac 1 -q:a 5 -write_xing 0', false],
  'stereo.flac': ['', true],
  'vorbis.ogg': ['-c:a libvorbis', true],
  'opus.ogg': ['-c:a libopus', true],
  'index-last.m4a': ['', true],
  'index-first.m4a': ['-ac 1 -ar 16000 -movflags +faststart', true],
  'as-a-browser-records.webm': ['-c:a libopus -live 1', false],
  'vorbis.webm': ['-c:a libvorbis', true],
  'apple-lossless.m4a': ['-c:a alac', false],
};

let folder: string | undefined;
function made(context: TestContext, name: string) {
  return orSkip(context, () => {
    if (!folder) {
      const into = newFolder();
      const outputs = Object.entries(FILES).flatMap(([file, [options]]) => [
        ...options.split(' ').filter(Boolean),
        path.join(into, file),
      ]);
      ffmpeg('-f', 'lavfi', '-i', STEREO, ...outputs);
      folder = into;
    }
    return path.join(folder, name);
  });
}

test.for(Object.keys(FILES).slice(0, -1))(
  '%s is decoded as ffmpeg does it',
  async (name, context) => {
    const file = await made(context, name);
    const mean = 'aformat=flt,pan=mono|c0<c0+c1+c2+c3+c4+c5';
    const raw = ffmpeg('-i', file, '-af', mean, '-ar', '16000', '-f', 'f32le', '-');
    const expected = new Float32Array(new Uint8Array(raw).buffer);
    const samples = await decoded({ path: file });
    expect(accuracyDb(samples, expected)).toBeGreaterThan(70);
    // The silence that fills the last packet stays.
    expect(Math.abs(samples.length - expected.length)).toBeLessThan(400);

    const bytes = fs.readFileSync(file);
    const cut = decoded(bytes.subarray(0, Math.floor(0.6 * bytes.length)));
    if (FILES[name][1]) await expect(cut).rejects.toThrow(/is cut short/);
    else expect((await cut).length).toBeGreaterThan(0.5 * expected.length);
  },
);

test('a codec that is not served is named', async (context) => {
  const file = await made(context, 'apple-lossless.m4a');
  await expect(decoded({ path: file })).rejects.toThrow(/holds sound as alac/);
});

test.for(['vorbis.ogg', 'index-first.m4a', 'vorbis.webm'])(
  'a damaged %s is read or refused',
  async (name, context) => {
    const bytes = fs.readFileSync(await made(context, name));
    const property = fc.asyncProperty(damagedBytes(bytes, 1500), async (damaged) => {
      await decoded(damaged).catch((error) => expect(error.code).toMatch(/^media_/));
    });
    await fc.assert(property, runs(15));
  },
);
