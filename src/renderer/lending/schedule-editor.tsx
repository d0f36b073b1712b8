import type { ReactNode } from 'react';
import { DAY_MINUTES, DAYS, stretchesOf } from '../../shared/schedule.ts';
import { useSetting } from '../host/task.ts';
import { percentOf } from '../parts/figures.tsx';
import { Icon, IconButton } from '../parts/icon.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import './lending.css';

/** A line of the `schedule` setting, in its four parts. */
interface Span {
  readonly firstDay: string;
  readonly lastDay: string;
  readonly start: string;
  readonly end: string;
}

const HALF_HOURS = Array.from(
  { length: 49 },
  (_, index) => `${String(index >> 1).padStart(2, '0')}:${index % 2 ? '30' : '00'}`,
);
const WEEKNIGHTS = 'mon-fri 18:00-08:00';
const WEEKEND = 'sat-sun 00:00-24:00';

const capitalised = (text: string): string => text.charAt(0).toUpperCase() + text.slice(1);

function Week({ schedule }: { schedule: readonly string[] }): ReactNode {
  return (
    <div className="week small muted" aria-hidden>
      {weekOf(schedule).map((hours, day) => (
        <div key={day}>
          {capitalised(DAYS[day] ?? '')}
          <span className="day">
            {hours.map(([start, end], index) => (
              <span
                key={index}
                style={{
                  left: `${percentOf(start, DAY_MINUTES)}%`,
                  width: `${percentOf(end - start, DAY_MINUTES)}%`,
                }}
              />
            ))}
          </span>
        </div>
      ))}
      <div>
        <span />
        <span className="hours">
          {[0, 6, 12, 18, 24].map((hour) => (
            <span key={hour}>{hour}</span>
          ))}
        </span>
      </div>
    </div>
  );
}

export function ScheduleEditor({ stored }: { stored: string[] }): ReactNode {
  const { value: lines, set, state } = useSetting('schedule', stored);
  const spans = lines.map(readSpan);
  const rows = spans.map((span, index) => {
    const select = (part: keyof Span, label: string, options: readonly string[]): ReactNode => (
      <select
        aria-label={`${label} of span ${index + 1}`}
        value={span[part]}
        onChange={({ target }) =>
          set(lines.with(index, writeSpan({ ...span, [part]: target.value })))
        }
      >
        {[...new Set([...options, span[part]])].map((option) => (
          <option key={option} value={option}>
            {capitalised(option)}
          </option>
        ))}
      </select>
    );
    return (
      <div key={index} className="row span">
        {select('firstDay', 'First day', DAYS)}to{select('lastDay', 'Last day', DAYS)}from
        {select('start', 'Start', HALF_HOURS.slice(0, -1))}to{select('end', 'End', HALF_HOURS)}
        <IconButton
          icon="trash"
          label={`Remove span ${index + 1}`}
          onClick={() => set(lines.toSpliced(index, 1))}
        />
      </div>
    );
  });
  return (
    <div className="schedule">
      <div className="stack tight">
        {rows}
        <div className="row">
          <button
            onClick={() => set([...lines, lines.includes(WEEKNIGHTS) ? WEEKEND : WEEKNIGHTS])}
          >
            <Icon name="plus" />
            Add hours
          </button>
          <span className="small muted">
            {spans.length === 0
              ? 'The schedule is empty.'
              : 'Hours past midnight run into the next day.'}
          </span>
        </div>
        <TaskReport state={state} />
      </div>
      <Week schedule={lines} />
    </div>
  );
}

function readSpan(text: string): Span {
  const [[firstDay = '', lastDay = firstDay] = [], [start = '', end = ''] = []] = text
    .split(' ')
    .map((range) => range.split('-'));
  return { firstDay, lastDay, start, end };
}

function writeSpan({ firstDay, lastDay, start, end }: Span): string {
  return `${firstDay === lastDay ? firstDay : `${firstDay}-${lastDay}`} ${start}-${end}`;
}

/** For each day from Monday, the minutes at which lending starts and ends. */
function weekOf(schedule: readonly string[]): [number, number][][] {
  const week = DAYS.map((): [number, number][] => []);
  for (const { start, length } of schedule.flatMap(stretchesOf)) {
    const day = Math.floor(start / DAY_MINUTES);
    const end = (start % DAY_MINUTES) + length;
    week[day % 7]?.push([start % DAY_MINUTES, Math.min(end, DAY_MINUTES)]);
    if (end > DAY_MINUTES) week[(day + 1) % 7]?.push([0, end - DAY_MINUTES]);
  }
  return week;
}
