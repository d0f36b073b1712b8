import type { Rectangle } from 'electron';
import { z } from 'zod';
import type { Home } from '../home/home.ts';

const FILE = 'window/state.json';
const FIRST_SIZE = { width: 1280, height: 780 };
export const SMALLEST_SIZE = { width: 720, height: 480 };

const stateSchema = z.object({
  bounds: z.object({ x: z.int(), y: z.int(), width: z.int(), height: z.int() }).optional(),
  maximized: z.boolean().default(false),
  zoom: z.number().min(0.25).max(5).default(1),
  /** Whether the owner has been told that a closed window leaves the app in the tray. */
  knows_tray: z.boolean().default(false),
});
type WindowState = z.infer<typeof stateSchema>;

export function readWindowState(home: Home): WindowState {
  return home.readCache(FILE, stateSchema) ?? stateSchema.parse({});
}

export function storeWindowState(home: Home, change: Partial<WindowState>): void {
  home.write(FILE, { ...readWindowState(home), ...change });
}

function overlap(a: Rectangle, b: Rectangle): number {
  const width = Math.min(a.x + a.width, b.x + b.width) - Math.max(a.x, b.x);
  const height = Math.min(a.y + a.height, b.y + b.height) - Math.max(a.y, b.y);
  return Math.max(width, 0) * Math.max(height, 0);
}

/** Puts a window wholly on the screen that holds most of it, or else amid the primary one. */
export function placeWindow(
  wanted: Rectangle | undefined,
  screens: readonly Rectangle[],
  primary: Rectangle,
): Rectangle {
  const share = (screen: Rectangle): number => (wanted ? overlap(wanted, screen) : 0);
  const area = screens.reduce((best, next) => (share(next) > share(best) ? next : best), primary);
  const along = (start: 'x' | 'y', length: 'width' | 'height'): [number, number] => {
    const liked = Math.max((wanted ?? FIRST_SIZE)[length], SMALLEST_SIZE[length]);
    const size = Math.min(liked, area[length]);
    const spare = area[length] - size;
    const offset = wanted && share(area) > 0 ? wanted[start] - area[start] : Math.floor(spare / 2);
    return [area[start] + Math.min(Math.max(offset, 0), spare), size];
  };
  const [[x, width], [y, height]] = [along('x', 'width'), along('y', 'height')];
  return { x, y, width, height };
}
