import { z } from 'zod';

export const DAYS = ['mon', 'tue', 'wed', 'thu', 'fri', 'sat', 'sun'];
const DAY = `(${DAYS.join('|')})`;
const TIME = '((?:[01]\\d|2[0-3]):[0-5]\\d|24:00)';
const SPAN = new RegExp(`^${DAY}(?:-${DAY})? ${TIME}-${TIME}$`);
export const DAY_MINUTES = 24 * 60;
const WEEK_MINUTES = 7 * DAY_MINUTES;

/** Weekly spans in local time. A span whose end is not after its start runs into the next day. */
export const scheduleSchema = z.array(z.string().regex(SPAN, 'expected "mon-fri 18:00-08:00"'));

/** In minutes; the week starts on Monday. */
export interface Stretch {
  readonly start: number;
  readonly length: number;
}

function minutesOf(time: string): number {
  return Number(time.slice(0, 2)) * 60 + Number(time.slice(3));
}

export function stretchesOf(span: string): Stretch[] {
  const [, first = '', last = first, from = '', to = ''] = SPAN.exec(span) ?? [];
  const days = ((DAYS.indexOf(last) - DAYS.indexOf(first) + 7) % 7) + 1;
  const length = minutesOf(to) - minutesOf(from);
  return Array.from({ length: days }, (_, day) => ({
    start: (DAYS.indexOf(first) + day) * DAY_MINUTES + minutesOf(from),
    length: length > 0 ? length : length + DAY_MINUTES,
  }));
}

/** `now` itself if it is within a span, or else when the next one starts. Undefined if there is none. */
export function nextScheduled(schedule: readonly string[], now: Date): Date | undefined {
  const minute = ((now.getDay() + 6) % 7) * DAY_MINUTES + now.getHours() * 60 + now.getMinutes();
  const waits = schedule.flatMap(stretchesOf).map(({ start, length }) => {
    const since = (minute - start + 2 * WEEK_MINUTES) % WEEK_MINUTES;
    return since < length ? 0 : WEEK_MINUTES - since;
  });
  if (waits.length === 0) return undefined;
  if (waits.includes(0)) return now;
  // Adding local minutes keeps the time of day right across a change to or from summer time.
  const next = new Date(now);
  next.setMinutes(now.getMinutes() + Math.min(...waits), 0, 0);
  return next;
}

/** "14:05" on the same day as `now`, and "Monday 14:05" on another. */
export function describeTime(time: Date, now: Date): string {
  const clock = time.toTimeString().slice(0, 5);
  if (time.toDateString() === now.toDateString()) return clock;
  return `${time.toLocaleDateString('en', { weekday: 'long' })} ${clock}`;
}
