// The log-mel spectrogram that Whisper hears. A recording is read in pieces, so its length costs no memory.
import type { MediaFile } from '../../../shared/tasks.ts';
import { FFT_SAMPLES as N, FRAME_SAMPLES, SAMPLE_RATE } from '../../models/tasks/transcription.ts';

/** Their product is N, which is no power of two, as the FFT libraries want. */
const RADICES = [5, 5, 4, 4];
const FREQUENCIES = N / 2 + 1;
const LEAST_POWER = 1e-10;

const COSINES = Float64Array.from({ length: N }, (_, at) => Math.cos((2 * Math.PI * at) / N));
const SINES = Float64Array.from({ length: N }, (_, at) => -Math.sin((2 * Math.PI * at) / N));
const HANN = COSINES.map((cosine) => (1 - cosine) / 2);

export interface LogMelPiece {
  /** `[frames][bins]`, as logarithms to base 10. Only the last piece has fewer frames than were asked for. */
  readonly values: Float32Array;
  /** The recording's length, once its end has been reached. */
  readonly samples: number | undefined;
}

/** The recording that this process is reading. */
let current: LogMel | undefined;

/** Resolves with the length that the file's header gives, if any. */
export async function openLogMel({
  file,
  bins,
}: {
  file: MediaFile;
  bins: number;
}): Promise<number | undefined> {
  const { decodeSound } = await import('./sound/decode.ts');
  const sound = await decodeSound(file, SAMPLE_RATE);
  current = new LogMel(sound.pieces, bins);
  return sound.seconds;
}

export async function readLogMel({ frames }: { frames: number }): Promise<LogMelPiece> {
  if (!current) throw new RangeError('No recording is open');
  const piece = await current.read(frames);
  if (piece.samples !== undefined) current = undefined;
  return piece;
}

/** A frame is centred on its time. Before the start the sound is mirrored, and after the end it is silent. */
export class LogMel {
  private readonly filters: Filter[];
  /** The samples from the next frame's first on. Undefined before the first read. */
  private held: Float32Array | undefined;
  private total = 0;

  constructor(
    private readonly pieces: AsyncIterator<Float32Array>,
    bins: number,
  ) {
    this.filters = melFilters(bins);
  }

  async read(most: number): Promise<LogMelPiece> {
    const parts = [this.held ?? new Float32Array(N / 2)];
    const needed = most * FRAME_SAMPLES + N;
    let [length, hasEnded] = [parts[0]?.length ?? 0, false];
    while (length < needed && !hasEnded) {
      const next = await this.pieces.next();
      if (next.done) hasEnded = true;
      else {
        parts.push(next.value);
        length += next.value.length;
        this.total += next.value.length;
      }
    }
    // Frames are transformed in pairs, so there is room for one more.
    const samples = new Float32Array(length + N + FRAME_SAMPLES);
    parts.reduce((start, part) => (samples.set(part, start), start + part.length), 0);
    if (!this.held) samples.set(samples.slice(N / 2 + 1, N + 1).reverse());
    const left = Math.ceil(length / FRAME_SAMPLES);
    const frames = Math.min(most, left);
    this.held = samples.slice(frames * FRAME_SAMPLES, length);
    const values = logMelOf(samples, frames, this.filters);
    return { values, samples: hasEnded && frames === left ? this.total : undefined };
  }
}

function logMelOf(samples: Float32Array, frames: number, filters: readonly Filter[]): Float32Array {
  const values = new Float32Array((frames + 1) * filters.length);
  const [signal, spare] = [complex(), complex()];
  const [even, odd] = [new Float64Array(FREQUENCIES), new Float64Array(FREQUENCIES)];
  const write = (frame: number, power: Float64Array): void =>
    filters.forEach(({ first, weights }, bin) => {
      let total = 0;
      for (let at = 0; at < weights.length; at++)
        total += (weights[at] ?? 0) * (power[first + at] ?? 0);
      values[frame * filters.length + bin] = Math.log10(Math.max(total, LEAST_POWER));
    });
  // One complex transform serves two real frames.
  for (let frame = 0; frame < frames; frame += 2) {
    const { real, imaginary } = signal;
    for (let at = 0, start = frame * FRAME_SAMPLES; at < N; at++) {
      real[at] = (samples[start + at] ?? 0) * (HANN[at] ?? 0);
      imaginary[at] = (samples[start + FRAME_SAMPLES + at] ?? 0) * (HANN[at] ?? 0);
    }
    transform(signal, spare);
    for (let at = 0; at < FREQUENCIES; at++) {
      const a = real[at] ?? 0;
      const b = imaginary[at] ?? 0;
      const c = real[(N - at) % N] ?? 0;
      const d = imaginary[(N - at) % N] ?? 0;
      even[at] = ((a + c) * (a + c) + (b - d) * (b - d)) / 4;
      odd[at] = ((a - c) * (a - c) + (b + d) * (b + d)) / 4;
    }
    write(frame, even);
    write(frame + 1, odd);
  }
  return values.slice(0, frames * filters.length);
}

interface Complex {
  readonly real: Float64Array;
  readonly imaginary: Float64Array;
}

const complex = (): Complex => ({ real: new Float64Array(N), imaginary: new Float64Array(N) });

/** Stockham's FFT. The passes go back and forth, and their number is even, so the result is in `signal`. */
function transform(signal: Complex, spare: Complex): void {
  let length = 1;
  RADICES.forEach((radix, pass) => {
    if (pass % 2 === 0) joinTransforms(signal, spare, length, radix);
    else joinTransforms(spare, signal, length, radix);
    length *= radix;
  });
}

/** `from` is `[length][N / length]`, with a transform in each column. Each `radix` of them become one. */
function joinTransforms(from: Complex, to: Complex, length: number, radix: number): void {
  const { real, imaginary } = from;
  const columns = N / length / radix;
  for (let row = 0; row < length * radix; row++) {
    const [step, source] = [row * columns, (row % length) * radix * columns];
    for (let column = 0; column < columns; column++) {
      let x = real[source + column] ?? 0;
      let y = imaginary[source + column] ?? 0;
      for (let part = 1, angle = step; part < radix; part++) {
        const a = real[source + part * columns + column] ?? 0;
        const b = imaginary[source + part * columns + column] ?? 0;
        const cosine = COSINES[angle] ?? 0;
        const sine = SINES[angle] ?? 0;
        x += a * cosine - b * sine;
        y += a * sine + b * cosine;
        angle += angle + step < N ? step : step - N;
      }
      to.real[step + column] = x;
      to.imaginary[step + column] = y;
    }
  }
}

/** The weights of the frequencies from `first` on. */
interface Filter {
  readonly first: number;
  readonly weights: Float64Array;
}

/** Triangles of equal area, evenly spaced on Slaney's scale, which is linear up to 1 kHz and logarithmic above. */
function melFilters(bins: number): Filter[] {
  const [kneeMel, melsPerLog] = [15, 27 / Math.log(6.4)];
  const highestMel = kneeMel + melsPerLog * Math.log(SAMPLE_RATE / 2 / 1000);
  const edgeHz = (index: number): number => {
    const mel = (highestMel * index) / (bins + 1);
    return 1000 * (mel < kneeMel ? mel / kneeMel : Math.exp((mel - kneeMel) / melsPerLog));
  };
  return Array.from({ length: bins }, (_, bin) => {
    const [low, centre, high] = [edgeHz(bin), edgeHz(bin + 1), edgeHz(bin + 2)];
    const all = Float64Array.from({ length: FREQUENCIES }, (_, at) => {
      const hz = (at * SAMPLE_RATE) / N;
      const height = Math.min((hz - low) / (centre - low), (high - hz) / (high - centre));
      return (Math.max(height, 0) * 2) / (high - low);
    });
    const first = Math.max(all.findIndex(Boolean), 0);
    return { first, weights: all.slice(first, all.findLastIndex(Boolean) + 1) };
  });
}
