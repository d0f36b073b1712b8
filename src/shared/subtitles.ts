// A transcript's chunks as a file of subtitles.
import type { Transcript } from './tasks.ts';

type Chunks = NonNullable<Transcript['chunks']>;

/** SubRip has no way to escape, so an arrow in the text is shortened. */
export function srtOf(chunks: Chunks): string {
  return cuesOf(chunks, ',')
    .map(({ times, line }, index) => `${index + 1}\n${times}\n${line.replace(/-+->/g, '->')}\n\n`)
    .join('');
}

export function vttOf(chunks: Chunks): string {
  const escaped = (line: string): string =>
    line.replaceAll('&', '&amp;').replaceAll('<', '&lt;').replaceAll('>', '&gt;');
  const cues = cuesOf(chunks, '.').map(({ times, line }) => `${times}\n${escaped(line)}\n\n`);
  return `WEBVTT\n\n${cues.join('')}`;
}

/** An empty line would end a cue, so each text becomes one line. */
function cuesOf(chunks: Chunks, point: string): { times: string; line: string }[] {
  return chunks
    .map(({ text, timestamp }) => ({
      times: timestamp.map((seconds) => clockOf(seconds, point)).join(' --> '),
      line: text.replace(/\s+/g, ' ').trim(),
    }))
    .filter(({ line }) => line !== '');
}

function clockOf(seconds: number, point: string): string {
  const ms = Math.round(1000 * seconds);
  const digits = (value: number, count = 2): string =>
    String(Math.floor(value)).padStart(count, '0');
  const clock = [ms / 3_600_000, (ms / 60_000) % 60, (ms / 1000) % 60].map((part) => digits(part));
  return `${clock.join(':')}${point}${digits(ms % 1000, 3)}`;
}
