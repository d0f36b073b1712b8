import type { Status } from '../../shared/status.ts';

type Colour = readonly [blue: number, green: number, red: number];

interface Badge {
  readonly colour: Colour;
  /** A point's distance outside the badge's sign. The badge is the circle of radius 1. */
  readonly sign: (x: number, y: number) => number;
  readonly greysIcon: boolean;
}

/** Each badge has a sign of its own, so that colour alone never tells them apart. */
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

/** Windows keeps no more of a tooltip. */
const TOOLTIP_CHARACTERS = 127;
const MENU_LINE = /\S.{0,55}(?=\s|$)|\S{56}/g;

const HEADLINES = {
  lending: 'Lending this PC',
  resting: 'Not lending',
  paused: 'Lending is paused',
  lost: 'The host does not answer',
};
export type Look = keyof typeof HEADLINES;

export interface TrayState {
  readonly look: Look;
  readonly tooltip: string;
  /** The menu's first items, which only inform. */
  readonly lines: readonly string[];
  readonly offer: 'pause' | 'resume' | undefined;
}

function lookOf(status: Status | undefined): Look {
  if (!status) return 'lost';
  if (status.lending.paused_until !== null) return 'paused';
  return status.contributing ? 'lending' : 'resting';
}

function offerOf(look: Look, status: Status | undefined): TrayState['offer'] {
  if (look === 'paused') return 'resume';
  return status?.network && status.settings.contribute !== 'never' ? 'pause' : undefined;
}

export function trayStateOf(status: Status | undefined): TrayState {
  const look = lookOf(status);
  const reason = status?.contributing_reason ?? 'Start it again, or quit and open Stagecoach.';
  const tooltip = `Stagecoach: ${HEADLINES[look]}\n${reason}`;
  return {
    look,
    tooltip:
      tooltip.length > TOOLTIP_CHARACTERS
        ? `${tooltip.slice(0, TOOLTIP_CHARACTERS - 1)}…`
        : tooltip,
    // Menus don't wrap, and take a single & for the mark of a shortcut.
    lines: [HEADLINES[look], ...(reason.match(MENU_LINE) ?? [])].map((line) =>
      line.replaceAll('&', '&&'),
    ),
    offer: offerOf(look, status),
  };
}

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
