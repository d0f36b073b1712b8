export const DAYS = ['mon', 'tue', 'wed', 'thu', 'fri', 'sat', 'sun'] as const;
export const DAY_MINUTES = 24 * 60;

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

const minutesOf = (time: string): number => Number(time.slice(0, 2)) * 60 + Number(time.slice(3));

/** For each day from Monday, the minutes at which lending starts and ends. */
export function weekOf(spans: readonly Span[]): [number, number][][] {
  const week = DAYS.map((): [number, number][] => []);
  for (const span of spans) {
    const first = DAYS.findIndex((day) => day === span.firstDay);
    const count = ((DAYS.findIndex((day) => day === span.lastDay) - first + 7) % 7) + 1;
    const [start, end] = [minutesOf(span.start), minutesOf(span.end)];
    for (let day = first; day < first + count; day++) {
      week[day % 7]?.push([start, end > start ? end : DAY_MINUTES]);
      if (end <= start) week[(day + 1) % 7]?.push([0, end]);
    }
  }
  return week;
}
