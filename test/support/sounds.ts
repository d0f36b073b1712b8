/** A rising tone, which shows any shift in time. */
export const sweepAt = (seconds: number) =>
  0.4 * Math.sin(2 * Math.PI * (200 + 400 * seconds) * seconds);

export function sampled(wave: (seconds: number) => number, rate: number, seconds: number) {
  return Float32Array.from({ length: Math.round(rate * seconds) }, (_, index) =>
    wave(index / rate),
  );
}

/** A WAV file. With several channels, the samples are interleaved. */
export function wavOf(
  samples: ArrayLike<number>,
  rate: number,
  { bits = 16, channels = 1, isFloat = false, isExtensible = false } = {},
) {
  const width = bits / 8;
  const data = Buffer.alloc(samples.length * width);
  for (let index = 0; index < samples.length; index++) {
    const [sample, place, full] = [samples[index], index * width, 2 ** (bits - 1)];
    const level = Math.min(Math.round(sample * full), full - 1);
    if (isFloat) data[bits === 64 ? 'writeDoubleLE' : 'writeFloatLE'](sample, place);
    else if (bits === 8) data[place] = level + 128;
    else data.writeIntLE(level, place, width);
  }
  const format = Buffer.alloc(isExtensible ? 40 : 16);
  const tag = isFloat ? 3 : 1;
  format.writeUInt16LE(isExtensible ? 0xfffe : tag, 0);
  format.writeUInt16LE(channels, 2);
  format.writeUInt32LE(rate, 4);
  format.writeUInt32LE(rate * channels * width, 8);
  format.writeUInt16LE(channels * width, 12);
  format.writeUInt16LE(bits, 14);
  if (isExtensible) {
    format.writeUInt16LE(22, 16);
    format.writeUInt16LE(bits, 18);
    format.write(`0${tag}00000000001000800000aa00389b71`, 24, 'hex');
  }
  const chunk = (name: string, ...parts: Buffer[]) => {
    const bytes = Buffer.concat([Buffer.from(`${name}size`), ...parts]);
    bytes.writeUInt32LE(bytes.length - 8, 4);
    return bytes;
  };
  return chunk('RIFF', Buffer.from('WAVE'), chunk('fmt ', format), chunk('data', data));
}

/** How far the error lies below the expected sound, in dB. The ends, where filters ring, are left out. */
export function accuracyDb(samples: ArrayLike<number>, expected: ArrayLike<number>, edge = 100) {
  let [signal, noise] = [0, 0];
  for (let index = edge; index < expected.length - edge; index++) {
    signal += expected[index] ** 2;
    noise += (samples[index] - expected[index]) ** 2;
  }
  return 10 * Math.log10(signal / noise);
}

/** All of a file's samples, as the media program decodes them. */
export async function decoded(file: Uint8Array | { path: string }, rate = 16_000) {
  const { decodeSound } = await import('../../src/main/tasks/media/sound/decode.ts');
  const pieces: Buffer[] = [];
  for await (const piece of (await decodeSound(file, rate)).pieces)
    pieces.push(Buffer.from(piece.buffer, piece.byteOffset, piece.byteLength));
  return new Float32Array(new Uint8Array(Buffer.concat(pieces)).buffer);
}
