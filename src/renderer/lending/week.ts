import { DAY_MINUTES, DAYS, stretchesOf } from '../../shared/schedule.ts';

/** A line of the `schedule` setting, in its four parts. */
export interface Span {
  readonly firstDay: string;
  readonly lastDay: string;
  readonly start: string;
  readonly end: string;
}

export function readSpan(text: string): Span {
  const [[firstDay = '', lastDay = firstDay] = [], [start = '', end = ''] = []] = text
    .split(' ')
    .map((range) => range.split('-'));
  return { firstDay, lastDay, start, end };
}

export function writeSpan({ firstDay, lastDay, start, end }: Span): string {
  return `${firstDay === lastDay ? firstDay : `${firstDay}-${lastDay}`} ${start}-${end}`;
}

/** For each day from Monday, the minutes at which lending starts and ends. */
export function weekOf(schedule: readonly string[]): [number, number][][] {
  const week = DAYS.map((): [number, number][] => []);
  for (const { start, length } of schedule.flatMap(stretchesOf)) {
    const day = Math.floor(start / DAY_MINUTES);
    const end = (start % DAY_MINUTES) + length;
    week[day % 7]?.push([start % DAY_MINUTES, Math.min(end, DAY_MINUTES)]);
    if (end > DAY_MINUTES) week[(day + 1) % 7]?.push([0, end - DAY_MINUTES]);
  }
  return week;
}
