import type { Look } from './tray-state.ts';

type Colour = readonly [blue: number, green: number, red: number];

interface Badge {
  readonly colour: Colour;
  /** A point's distance outside the badge's sign. The badge is the circle of radius 1. */
  readonly sign: (x: number, y: number) => number;
  readonly greysIcon: boolean;
}

/** Each has a sign of its own, so that colour alone never tells them apart. */
const BADGES: Partial<Record<Look, Badge>> = {
  lending: {
    colour: [110, 220, 74],
    sign: (x, y) => Math.max(-0.35 - x, 0.5 * x + 0.87 * Math.abs(y) - 0.33),
    greysIcon: false,
  },
  paused: {
    colour: [50, 190, 250],
    sign: (x, y) => Math.max(Math.abs(Math.abs(x) - 0.3) - 0.15, Math.abs(y) - 0.5),
    greysIcon: true,
  },
  lost: {
    colour: [100, 100, 255],
    sign: (x, y) => Math.max(Math.abs(x) - 0.6, Math.abs(y) - 0.2),
    greysIcon: true,
  },
};
const INK = 20;
const BADGE_RADIUS = 0.3125;

/** The app's icon with the state's badge in its corner. Both are square, premultiplied BGRA. */
export function paintTrayIcon(icon: Buffer, size: number, look: Look): Buffer {
  const badge = BADGES[look];
  if (!badge) return icon;
  const painted = Buffer.alloc(icon.length);
  const radius = BADGE_RADIUS * size;
  const fromCentre = (index: number): number => (index + 0.5 - size + radius) / radius;
  const coverage = (distance: number): number => Math.min(Math.max(0.5 - distance * radius, 0), 1);
  const mix = (from: number, to: number, share: number): number => from + (to - from) * share;
  for (let pixel = 0; pixel < size * size; pixel++) {
    const [x, y] = [fromCentre(pixel % size), fromCentre(Math.floor(pixel / size))];
    const [blue = 0, green = 0, red = 0, alpha = 0] = icon.subarray(4 * pixel, 4 * pixel + 4);
    const disc = coverage(Math.hypot(x, y) - 1);
    const colour = [blue, green, red].map((value, channel) => {
      const ground = badge.greysIcon ? (blue + 2 * green + red) / 4 : value;
      return mix(ground, mix(badge.colour[channel] ?? 0, INK, coverage(badge.sign(x, y))), disc);
    });
    painted.set([...colour, mix(alpha, 255, disc)].map(Math.round), 4 * pixel);
  }
  return painted;
}
