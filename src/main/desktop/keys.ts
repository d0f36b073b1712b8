import type { Input } from 'electron';

export type Shortcut = 'zoom-in' | 'zoom-out' | 'zoom-reset' | 'close' | 'quit' | 'full-screen';

const WITH_CONTROL: Partial<Record<string, Shortcut>> = {
  '+': 'zoom-in',
  '=': 'zoom-in',
  '-': 'zoom-out',
  '0': 'zoom-reset',
  w: 'close',
  q: 'quit',
};

const ZOOMS = [0.5, 0.67, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 1.75, 2, 2.5, 3];

/** The keys that a menu bar would bring. */
export function shortcutOf(
  input: Pick<Input, 'type' | 'key' | 'code' | 'control' | 'alt'>,
): Shortcut | undefined {
  // Windows reports AltGr as Ctrl and Alt, and AltGr+Q types @ on a German keyboard.
  if (input.type !== 'keyDown' || input.alt) return undefined;
  if (!input.control) return input.key === 'F11' ? 'full-screen' : undefined;
  // A key that types no ASCII, as on a Cyrillic keyboard, counts by its place.
  const key = /^[ -~]+$/.test(input.key) ? input.key : input.code.replace(/^(Key|Digit)/, '');
  return WITH_CONTROL[key.toLowerCase()];
}

export function nextZoom(zoom: number, direction: 'in' | 'out'): number {
  const next =
    direction === 'in'
      ? ZOOMS.find((step) => step > zoom + 0.01)
      : ZOOMS.findLast((step) => step < zoom - 0.01);
  return next ?? zoom;
}
