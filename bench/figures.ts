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
  readonly stock: Spread;
  readonly ratio: number;
}

export interface Target {
  readonly name: string;
  readonly value: number;
  readonly target: number;
  readonly met: boolean;
}

export function spreadOf(samples: readonly number[]): Spread {
  const sorted = samples.toSorted((a, b) => a - b);
  return {
    median: at(sorted, sorted.length >> 1),
    min: at(sorted, 0),
    max: at(sorted, sorted.length - 1),
  };
}

export function compare(
  name: string,
  ours: readonly number[],
  theirs: readonly number[],
): Comparison {
  const [stagecoach, stock] = [spreadOf(ours), spreadOf(theirs)];
  return { name, stagecoach, stock, ratio: stagecoach.median / stock.median };
}

export function describeFigures(
  comparisons: readonly Comparison[],
  targets: readonly Target[],
): string {
  const show = ({ median, min, max }: Spread): string =>
    median.toFixed(1) + (min === max ? '' : ` (${min.toFixed(1)}–${max.toFixed(1)})`);
  const rows = comparisons.map(({ name, stagecoach, stock, ratio }) => [
    name,
    show(stagecoach),
    show(stock),
    ratio.toFixed(2),
  ]);
  const verdicts = targets.map(({ name, value, target, met }) => [
    met ? 'met' : 'MISSED',
    name,
    value.toFixed(2),
    `target ${target}`,
  ]);
  return `${table([['', 'Stagecoach', 'Stock binding', 'Ratio'], ...rows])}\n\n${table(verdicts)}`;
}
