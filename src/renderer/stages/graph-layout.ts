import type { ModelSummary } from '../../shared/status.ts';

export interface GraphLayout {
  /** From the input to the output. A node lies one row below the lowest that feeds it. */
  readonly rows: readonly (readonly string[])[];
  readonly links: readonly { from: string; to: string }[];
}

export function layOut({ stages, edges }: ModelSummary): GraphLayout {
  const nodeOf = (end: string): string => end.split('.', 1).join('');
  const links = edges.map(({ from, to }) => ({ from: nodeOf(from), to: nodeOf(to) }));
  const rows = [['input']];
  let waiting = stages.map(({ name }) => name);
  while (waiting.length > 0) {
    const isFed = (stage: string): boolean =>
      links.every(({ from, to }) => to !== stage || !waiting.includes(from));
    // Import refuses cycles, so some stage is always fed.
    const row = waiting.filter(isFed);
    rows.push(row);
    waiting = waiting.filter((stage) => !row.includes(stage));
  }
  return { rows: [...rows, ['output']], links };
}
