import { valuesOf } from '../../shared/tensor-values.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { ignore } from '../../shared/waiting.ts';
import { portsOf } from '../models/part.ts';
import type { Stage } from '../stages/stage.ts';
import type { Route, RunCheck } from './route.ts';
import { SPOT_TOLERANCE, type SpotChecks } from './spot-checks.ts';

/** Rounding can reorder a graph's near ties, as among the boxes that it keeps. So one difference proves nothing. */
const WRONG_IN_A_ROW = 3;

/** How far the worst output is off, as a share of the right one. */
export function runDeviation(claimed: readonly Tensor[], right: readonly Tensor[]): number {
  const deviations = right.map((tensor) => {
    const other = claimed.find(({ name }) => name === tensor.name);
    if (other?.dtype !== tensor.dtype || other.shape.join() !== tensor.shape.join())
      return Infinity;
    const [got, wanted] = [valuesOf(other), valuesOf(tensor)];
    let [error, norm] = [0, 0];
    for (let index = 0; index < wanted.length; index++) {
      const [one, value] = [Number(got[index]), Number(wanted[index])];
      if (!Object.is(one, value)) error += (one - value) ** 2;
      if (Number.isFinite(value)) norm += value ** 2;
    }
    if (Number.isNaN(error)) return Infinity;
    return error === 0 ? 0 : Math.sqrt(error / norm);
  });
  return Math.max(0, ...deviations);
}

/** Has the main route compute some runs of a peer's replica again, before their results are used. */
export class GraphCheck implements RunCheck {
  /** For each stage, how many of its last checks it failed. Until that is 0, every run is checked. */
  private readonly failures = new Map<Stage, number>();
  /** The stages that draw random numbers, as a voice does, and so never give the same twice. */
  private readonly random = new Set<Stage>();

  constructor(
    private readonly main: () => Route | undefined,
    private readonly checks: SpotChecks,
    /** Called when the replica is not to be trusted, whether its peer is dropped or not. */
    private readonly onDoubt: () => void,
  ) {}

  async after(
    stage: Stage,
    inputs: readonly Tensor[],
    outputs: readonly Tensor[],
    signal: AbortSignal,
  ): Promise<readonly Tensor[]> {
    const { checks, failures } = this;
    const main = this.main();
    const isDue = checks.isDue(failures.get(stage) === 0) && !this.random.has(stage);
    if (!isDue || !main || !stage.peer) return outputs;
    const again = (): Promise<Tensor[] | undefined> =>
      runBlocksOf(stage, main, inputs, signal).catch(ignore);
    const right = await again();
    if (!right) return outputs;
    const deviation = runDeviation(outputs, right);
    if (deviation <= SPOT_TOLERANCE) {
      if (failures.get(stage) !== 0) checks.notePassed(stage.peer.id);
      failures.set(stage, 0);
      return outputs;
    }
    if (runDeviation((await again()) ?? right, right) > SPOT_TOLERANCE / 10) {
      this.random.add(stage);
      return right;
    }
    const count = (failures.get(stage) ?? 0) + 1;
    failures.set(stage, count);
    if (count !== WRONG_IN_A_ROW) return right;
    // No peer is dropped on another peer's word.
    if (!main.usesPeers) await checks.convict(stage, deviation, signal);
    this.onDoubt();
    return right;
  }
}

/** Runs a stage's blocks on another route, which may have cut them into several stages. */
async function runBlocksOf(
  { model: { manifest }, part }: Stage,
  route: Route,
  inputs: readonly Tensor[],
  signal: AbortSignal,
): Promise<Tensor[]> {
  const known = new Map(inputs.map((tensor) => [tensor.name, tensor]));
  const knownOf = (ports: readonly { name: string }[]): Tensor[] =>
    ports.flatMap(({ name }) => known.get(name) ?? []);
  for (const stage of route.stages) {
    if (stage.part.start < part.start || stage.part.end > part.end) continue;
    const outputs = await route.run(stage, knownOf(portsOf(manifest, stage.part).inputs), signal);
    for (const tensor of outputs) known.set(tensor.name, tensor);
  }
  return knownOf(portsOf(manifest, part).outputs);
}
