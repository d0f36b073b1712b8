// A recording as the windows that Whisper hears. The media program decodes it one window ahead.
import { bytesOf, type Tensor } from '../../../shared/tensor.ts';
import type { MediaFile } from '../../../shared/tasks.ts';
import { sum } from '../../../shared/lists.ts';
import { ignore } from '../../../shared/waiting.ts';
import { FEATURES } from '../../models/families/whisper.ts';
import {
  FRAME_SAMPLES,
  SAMPLE_RATE,
  type Transcription,
} from '../../models/tasks/transcription.ts';
import type { LogMelPiece } from '../media/log-mel.ts';
import type { Operate } from '../media/media-program.ts';

/** Levels are logarithms of power to base 10. Whisper hears this range below a window's loudest. */
const RANGE = 8;
/** The level of samples that are all zero. */
const LOWEST = -10;
/** The level of noise at about -75 dBFS. Speech reaches 1, and -4 if it is recorded 50 dB too softly. */
const SILENT = -6;
/** In a steady sound, no tenth of a second is 6 dB louder than the quietest quarter. */
const STEADY = { frames: 10, range: 0.6 };

export interface Window {
  /** The encoder's input. */
  readonly features: Tensor;
  /** How many of its frames the recording fills. */
  readonly frames: number;
  /** Whether the recording ends in it. */
  readonly isLast: boolean;
  /** How many frames pass before there is any sound. */
  readonly silentFrames: number;
  /** Each frame's highest level. */
  readonly loudness: Float32Array;
}

export const secondsOf = (frames: number): number => (frames * FRAME_SAMPLES) / SAMPLE_RATE;

export class Recording {
  /** What the header says, until the end has been read. */
  seconds: number | undefined;
  private frames = Infinity;
  /** `[frames][bins]`, from the frame `start` on. */
  private held = new Float32Array();
  private start = 0;
  private next: Promise<LogMelPiece> | undefined;

  private constructor(
    private readonly operate: Operate,
    private readonly sizes: Pick<Transcription, 'frames' | 'mel_bins'>,
  ) {}

  static async open(operate: Operate, file: MediaFile, sizes: Transcription): Promise<Recording> {
    const recording = new Recording(operate, sizes);
    recording.seconds = await operate('openLogMel', { file, bins: sizes.mel_bins });
    recording.readAhead();
    return recording;
  }

  /**
   * `first` never goes back, and never past the window before. What follows `most` frames is left
   * silent. Undefined at the recording's end.
   */
  async windowAt(first: number, most = this.sizes.frames): Promise<Window | undefined> {
    const { frames: width, mel_bins: bins } = this.sizes;
    this.held = this.held.subarray((first - this.start) * bins);
    this.start = first;
    // Some frames more, to know whether the recording ends in this window.
    while (this.next && this.held.length < (width + 3) * bins) this.take(await this.next);
    const left = this.frames - first;
    if (left <= 0) return undefined;
    const levels = this.held.subarray(0, most * bins);
    const frames = Math.min(left, most);
    const loudness = loudnessOf(levels, bins).subarray(0, frames);
    const sound = loudness.findIndex((level) => level > SILENT);
    return {
      features: featuresOf(levels, bins, width),
      frames,
      isLast: left <= most,
      silentFrames: sound < 0 ? frames : sound,
      loudness,
    };
  }

  private take({ values, samples }: LogMelPiece): void {
    const joined = new Float32Array(this.held.length + values.length);
    joined.set(this.held);
    joined.set(values, this.held.length);
    this.held = joined;
    this.next = undefined;
    if (samples === undefined) {
      this.readAhead();
      return;
    }
    this.frames = Math.ceil(samples / FRAME_SAMPLES);
    this.seconds = samples / SAMPLE_RATE;
  }

  private readAhead(): void {
    this.next = this.operate('readLogMel', { frames: this.sizes.frames + 3 });
    this.next.catch(ignore);
  }
}

/** Whether a sound is as even as hum or hiss. Speech rises and falls with its syllables. */
export function isSteady(loudness: Float32Array): boolean {
  const levels = Array.from(
    { length: Math.floor(loudness.length / STEADY.frames) },
    (_, at) => sum(loudness.subarray(at * STEADY.frames, (at + 1) * STEADY.frames)) / STEADY.frames,
  ).sort((a, b) => a - b);
  return (levels.at(-1) ?? 0) - (levels[levels.length >> 2] ?? 0) < STEADY.range;
}

function loudnessOf(levels: Float32Array, bins: number): Float32Array {
  return new Float32Array(levels.length / bins).map((_, frame) => {
    let highest = LOWEST;
    for (let at = frame * bins; at < (frame + 1) * bins; at++)
      highest = Math.max(highest, levels[at] ?? LOWEST);
    return highest;
  });
}

/** Turns `[frames][bins]` into `[1, bins, width]`, filled up with silence and scaled as in training. */
function featuresOf(levels: Float32Array, bins: number, width: number): Tensor {
  let loudest = LOWEST;
  for (let at = 0; at < levels.length; at++) loudest = Math.max(loudest, levels[at] ?? LOWEST);
  const values = new Float32Array(bins * width);
  for (let frame = 0; frame < width; frame++) {
    for (let bin = 0; bin < bins; bin++) {
      const level = frame * bins < levels.length ? (levels[frame * bins + bin] ?? LOWEST) : LOWEST;
      values[bin * width + frame] = (Math.max(level, loudest - RANGE) + 4) / 4;
    }
  }
  return { name: FEATURES, dtype: 'float32', shape: [1, bins, width], data: bytesOf(values) };
}
