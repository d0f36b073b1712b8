// The operations that write a sound file piece by piece, within one session of the media program.
import type { SpeechFormat } from '../../../../shared/speech.ts';
import type { Encoder } from './encode.ts';

let encoder: Encoder | undefined;

function current(): Encoder {
  if (!encoder) throw new RangeError('No recording has begun');
  return encoder;
}

/** `rate` is that of the samples that will be added. Gives the file's own rate. */
export async function beginRecording(input: {
  format: SpeechFormat;
  rate: number;
}): Promise<number> {
  const { Encoder } = await import('./encode.ts');
  encoder = await Encoder.open(input.format, input.rate);
  return encoder.rate;
}

/** Gives the next bytes of the file. A format whose header states the length gives none before the end. */
export function addToRecording({ samples }: { samples: Float32Array }): Promise<Uint8Array> {
  return current().add(samples);
}

/** Gives the rest of the file. */
export function endRecording(): Promise<Uint8Array> {
  const ending = current();
  encoder = undefined;
  return ending.finish();
}
