import { describeLanguagePart, WHOLE_GRAPH } from '../../shared/part-names.ts';
import type { ModelSummary, StageStatus } from '../../shared/status.ts';

export interface GraphLayout {
  /** The stages' names from left to right. Each lies one column after the last that feeds it. */
  readonly columns: readonly (readonly string[])[];
  /** Between stages, `input` and `output`. */
  readonly links: readonly { from: string; to: string }[];
}

function layOutStageGraph({ stages, edges }: ModelSummary): GraphLayout {
  const nodeOf = (end: string): string => end.split('.', 1).join('');
  const links = edges.map(({ from, to }) => ({ from: nodeOf(from), to: nodeOf(to) }));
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

/** Any other model is a chain. Until a route has cut it, that is one stage, under the host's name for it. */
export function layOut(model: ModelSummary, loaded: readonly StageStatus[]): GraphLayout {
  if (model.kind === 'stage_graph') return layOutStageGraph(model);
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
