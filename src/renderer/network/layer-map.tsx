import type { ReactNode } from 'react';
import { sum, uniqueBy } from '../../shared/lists.ts';
import type { NetworkStatus } from '../../shared/network.ts';
import { percentOf } from '../parts/figures.tsx';
import { counted, hostNameOf } from '../parts/words.ts';
import './network.css';

type LayerMap = NetworkStatus['layer_maps'][number];
type Range = readonly [number, number];

function gapsOf({ layers, spans }: LayerMap): Range[] {
  const gaps: Range[] = [];
  let covered = 0;
  const ranges = spans.map((span) => span.layers).sort(([a], [b]) => a - b);
  for (const [start, end] of [...ranges, [layers, layers] as const]) {
    if (start > covered) gaps.push([covered, start]);
    covered = Math.max(covered, end);
  }
  return gaps;
}

const describeRange = ([start, end]: Range): string =>
  end - start === 1 ? String(start) : `${start}–${end - 1}`;

interface LaneProperties {
  readonly name: string;
  readonly tone: string;
  readonly ranges: readonly Range[];
  readonly layers: number;
}

function Lane({ name, tone, ranges, layers }: LaneProperties): ReactNode {
  const label = `${name}: layers ${ranges.map(describeRange).join(', ')}`;
  return (
    <div className={`lane small ${tone}`} role="img" aria-label={label} title={label}>
      <span className="clipped">{name}</span>
      <span className="layers">
        {ranges.map((range, index) => (
          <span
            key={index}
            style={{
              left: `${percentOf(range[0], layers)}%`,
              width: `${percentOf(range[1] - range[0], layers)}%`,
            }}
          >
            {describeRange(range)}
          </span>
        ))}
      </span>
    </div>
  );
}

/** One lane for each host that has layers of the model loaded, and one for those that none has. */
export function LayerMapView({ map }: { map: LayerMap }): ReactNode {
  const { model, layers, spans } = map;
  const gaps = gapsOf(map);
  const missing = sum(gaps.map(([start, end]) => end - start));
  return (
    <div className="stack tight" role="group" aria-label={model}>
      <p className="row">
        <strong className="clipped">{model}</strong>
        <span className="grow muted">{counted(layers, 'layer')}</span>
        {missing === 0 && <span className="dot good">All held</span>}
        {missing > 0 && (
          <span className={missing < layers ? 'dot busy' : 'dot muted'}>
            {missing < layers ? `${missing} not held` : 'Not loaded'}
          </span>
        )}
      </p>
      {uniqueBy(spans, ({ peer }) => peer?.id).map(({ peer }) => (
        <Lane
          key={peer?.id ?? ''}
          name={hostNameOf({ peer })}
          tone={peer ? 'lent' : 'own'}
          ranges={spans.filter((span) => span.peer?.id === peer?.id).map((span) => span.layers)}
          layers={layers}
        />
      ))}
      {missing > 0 && <Lane name="Nobody" tone="gap" ranges={gaps} layers={layers} />}
    </div>
  );
}
