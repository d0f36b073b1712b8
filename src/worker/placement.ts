import { z } from 'zod';
import { sum } from '../shared/lists.ts';
import { stringAt } from './runtime/library.ts';
import type { Session } from './runtime/session.ts';

const counts = z.record(z.string(), z.int());

/** Where a graph's nodes went. */
export const placementSchema = z.object({
  node_counts: counts,
  fallback_ops: counts,
  total_nodes: z.int(),
  target_nodes: z.int(),
  fraction_on_target: z.number().nullable(),
  weight_fraction_on_target: z.number().nullable(),
  weight_bytes: z.number(),
});
export type Placement = z.infer<typeof placementSchema>;

/** The bytes of weights that each node reads, by the node's name. */
export type NodeWeights = ReadonlyMap<string, number>;

/** Optimisers rename nodes. If less than this share of the weights is traced, we report none. */
const LEAST_TRACED = 0.8;

interface AssignedNode {
  readonly provider: string;
  readonly name: string;
  readonly operator: string;
}

/** Which provider took each node, by the runtime's own account. */
function assignmentOf({ runtime, pointer }: Session): AssignedNode[] {
  return runtime.getList('Session_GetEpGraphAssignmentInfo', pointer).items.flatMap((part) => {
    const provider = stringAt(runtime.get('EpAssignedSubgraph_GetEpName', part));
    return runtime.getList('EpAssignedSubgraph_GetNodes', part).items.map((node) => ({
      provider,
      name: stringAt(runtime.get('EpAssignedNode_GetName', node)),
      operator: stringAt(runtime.get('EpAssignedNode_GetOperatorType', node)),
    }));
  });
}

function tally(names: readonly string[]): Record<string, number> {
  const totals = new Map<string, number>();
  for (const name of names) totals.set(name, (totals.get(name) ?? 0) + 1);
  return Object.fromEntries(totals);
}

export function placementOf(session: Session, target: string, weights?: NodeWeights): Placement {
  const nodes = assignmentOf(session);
  const taken = nodes.filter(({ provider }) => provider === target);
  const left = nodes.filter(({ provider }) => provider !== target);
  const ofNothing = target === 'CPUExecutionProvider' ? 1 : null;
  return {
    node_counts: tally(nodes.map(({ provider }) => provider)),
    fallback_ops: tally(left.map(({ operator }) => operator)),
    total_nodes: nodes.length,
    target_nodes: taken.length,
    fraction_on_target: nodes.length > 0 ? taken.length / nodes.length : ofNothing,
    weight_fraction_on_target: weights ? weightFraction(taken, left, weights) : ofNothing,
    weight_bytes: sum(weights?.values() ?? []),
  };
}

const shareOf = (placement: Placement): number =>
  placement.weight_fraction_on_target ?? placement.fraction_on_target ?? 0;

/** The placement of a stage's segments together. Of each segment's graphs, the worst one counts. */
export function joinPlacements(
  segments: readonly (readonly Placement[])[],
): Omit<Placement, 'weight_bytes'> {
  const worst = segments.flatMap((graphs) =>
    graphs.toSorted((a, b) => shareOf(a) - shareOf(b)).slice(0, 1),
  );
  const added = (key: 'node_counts' | 'fallback_ops'): Record<string, number> => {
    const totals = new Map<string, number>();
    for (const [name, count] of worst.flatMap((one) => Object.entries(one[key])))
      totals.set(name, (totals.get(name) ?? 0) + count);
    return Object.fromEntries(totals);
  };
  const mean = (
    key: 'fraction_on_target' | 'weight_fraction_on_target',
    size: 'total_nodes' | 'weight_bytes',
  ): number | null => {
    const counted = worst.filter((one) => one[size] > 0);
    if (counted.length < 2) return (counted[0] ?? worst[0])?.[key] ?? null;
    if (counted.some((one) => one[key] === null)) return null;
    const onTarget = sum(counted.map((one) => (one[key] ?? 0) * one[size]));
    return onTarget / sum(counted.map((one) => one[size]));
  };
  return {
    node_counts: added('node_counts'),
    fallback_ops: added('fallback_ops'),
    total_nodes: sum(worst.map((one) => one.total_nodes)),
    target_nodes: sum(worst.map((one) => one.target_nodes)),
    fraction_on_target: mean('fraction_on_target', 'total_nodes'),
    weight_fraction_on_target: mean('weight_fraction_on_target', 'weight_bytes'),
  };
}

function weightFraction(
  taken: readonly AssignedNode[],
  left: readonly AssignedNode[],
  weights: NodeWeights,
): number | null {
  // A fusion names its node after one of the old ones, as "NAME/MatMulAddFusion", and a convolution
  // whose layout was changed for the device is "NAME_token_7".
  const original = (name: string): string => {
    const [, shorter = name] = /^(.*)(?:_token_\d+|\/[^/]*)$/s.exec(name) ?? [];
    return weights.has(name) || shorter === name ? name : original(shorter);
  };
  const bytesOf = (nodes: readonly AssignedNode[]): number =>
    sum(
      [...new Set(nodes.map(({ name }) => original(name)))].map((name) => weights.get(name) ?? 0),
    );
  const [on, off] = [bytesOf(taken), bytesOf(left)];
  return on + off > 0 && on + off >= LEAST_TRACED * sum(weights.values()) ? on / (on + off) : null;
}
