import type { ReactNode } from 'react';
import type { ModelSummary, StageStatus } from '../../shared/status.ts';
import { Card } from '../parts/card.tsx';
import { layOut } from './graph-layout.ts';
import './graph-shape.css';

const NODE = { width: 116, height: 28 };
const CELL = { width: 136, height: 52 };
const LONGEST_LABEL = 14;

interface Properties {
  readonly model: ModelSummary;
  readonly stages: readonly StageStatus[];
}

export function GraphShape({ model, stages }: Properties): ReactNode {
  const { rows, links } = layOut(model);
  const width = (Math.max(...rows.map(({ length }) => length)) + 0.5) * CELL.width;
  const height = (rows.length - 1) * CELL.height + NODE.height + 2;
  const centres = new Map(
    rows.flatMap((row, level) =>
      row.map((name, index) => {
        const x = width / 2 + (index - (row.length - 1) / 2) * CELL.width;
        return [name, { x, y: level * CELL.height + NODE.height / 2 + 1 }] as const;
      }),
    ),
  );
  const curveOf = ({ from, to }: { from: string; to: string }): string => {
    const [start, end] = [centres.get(from), centres.get(to)];
    if (!start || !end) return '';
    const [top, bottom] = [start.y + NODE.height / 2, end.y - NODE.height / 2];
    // A link that skips a row bows out, or it would hide behind that row's node.
    const bow = end.y - start.y > CELL.height ? NODE.width * 0.85 : 0;
    const reach = (CELL.height - NODE.height) / 2;
    return `M${start.x},${top} C${start.x + bow},${top + reach} ${end.x + bow},${bottom - reach} ${end.x},${bottom}`;
  };
  const classOf = (name: string): string => {
    if (!model.stages.some((stage) => stage.name === name)) return 'end';
    return stages.some((stage) => stage.name === name) ? 'loaded' : '';
  };
  return (
    <Card title="Stage graph">
      <svg
        className="graph-shape"
        width={width}
        viewBox={`0 0 ${width} ${height}`}
        role="img"
        aria-label={links.map(({ from, to }) => `${from} feeds ${to}`).join(', ')}
      >
        <path d={links.map(curveOf).join(' ')} />
        {[...centres].map(([name, { x, y }]) => (
          <g key={name} className={classOf(name)} transform={`translate(${x} ${y})`}>
            <title>{name}</title>
            <rect x={-NODE.width / 2} y={-NODE.height / 2} {...NODE} />
            <text>
              {name.length > LONGEST_LABEL ? `${name.slice(0, LONGEST_LABEL - 1)}…` : name}
            </text>
          </g>
        ))}
      </svg>
    </Card>
  );
}
