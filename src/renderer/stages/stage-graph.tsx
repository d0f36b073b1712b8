import type { ReactNode } from 'react';
import { uniqueBy } from '../../shared/lists.ts';
import { formatSize } from '../../shared/sizes.ts';
import {
  describeLanguagePart,
  WHOLE_GRAPH,
  type ModelSummary,
  type StageStatus,
} from '../../shared/status.ts';
import { DeviceBadge } from '../parts/figures.tsx';
import { Icon } from '../parts/icon.tsx';
import { formatDuration, hostNameOf, listOps } from '../parts/words.ts';
import { pinOf } from './pins.tsx';
import { Placement } from './stage-table.tsx';
import './stages.css';

interface StageNodeProperties {
  readonly name: string;
  readonly model: ModelSummary;
  /** Undefined while it is not loaded. */
  readonly stage: StageStatus | undefined;
  readonly onOpen: () => void;
}

interface GraphLayout {
  /** The stages' names from left to right. Each lies one column after the last that feeds it. */
  readonly columns: readonly (readonly string[])[];
  /** Between stages, `input` and `output`. */
  readonly links: readonly { from: string; to: string }[];
}

// In pixels. Only the widths give way, down to LEAST_SCALE; then the drawing scrolls.
const NODE = { width: 250, height: 122 };
const GAP = { x: 28, y: 12 };
/** The ends are wider where they list a task's steps. */
const END_WIDTH = { plain: 76, withSteps: 108 };
const STEP_HEIGHT = 19;
/** What a stage that runs for each item needs to say so. */
const FOR_EACH_HEIGHT = 58;
/** Three columns still fit a screen of 1280 pixels at 150%. */
const LEAST_SCALE = 0.67;
/** A name longer than this may need a second line. */
const TITLE_LINE = { characters: 14, height: 18 };
/** Each link that skips a column has a lane of its own under the stages. */
const LANE = { gap: 10, height: 8 };

interface StageGraphProperties {
  readonly model: ModelSummary;
  readonly stages: readonly StageStatus[];
  /** What its last stage gives. Stages that only read prompts give their state. */
  readonly output: 'output' | 'state';
  readonly onOpen: (stage: string) => void;
}

interface Box {
  readonly column: number;
  readonly left: number;
  readonly right: number;
  readonly middle: number;
}

function curve(fromX: number, fromY: number, toX: number, toY: number): string {
  const x = (fromX + toX) / 2;
  return `L${fromX},${fromY} C${x},${fromY} ${x},${toY} ${toX},${toY}`;
}

function pathOf(from: Box, to: Box, laneY: number): string {
  const start = `M${from.right},${from.middle}`;
  if (to.column - from.column === 1)
    return start + curve(from.right, from.middle, to.left, to.middle);
  const down = curve(from.right, from.middle, from.right + GAP.x, laneY);
  return start + down + curve(to.left - GAP.x, laneY, to.left, to.middle);
}

export function StageGraph({ model, stages, output, onOpen }: StageGraphProperties): ReactNode {
  const { columns, links } = layOut(model, stages);
  const hasLongName = columns.flat().some(({ length }) => length > TITLE_LINE.characters);
  const hasForEach = model.stages.some((stage) => stage.for_each !== undefined);
  const nodeHeight =
    NODE.height + (hasLongName ? TITLE_LINE.height : 0) + (hasForEach ? FOR_EACH_HEIGHT : 0);
  const { before = [], after = [] } = model.steps ?? {};
  const endWidth = model.steps ? END_WIDTH.withSteps : END_WIDTH.plain;
  const pitch = { x: NODE.width + GAP.x, y: nodeHeight + GAP.y };
  const nodesHeight = Math.max(
    ...columns.map(({ length }) => length * pitch.y - GAP.y),
    (Math.max(before.length, after.length) + 2) * STEP_HEIGHT,
  );
  const width = columns.length * pitch.x + GAP.x + 2 * endWidth;
  const middle = nodesHeight / 2;
  const boxes = new Map<string, Box>([
    ['input', { column: -1, left: 0, right: endWidth, middle }],
    ...columns.flatMap((names, column) =>
      names.map((name, row): [string, Box] => {
        const left = endWidth + GAP.x + column * pitch.x;
        const offset = (row - (names.length - 1) / 2) * pitch.y;
        return [name, { column, left, right: left + NODE.width, middle: middle + offset }];
      }),
    ),
    ['output', { column: columns.length, left: width - endWidth, right: width, middle }],
  ]);
  const pairs = uniqueBy(links, ({ from, to }) => `${from}.${to}`).flatMap(({ from, to }) => {
    const [start, end] = [boxes.get(from), boxes.get(to)];
    return start && end ? [[start, end] as const] : [];
  });
  const skipping = pairs.filter(([from, to]) => to.column - from.column > 1);
  const laneY = (lane: number): number => nodesHeight + LANE.gap + (lane + 1) * LANE.height;
  const height = skipping.length > 0 ? laneY(skipping.length - 1) + 2 : nodesHeight;
  return (
    <div className="stage-graph">
      <div style={{ height, maxWidth: width, minWidth: width * LEAST_SCALE }}>
        <svg
          viewBox={`0 0 ${width} ${height}`}
          preserveAspectRatio="none"
          role="img"
          aria-label={[...new Set(links.map(({ from, to }) => `${from} feeds ${to}`))].join('; ')}
        >
          <path d={pairs.map((pair) => pathOf(...pair, laneY(skipping.indexOf(pair)))).join(' ')} />
        </svg>
        {[...boxes].map(([name, box]) => {
          const isEnd = box.column < 0 || box.column === columns.length;
          const style = {
            top: box.middle,
            left: `${(100 * box.left) / width}%`,
            width: `${(100 * (box.right - box.left)) / width}%`,
            height: isEnd ? undefined : nodeHeight,
          };
          return (
            <div key={name} className={isEnd ? 'end small muted' : undefined} style={style}>
              {isEnd ? (
                <End steps={box.column < 0 ? [name, ...before] : [...after, output]} />
              ) : (
                <StageNode
                  name={name}
                  stage={stages.find((stage) => stage.name === name)}
                  model={model}
                  onOpen={() => onOpen(name)}
                />
              )}
            </div>
          );
        })}
      </div>
    </div>
  );
}

/** The graph's input or output, with the steps that its task takes there. */
function End({ steps }: { steps: readonly string[] }): ReactNode {
  return steps.map((step, index) => (
    <p key={index} className={['input', 'output', 'state'].includes(step) ? undefined : 'step'}>
      {step}
    </p>
  ));
}

function layOutStageGraph({ stages, edges }: ModelSummary): GraphLayout {
  const nodeOf = (end: string): string => end.split('.', 1).join('');
  const links = edges.map(({ from, to }) => ({ from: nodeOf(from), to: nodeOf(to) }));
  for (const { name, for_each: finder } of stages)
    if (finder !== undefined) links.push({ from: finder, to: name }, { from: name, to: 'output' });
  const columns: string[][] = [];
  let waiting = stages.map(({ name }) => name);
  while (waiting.length > 0) {
    const isFed = (stage: string): boolean =>
      links.every(({ from, to }) => to !== stage || !waiting.includes(from));
    // Import refuses cycles, so some stage is always fed.
    const column = waiting.filter(isFed);
    columns.push(column);
    waiting = waiting.filter((stage) => !column.includes(stage));
  }
  return { columns, links };
}

/** A model without named stages is a chain. Until it is loaded, it is drawn as a single stage. */
function layOut(model: ModelSummary, loaded: readonly StageStatus[]): GraphLayout {
  if (model.stages.length > 0) return layOutStageGraph(model);
  const whole =
    model.layers === null
      ? WHOLE_GRAPH
      : describeLanguagePart({ hasEmbedding: true, layers: [0, model.layers], hasHead: true });
  const names = loaded.length > 0 ? loaded.map(({ name }) => name) : [whole];
  return {
    columns: names.map((name) => [name]),
    links: ['input', ...names].map((from, index) => ({ from, to: names[index] ?? 'output' })),
  };
}

export function timeOf({ runs, total_run_s: totalS }: StageStatus): string {
  return runs === 0 ? 'not run yet' : `${formatDuration(totalS / runs)} a run`;
}

function Figures({ stage }: { stage: StageStatus }): ReactNode {
  const fallen = listOps(stage.fallback_ops);
  const onDevice = stage.device_memory_bytes;
  return (
    <>
      <p className="row">
        <span className="grow clipped muted">{hostNameOf(stage)}</span>
        {stage.verified === 'unverified' && <strong className="warning">Unverified</strong>}
        <span className="muted">{timeOf(stage)}</span>
      </p>
      <p className="row">
        <DeviceBadge device={stage.device} title={stage.device_name} />
        <Placement
          label={`Nodes of ${stage.name} on its device`}
          device={stage.device}
          fraction={stage.fraction_on_target}
        />
      </p>
      <p className={fallen ? 'clipped warning' : 'clipped muted'}>
        {fallen
          ? `Fell back: ${fallen}`
          : stage.fraction_on_target === 1
            ? 'Nothing fell back'
            : '–'}
      </p>
      <p className="clipped">
        RSS {formatSize(stage.rss_bytes)}
        {onDevice !== null && ` · ${stage.device.toUpperCase()} ${formatSize(onDevice)}`}
      </p>
    </>
  );
}

function StageNode({ name, model, stage, onOpen }: StageNodeProperties): ReactNode {
  const pinned = pinOf(model, name)?.device;
  const { for_each: finder, steps } = model.stages.find((one) => one.name === name) ?? {};
  const refusing = model.refusals.filter((refusal) => refusal.stage === name);
  return (
    <div
      className={`stage-node small ${stage ? stage.device : 'unloaded'} ${finder ? 'repeated' : ''}`}
      role="group"
      aria-label={name}
    >
      <p className="row name">
        <button className="grow" title={name} onClick={onOpen}>
          <span>{name}</span>
        </button>
        {pinned && (
          <span className="muted" role="img" aria-label={`Pinned to the ${pinned.toUpperCase()}`}>
            <Icon name="pin" />
          </span>
        )}
      </p>
      {finder && (
        <div className="for-each">
          <p className="clipped">For each item of {finder}</p>
          {steps && <p className="muted">{[...steps.before, 'run', ...steps.after].join(' → ')}</p>}
        </div>
      )}
      {stage ? (
        <Figures stage={stage} />
      ) : (
        <div className="grow muted">
          <p>Not loaded</p>
          {refusing.length > 0 && (
            <p className="warning">
              Refused on the{' '}
              {[...new Set(refusing.map(({ device }) => device.toUpperCase()))].join(' and ')}
            </p>
          )}
        </div>
      )}
    </div>
  );
}
