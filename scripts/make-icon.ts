// Writes resources/icon.png and resources/installer/icon.ico, a coach's wheel:
//   npx tsx scripts/make-icon.ts
import fs from 'node:fs';
import { crc32, deflateSync } from 'node:zlib';
import { packagePath } from '../src/main/programs/installation.ts';

const SIZE = 512;
const WINDOWS_SIZES = [16, 20, 24, 32, 40, 48, 64, 256];
const SPOKE_ANGLE = Math.PI / 4;
const GROUND = [15, 107, 104];
const WHEEL = [253, 246, 230];

/** `x` and `y` are measured from the centre; they and the pixel's `width` are in SIZE's pixels. */
function pixel(x: number, y: number, width: number): number[] {
  /** How much of the pixel a shape covers, from the pixel's distance to the shape's edge. */
  const coverage = (distance: number): number => Math.min(Math.max(0.5 - distance / width, 0), 1);
  const radius = Math.hypot(x, y);
  const angle = Math.atan2(y, x);
  const offSpoke = radius * Math.sin(angle - Math.round(angle / SPOKE_ANGLE) * SPOKE_ANGLE);
  const rim = Math.abs(radius - 156) - 18;
  const spoke = Math.max(Math.abs(offSpoke) - 10, radius - 156);
  const wheel = coverage(Math.max(Math.min(rim, spoke, radius - 48), 18 - radius));
  const tile = Math.hypot(Math.max(Math.abs(x) - 136, 0), Math.max(Math.abs(y) - 136, 0)) - 108;
  const colour = GROUND.map((ground, index) => ground + ((WHEEL[index] ?? 0) - ground) * wheel);
  return [...colour, 255 * coverage(tile)].map(Math.round);
}

function uint32(value: number): Buffer {
  const bytes = Buffer.alloc(4);
  bytes.writeUInt32BE(value);
  return bytes;
}

function chunk(type: string, ...content: Buffer[]): Buffer {
  const body = Buffer.concat([Buffer.from(type), ...content]);
  return Buffer.concat([uint32(body.length - type.length), body, uint32(crc32(body))]);
}

function png(size: number): Buffer {
  const width = SIZE / size;
  const positions = Array.from({ length: size }, (_, index) => (index - (size - 1) / 2) * width);
  const noFilter = 0;
  const rows = positions.flatMap((y) => [
    noFilter,
    ...positions.flatMap((x) => pixel(x, y, width)),
  ]);
  const rgba8Bits = Buffer.from([8, 6, 0, 0, 0]);
  return Buffer.concat([
    Buffer.from('\x89PNG\r\n\x1a\n', 'latin1'),
    chunk('IHDR', uint32(size), uint32(size), rgba8Bits),
    chunk('IDAT', deflateSync(Buffer.from(rows))),
    chunk('IEND'),
  ]);
}

/** A header, an entry of 16 bytes for each size (256 is written as 0), and the PNG files. */
function ico(sizes: number[]): Buffer {
  const images = sizes.map((size) => ({ size, bytes: png(size) }));
  const header = Buffer.from([0, 0, 1, 0, sizes.length, 0]);
  let offset = header.length + 16 * sizes.length;
  const entries = images.map(({ size, bytes }) => {
    const place = [uint32(bytes.length).reverse(), uint32(offset).reverse()];
    offset += bytes.length;
    return Buffer.concat([Buffer.from([size % 256, size % 256, 0, 0, 1, 0, 32, 0]), ...place]);
  });
  return Buffer.concat([header, ...entries, ...images.map(({ bytes }) => bytes)]);
}

fs.writeFileSync(packagePath('resources', 'icon.png'), png(SIZE));
fs.writeFileSync(packagePath('resources', 'installer', 'icon.ico'), ico(WINDOWS_SIZES));
