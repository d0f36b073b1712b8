import type { TensorInfo } from '../../../shared/tensor.ts';
import type { Edge } from '../manifest.ts';
import { canFeed, type StagePorts } from '../wiring.ts';

interface End {
  readonly stage: string;
  readonly port: TensorInfo;
}

const endName = ({ stage, port }: End): string => `${stage}.${port.name}`;

/** Whether two shapes agree in a size that says something: free sizes and 1 fit nearly anything. */
function shareASize(from: TensorInfo, to: TensorInfo): boolean {
  return (
    from.shape?.some(
      (size, axis) => typeof size === 'number' && size > 1 && size === to.shape?.[axis],
    ) ?? false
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
  const sources = new Map<End, End>();
  const isUsed = (output: End): boolean => [...sources.values()].includes(output);
  const dependsOn = (stage: string, other: string): boolean =>
    stage === other ||
    [...sources].some(([input, output]) => input.stage === stage && dependsOn(output.stage, other));

  const rules = [
    (output: End, input: End): boolean => output.port.name === input.port.name,
    (output: End, input: End): boolean => !isUsed(output) && shareASize(output.port, input.port),
  ];
  for (const matches of rules) {
    for (const input of inputs.filter((candidate) => !sources.has(candidate))) {
      const [only, ...others] = outputs.filter(
        (output) =>
          canFeed(output.port, input.port) &&
          matches(output, input) &&
          !dependsOn(output.stage, input.stage),
      );
      if (only && others.length === 0) sources.set(input, only);
    }
  }

  const unfed = inputs.filter((input) => !sources.has(input));
  const unused = outputs.filter((output) => !isUsed(output));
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
