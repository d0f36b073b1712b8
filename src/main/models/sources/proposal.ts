import path from 'node:path';
import { readModelFile } from '../../../shared/onnx/model-file.ts';
import type { TensorInfo } from '../../../shared/tensor.ts';
import type { Edge } from '../manifest.ts';
import { portsOfGraph } from '../ports.ts';
import { canFeed, invalidManifest, type StagePorts } from '../wiring.ts';
import type { Job } from './job.ts';
import { MAX_STAGES } from './stage-graph.ts';

/** Each input is compared with each output. */
const MAX_PORTS = 4096;
const TOO_MANY_REMEDY = 'Write a stagecoach.json, or add one graph alone.';

interface End {
  readonly stage: string;
  readonly port: TensorInfo;
}

const endName = ({ stage, port }: End): string => `${stage}.${port.name}`;

/** Whether two shapes agree in a size that says something: free sizes and 1 fit nearly anything. */
function shareASize({ shape }: TensorInfo, to: TensorInfo): boolean {
  return (shape ?? []).some(
    (size, axis) => typeof size === 'number' && size > 1 && size === to.shape?.[axis],
  );
}

/**
 * Guesses how graphs connect: first by equal names, then by a type and shape that only one output
 * has. What is left over becomes the whole graph's own inputs and outputs.
 */
export function proposeEdges(stages: readonly StagePorts[]): Edge[] {
  const endsOf = (side: 'inputs' | 'outputs'): End[] =>
    stages.flatMap((stage) =>
      stage[side].filter(({ optional }) => !optional).map((port) => ({ stage: stage.name, port })),
    );
  const [inputs, outputs] = [endsOf('inputs'), endsOf('outputs')];
  if (inputs.length + outputs.length > MAX_PORTS) {
    throw invalidManifest(
      `its graphs have ${inputs.length + outputs.length} inputs and outputs, and edges are proposed for up to ${MAX_PORTS}`,
      TOO_MANY_REMEDY,
    );
  }
  const sources = new Map<End, End>();
  const used = new Set<End>();
  // For each stage: itself, and all that it depends on.
  const upstream = new Map(stages.map(({ name }) => [name, new Set([name])]));
  const connect = (output: End, input: End): void => {
    sources.set(input, output);
    used.add(output);
    for (const reached of upstream.values()) {
      if (reached.has(input.stage))
        upstream.get(output.stage)?.forEach((name) => reached.add(name));
    }
  };

  const rules = [
    (output: End, input: End): boolean => output.port.name === input.port.name,
    (output: End, input: End): boolean => !used.has(output) && shareASize(output.port, input.port),
  ];
  for (const matches of rules) {
    for (const input of inputs.filter((candidate) => !sources.has(candidate))) {
      const [only, ...others] = outputs.filter(
        (output) =>
          canFeed(output.port, input.port) &&
          matches(output, input) &&
          !upstream.get(output.stage)?.has(input.stage),
      );
      if (only && others.length === 0) connect(only, input);
    }
  }

  const unfed = inputs.filter((input) => !sources.has(input));
  const unused = outputs.filter((output) => !used.has(output));
  const ownName = (end: End, clashes: (other: End) => boolean, among: readonly End[]): string =>
    among.some((other) => other !== end && other.port.name === end.port.name && clashes(other))
      ? `${end.stage}_${end.port.name}`
      : end.port.name;
  return [
    ...unfed.map((end) => ({
      from: `input.${ownName(end, ({ port }) => !canFeed(port, end.port), unfed)}`,
      to: endName(end),
    })),
    ...[...sources].map(([input, output]) => ({ from: endName(output), to: endName(input) })),
    ...unused.map((end) => ({
      from: endName(end),
      to: `output.${ownName(end, () => true, unused)}`,
    })),
  ];
}

/** Writes the manifest that would join graphs by their matching tensors. Paths are relative to `file`. */
export async function proposeStageGraph(
  { files }: Job,
  file: string,
  graphs: readonly string[],
  name: string,
): Promise<object> {
  if (graphs.length > MAX_STAGES) {
    throw invalidManifest(
      `it would have ${graphs.length} stages, and the limit is ${MAX_STAGES}`,
      TOO_MANY_REMEDY,
    );
  }
  const stages: (StagePorts & { graph: string })[] = [];
  for (const graph of graphs) {
    const { dir, name: fileStem } = path.posix.parse(graph);
    const stem = (
      fileStem === 'model' && dir !== '' ? path.posix.basename(dir) : fileStem
    ).replaceAll('.', '_');
    const isTaken = ['input', 'output', ...stages.map((stage) => stage.name)].includes(stem);
    stages.push({
      name: isTaken ? `${stem}_${stages.length + 1}` : stem,
      graph: path.posix.relative(path.posix.dirname(`/${file}`), `/${graph}`),
      ...portsOfGraph(readModelFile(await files.open(graph), graph)),
    });
  }
  const entries = stages.map((stage) => [stage.name, { graph: stage.graph }] as const);
  return { version: 1, name, stages: Object.fromEntries(entries), edges: proposeEdges(stages) };
}
