// Any recording, as mono samples at a model's rate. It is decoded piece by piece, so its length costs no memory.
import { isSystemError, messageOf, StagecoachError } from '../../../../shared/errors.ts';
import { MIB } from '../../../../shared/sizes.ts';
import type { MediaFile } from '../../../../shared/tasks.ts';
import {
  MAX_SAMPLE_RATE,
  MAX_SOUND_CHANNELS,
  MAX_SOUND_HOURS,
  MIN_SAMPLE_RATE,
} from '../limits.ts';
import { piecesOf, unreadable, type Piece } from './codecs.ts';
import { Container } from './container.ts';
import { Resampler, type Frame } from './libav.ts';

/** Reading through a larger file would hold up the start, so such a file is found to be cut only at its end. */
const MEASURED_FIRST_BYTES = 256 * MIB;

export interface DecodedSound {
  /** About how long it is. Unknown for a large file whose header doesn't say. */
  readonly seconds: number | undefined;
  /** Read it to its end or call `return`, so that the file is closed. */
  readonly pieces: AsyncGenerator<Float32Array, void>;
}

function checkLength(seconds: number): void {
  if (seconds <= 3600 * MAX_SOUND_HOURS) return;
  const message = `The recording is longer than the limit of ${MAX_SOUND_HOURS} hours.`;
  throw new StagecoachError('media_too_large', message, 'Split it.');
}

function checkRate(rate: number): number {
  if (rate >= MIN_SAMPLE_RATE && rate <= MAX_SAMPLE_RATE) return rate;
  const limits = `${MIN_SAMPLE_RATE} to ${MAX_SAMPLE_RATE}`;
  throw unreadable(`has ${rate} samples a second; the limits are ${limits}`);
}

async function* resampled(pieces: AsyncIterable<Piece>, rate: number): AsyncGenerator<Frame> {
  let resampler: Resampler | undefined;
  try {
    for await (const piece of pieces) {
      if (piece.rate !== resampler?.sourceRate) {
        const next = new Resampler(checkRate(piece.rate), { rate });
        const rest = resampler?.finish() ?? [];
        resampler?.close();
        resampler = next;
        yield* rest;
      }
      yield* resampler.add(piece.samples);
    }
    yield* resampler?.finish() ?? [];
  } finally {
    resampler?.close();
  }
}

/** Yields an empty piece first, once the file has passed the checks that need no decoding. */
async function* read(
  file: MediaFile,
  rate: number,
  onLength: (seconds: number | undefined) => void,
): AsyncGenerator<Float32Array, void> {
  const container = new Container(file);
  try {
    const track = await container.track();
    checkRate(await track.getSampleRate());
    if ((await track.getNumberOfChannels()) > MAX_SOUND_CHANNELS)
      throw unreadable(`has over ${MAX_SOUND_CHANNELS} channels`);
    let seconds = await container.statedSeconds(track);
    checkLength(seconds ?? 0);
    const isSmall = container.size <= MEASURED_FIRST_BYTES;
    if (isSmall) checkLength((seconds = await container.measureSeconds(track)));
    onLength(seconds);
    yield new Float32Array();
    let count = 0;
    for await (const frame of resampled(piecesOf(track), rate)) {
      const samples = frame.data as Float32Array;
      checkLength((count += samples.length) / rate);
      yield samples;
    }
    if (count === 0) throw unreadable('holds no sound');
    if (!isSmall) await container.measureSeconds(track);
  } catch (error) {
    if (error instanceof StagecoachError || isSystemError(error)) throw error;
    // The libraries say what they don't support. Their other errors would tell a user nothing.
    const isTelling =
      error instanceof Error && error.name === 'Error' && !/^Assertion/.test(error.message);
    if (!isTelling) throw unreadable('is damaged');
    throw unreadable(`can't be decoded: ${messageOf(error).slice(0, 200).replace(/\.$/, '')}`);
  } finally {
    container.close();
  }
}

export async function decodeSound(file: MediaFile, rate: number): Promise<DecodedSound> {
  let seconds: number | undefined;
  const pieces = read(file, rate, (length) => (seconds = length));
  await pieces.next();
  return { seconds, pieces };
}
