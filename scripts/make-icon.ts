// Writes resources/icon.png, a coach's wheel:
//   npx tsx scripts/make-icon.ts
import fs from 'node:fs';
import { crc32, deflateSync } from 'node:zlib';
import { packagePath } from '../src/main/programs/installation.ts';

const SIZE = 512;
const SPOKE_ANGLE = Math.PI / 4;
const GROUND = [15, 107, 104];
const WHEEL = [253, 246, 230];

/** How much of a pixel a shape covers, from the pixel's distance to the shape's edge. */
function coverage(distance: number): number {
  return Math.min(Math.max(0.5 - distance, 0), 1);
}

/** `x` and `y` are measured from the centre. */
function pixel(x: number, y: number): number[] {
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

const positions = Array.from({ length: SIZE }, (_, index) => index - (SIZE - 1) / 2);
const NO_FILTER = 0;
const rows = positions.flatMap((y) => [NO_FILTER, ...positions.flatMap((x) => pixel(x, y))]);
const RGBA_8_BITS = Buffer.from([8, 6, 0, 0, 0]);
fs.writeFileSync(
  packagePath('resources', 'icon.png'),
  Buffer.concat([
    Buffer.from('\x89PNG\r\n\x1a\n', 'latin1'),
    chunk('IHDR', uint32(SIZE), uint32(SIZE), RGBA_8_BITS),
    chunk('IDAT', deflateSync(Buffer.from(rows))),
    chunk('IEND'),
  ]),
);
