import { table } from '../src/main/cli/terminal.ts';
import { at } from '../src/shared/lists.ts';

export interface Spread {
  readonly median: number;
  readonly min: number;
  readonly max: number;
}

export interface Comparison {
  readonly name: string;
  readonly stagecoach: Spread;
  /** What Stagecoach is compared with. */
  readonly against: string;
  readonly baseline: Spread;
  readonly ratio: number;
  /** Of the single pairs, if there were pairs. */
  readonly ratios?: Spread;
}

export interface Target {
  readonly name: string;
  readonly value: number;
  readonly target: number;
  readonly met: boolean;
}

/** A figure that explains others, and has no baseline of its own. */
export interface Fact {
  readonly name: string;
  readonly value: number;
}

export interface Measured {
  readonly comparisons: readonly Comparison[];
  readonly targets: readonly Target[];
  readonly facts?: readonly Fact[];
}

export function joinFigures(parts: readonly Measured[]): Required<Measured> {
  return {
    comparisons: parts.flatMap(({ comparisons }) => comparisons),
    targets: parts.flatMap(({ targets }) => targets),
    facts: parts.flatMap(({ facts = [] }) => facts),
  };
}

export function atLeast(name: string, value: number, target: number): Target {
  return { name, value, target, met: value >= target };
}

export function atMost(name: string, value: number, target: number): Target {
  return { name, value, target, met: value <= target };
}

export function spreadOf(samples: readonly number[]): Spread {
  const sorted = samples.toSorted((a, b) => a - b);
  return {
    median: (at(sorted, (sorted.length - 1) >> 1) + at(sorted, sorted.length >> 1)) / 2,
    min: at(sorted, 0),
    max: at(sorted, sorted.length - 1),
  };
}

export function compare(
  name: string,
  against: string,
  ours: readonly number[],
  theirs: readonly number[],
): Comparison {
  const [stagecoach, baseline] = [spreadOf(ours), spreadOf(theirs)];
  return { name, stagecoach, against, baseline, ratio: stagecoach.median / baseline.median };
}

/** For samples that were taken in pairs. The ratio is the median of the pairs' own, which drift cancels out of. */
export function comparePairs(
  name: string,
  against: string,
  ours: readonly number[],
  theirs: readonly number[],
): Comparison {
  const ratios = spreadOf(ours.map((value, index) => value / at(theirs, index)));
  return { ...compare(name, against, ours, theirs), ratio: ratios.median, ratios };
}

function digits(value: number): string {
  if (Number.isInteger(value)) return String(value);
  return Math.abs(value) < 10 ? value.toPrecision(3) : value.toFixed(1);
}

export function describeFigures({ comparisons, targets, facts = [] }: Measured): string {
  const show = ({ median, min, max }: Spread): string =>
    digits(median) + (min === max ? '' : ` (${digits(min)}–${digits(max)})`);
  const rows = comparisons.map(({ name, stagecoach, against, baseline, ratio, ratios }) => [
    name,
    show(stagecoach),
    show(baseline),
    ratios ? show(ratios) : digits(ratio),
    against,
  ]);
  const verdicts = targets.map(({ name, value, target, met }) => [
    met ? 'met' : 'MISSED',
    name,
    digits(value),
    `target ${target}`,
  ]);
  const tables = [
    [['', 'Stagecoach', 'Baseline', 'Ratio', 'Against'], ...rows],
    facts.map(({ name, value }) => [name, digits(value)]),
    verdicts,
  ];
  return tables
    .filter((lines) => lines.length > 0)
    .map((lines) => table(lines))
    .join('\n\n');
}
