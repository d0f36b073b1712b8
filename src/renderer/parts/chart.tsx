import type { ReactNode } from 'react';
import { HISTORY_SECONDS, useHistory, type Sample } from '../host/history.ts';

interface Properties {
  readonly label: string;
  readonly series: readonly { readonly key: keyof Sample; readonly tone: string }[];
  /** The top of the scale is this, doubled until all values fit. */
  readonly leastTop: number;
  readonly format: (value: number) => string;
}

/** The last two minutes, with now at the right. */
export function Chart({ label, series, leastTop, format }: Properties): ReactNode {
  const { samples } = useHistory();
  const peak = Math.max(0, ...samples.flatMap((sample) => series.map(({ key }) => sample[key])));
  const top = leastTop * 2 ** Math.max(Math.ceil(Math.log2(peak / leastTop)), 0);
  const start = HISTORY_SECONDS + 1 - samples.length;
  return (
    <div className="chart">
      <svg
        viewBox={`0 0 ${HISTORY_SECONDS} 100`}
        preserveAspectRatio="none"
        role="img"
        aria-label={`${label} in the last two minutes: at most ${format(peak)}`}
      >
        <path
          className="grid"
          d="M0 25h120M0 50h120M0 75h120M15 0v100M30 0v100M45 0v100M60 0v100M75 0v100M90 0v100M105 0v100"
        />
        {series.map(({ key, tone }) => {
          const points = samples
            .map((sample, index) => `${start + index},${99 - (97 * sample[key]) / top}`)
            .join(' ');
          return (
            <g key={key} className={tone}>
              <polygon points={`${start},100 ${points} ${HISTORY_SECONDS},100`} />
              <polyline points={points} />
            </g>
          );
        })}
      </svg>
      <p className="row small muted" aria-hidden>
        <span className="grow">Last 2 minutes</span>
        <span>0 to {format(top)}</span>
      </p>
    </div>
  );
}
