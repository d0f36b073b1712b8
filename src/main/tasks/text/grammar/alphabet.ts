/** Code points, inclusive. */
export type Range = readonly [number, number];

export const LAST_CODE_POINT = 0x10ffff;
export const SURROGATES: Range = [0xd800, 0xdfff];

export function complement(ranges: readonly Range[]): Range[] {
  const gaps: Range[] = [];
  let next = 0;
  for (const [first, last] of ranges.toSorted((a, b) => a[0] - b[0])) {
    if (first > next) gaps.push([next, first - 1]);
    next = Math.max(next, last + 1);
  }
  return next > LAST_CODE_POINT ? gaps : [...gaps, [next, LAST_CODE_POINT]];
}

export function includes(ranges: readonly Range[], character: number): boolean {
  return ranges.some(([first, last]) => character >= first && character <= last);
}

export function codePointsOf(text: string): number[] {
  return Array.from(text, (character) => character.codePointAt(0) ?? 0);
}

/** All characters, in groups that none of some sets tells apart. One sample stands for each group. */
export class Alphabet {
  readonly samples: readonly number[];
  /** Where each run of characters of one group starts, and the group's sample. */
  private readonly starts: number[];
  private readonly runs: number[];

  constructor(sets: readonly (readonly Range[])[]) {
    const told = [...sets, [SURROGATES]];
    const cuts = new Set([0, ...told.flat().flatMap(([first, last]) => [first, last + 1])]);
    cuts.delete(LAST_CODE_POINT + 1);
    this.starts = [...cuts].sort((a, b) => a - b);
    const groups = this.starts.map(() => '');
    for (const [index, ranges] of told.entries())
      for (const [first, last] of ranges)
        for (let run = this.runOf(first), end = this.runOf(last); run <= end; run++)
          groups[run] = `${groups[run]} ${index}`;
    const samples = new Map<string, number>();
    this.runs = groups.map((group, run) => {
      const sample = samples.get(group) ?? this.starts[run] ?? 0;
      samples.set(group, sample);
      return sample;
    });
    this.samples = [...samples.values()].filter((sample) => sample !== SURROGATES[0]);
  }

  sampleOf(character: number): number {
    return this.runs[this.runOf(character)] ?? character;
  }

  samplesIn([first, last]: Range): number[] {
    return first > last
      ? []
      : [...new Set(this.runs.slice(this.runOf(first), this.runOf(last) + 1))];
  }

  private runOf(character: number): number {
    let [low, high] = [0, this.starts.length - 1];
    while (low < high) {
      const middle = (low + high + 1) >> 1;
      if ((this.starts[middle] ?? 0) <= character) low = middle;
      else high = middle - 1;
    }
    return low;
  }
}
