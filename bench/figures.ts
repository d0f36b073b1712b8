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
}

export interface Target {
  readonly name: string;
  readonly value: number;
  readonly target: number;
  readonly met: boolean;
}

export interface Measured {
  readonly comparisons: readonly Comparison[];
  readonly targets: readonly Target[];
}

export function atLeast(name: string, value: number, target: number): Target {
  return { name, value, target, met: value >= target };
}

export function atMost(name: string, value: number, target: number): Target {
  return { name, value, target, met: value <= target };
}

function spreadOf(samples: readonly number[]): Spread {
  const sorted = samples.toSorted((a, b) => a - b);
  return {
    median: at(sorted, sorted.length >> 1),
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

export function describeFigures({ comparisons, targets }: Measured): string {
  const show = ({ median, min, max }: Spread): string =>
    median.toFixed(1) + (min === max ? '' : ` (${min.toFixed(1)}–${max.toFixed(1)})`);
  const rows = comparisons.map(({ name, stagecoach, against, baseline, ratio }) => [
    name,
    show(stagecoach),
    show(baseline),
    ratio.toFixed(2),
    against,
  ]);
  const verdicts = targets.map(({ name, value, target, met }) => [
    met ? 'met' : 'MISSED',
    name,
    value.toFixed(2),
    `target ${target}`,
  ]);
  return `${table([['', 'Stagecoach', 'Baseline', 'Ratio', 'Against'], ...rows])}\n\n${table(verdicts)}`;
}
