import { makeFeed } from '../shared/decoder/feeds.ts';
import type { DecoderLayout } from '../shared/decoder/layout.ts';
import type { Score, Step, StepResult } from '../shared/decoder/step.ts';
import { StagecoachError } from '../shared/errors.ts';
import { at } from '../shared/lists.ts';
import type { SequenceCalls } from '../shared/protocol/stage-calls.ts';
import { tensorOf } from '../shared/tensor-values.ts';
import { elementCount, findTensor, tokensOf, type Tensor } from '../shared/tensor.ts';
import { firstOf, logitRowsOf, readHead } from './head.ts';
import { samplingAfter } from './sampler.ts';
import { Slots, type Sequence } from './slots.ts';
import type { Cache } from './state/state.ts';

interface Job {
  readonly step: Step;
  readonly sequence: Sequence;
}

/** A further row costs a fifth of a run, so a batch runs over this many slots that have no step. */
const MOST_IDLE_ROWS = 3;

/** One stage of a language model: its sequences, their slots, and their steps. Calls take turns. */
export class Decoder implements SequenceCalls {
  private readonly slots: Slots;
  /** A graph of fixed shapes gives the logits of its last token alone, and so do some exports. */
  private givesOneRow: boolean;

  constructor(
    private readonly layout: DecoderLayout,
    private readonly cache: Cache,
  ) {
    this.slots = new Slots(layout.slots, (slot) => cache.forget(slot));
    this.givesOneRow = layout.fixed !== undefined;
  }

  claim(name: string): Promise<number> {
    return new Promise((resolve) => resolve(this.slots.claim(name).length));
  }

  release(name: string, keeps = false): Promise<void> {
    this.slots.release(name, keeps);
    return Promise.resolve();
  }

  async step(steps: readonly Step[], epoch: number, signal?: AbortSignal): Promise<StepResult[]> {
    const jobs = steps.map((step) => ({ step, sequence: this.sequenceFor(step, epoch) }));
    if (new Set(jobs.map(({ sequence }) => sequence)).size < jobs.length) {
      throw invalidStep('A batch names a sequence twice.');
    }
    if (jobs.length === 1 && at(steps, 0).onward)
      return [await this.runOn(at(jobs, 0), epoch, signal)];
    const results: StepResult[] = [];
    for (const group of this.groupIntoRuns(jobs)) {
      const groupResults = await this.runTogether(group, epoch, signal);
      group.forEach((job, row) => {
        if (jobs.includes(job)) results[jobs.indexOf(job)] = at(groupResults, row);
      });
    }
    return results;
  }

  private sequenceFor(
    { sequence: name, position, length, scoring, guesses, onward }: Step,
    epoch: number,
  ): Sequence {
    const sequence = this.slots.activeOne(name);
    if (!sequence) throw invalidStep(`The sequence "${name}" has no slot.`);
    if (epoch < sequence.epoch) {
      const message = `The step is of epoch ${epoch}; its sequence is at ${sequence.epoch}.`;
      throw new StagecoachError('stale_epoch', message, 'Drop the step.');
    }
    // A stage without a cache may be skipped, as the head is by most chunks of a prompt.
    if (position > sequence.length && this.layout.caches.length > 0) {
      throw invalidStep(`A step starts at ${position}; its sequence ends at ${sequence.length}.`);
    }
    if (scoring && scoring.targets.length > length) {
      throw invalidStep(`A step of ${length} tokens has ${scoring.targets.length} targets.`);
    }
    if (guesses && (guesses.length >= length || scoring)) {
      throw invalidStep('Guesses follow at least one token, in a step without scoring.');
    }
    if (onward && (guesses ?? scoring)) throw invalidStep('A step that goes on only samples.');
    if (position + length > this.layout.context) {
      throw new StagecoachError(
        'context_exceeded',
        `A step ends at token ${position + length}; the stage holds ${this.layout.context}.`,
        'Shorten the text, or raise --context.',
      );
    }
    return sequence;
  }

  /** One-token steps of nearby slots share a run. Fused attention takes longer ones only alone. */
  private groupIntoRuns(jobs: readonly Job[]): Job[][] {
    const batches = this.layout.batches && !this.layout.fixed && !this.layout.cache_on_device;
    const groups: Job[][] = [];
    for (const job of jobs.toSorted((a, b) => a.sequence.slot - b.sequence.slot)) {
      const group = groups.at(-1);
      const last = group?.at(-1);
      const joins = batches && last?.step.length === 1 && job.step.length === 1;
      const between = joins ? this.idleRows(last, job) : undefined;
      if (group && between) group.push(...between, job);
      else groups.push([job]);
    }
    return groups;
  }

  /** Rows for the slots between two jobs. Each writes after its slot's last token, and is forgotten. */
  private idleRows(before: Job, after: Job): Job[] | undefined {
    const { caches, context } = this.layout;
    if (caches.length === 0) return [];
    const { sequence, tensors } = before.step;
    const rows: Job[] = [];
    for (let slot = before.sequence.slot + 1; slot < after.sequence.slot; slot++) {
      const position = this.slots.holderOf(slot)?.length ?? 0;
      if (position >= context || rows.length === MOST_IDLE_ROWS) return undefined;
      const step = { sequence, position, length: 1, tensors };
      rows.push({ step, sequence: { slot, length: position, epoch: 0 } });
    }
    return rows;
  }

  private async runTogether(
    jobs: readonly Job[],
    epoch: number,
    signal?: AbortSignal,
  ): Promise<StepResult[]> {
    const { inputs, outputs, feeds, logits } = this.layout;
    const { length } = at(jobs, 0).step;
    const logitRows = logits ? logitRowsOf(at(jobs, 0).step) : 1;
    if (logitRows > 1 && this.givesOneRow)
      return [await this.runByToken(at(jobs, 0), epoch, signal)];
    const rows = jobs.map(({ step, sequence }) => ({
      slot: sequence.slot,
      position: step.position,
      length,
    }));
    const positions = rows.map(({ position }) => position);
    const tensors = [
      ...inputs.map((name) => stack(jobs.map(({ step }) => findTensor(step.tensors, name)))),
      ...feeds.map((feed) => makeFeed(feed, positions, length, logitRows)),
    ];
    // A run that fails may have overwritten what follows the position, but nothing before it.
    for (const { step, sequence } of jobs)
      Object.assign(sequence, { length: step.position, epoch });
    const produced = await this.cache.run(rows, tensors, signal);
    if (logits && logitRows > 1 && rowsOf(findTensor(produced, logits)) < logitRows) {
      this.givesOneRow = true;
      return this.runTogether(jobs, epoch, signal);
    }
    return jobs.map(({ step, sequence }, row) => {
      sequence.length += length;
      const own = produced.map((tensor) => rowOf(tensor, row, jobs.length));
      const carried = outputs.map((name) => findTensor(own, name));
      if (!logits) return { token: null, tensors: carried };
      const result = readHead(step, own, logits);
      return { ...result, tensors: [...carried, ...result.tensors] };
    });
  }

  private async runOn(job: Job, epoch: number, signal?: AbortSignal): Promise<StepResult> {
    const { inputs, context } = this.layout;
    const { sequence, step: first } = job;
    const { draws = [], ends = [], ms = 0 } = first.onward ?? {};
    const { name, dtype } = findTensor(first.tensors, at(inputs, 0));
    const untilMs = performance.now() + ms;
    const earlier: number[] = [];
    for (let step = first; ;) {
      const result = at(await this.runTogether([{ step, sequence }], epoch, signal), 0);
      const { token } = result;
      const draw = draws[earlier.length];
      const isOver = performance.now() >= untilMs || sequence.length >= context;
      if (isOver || token === null || draw === undefined || !step.sampling || ends.includes(token))
        return { ...result, earlier };
      earlier.push(token);
      step = {
        ...{ sequence: step.sequence, position: sequence.length, length: 1 },
        sampling: samplingAfter(step.sampling, { token, penalty: 0, draw }),
        tensors: [tensorOf(name, dtype, [1, 1], [token])],
      };
    }
  }

  private async runByToken(
    { step, sequence }: Job,
    epoch: number,
    signal?: AbortSignal,
  ): Promise<StepResult> {
    const scores: Score[] = [];
    const { guesses = [] } = step;
    let { sampling } = step;
    for (let index = 0; ; index++) {
      const accepted = index - (step.length - 1 - guesses.length);
      const single: Step = {
        ...step,
        position: step.position + index,
        length: 1,
        sampling: accepted >= 0 ? sampling : undefined,
        guesses: undefined,
        scoring: step.scoring && {
          ...step.scoring,
          targets: step.scoring.targets.slice(index, index + 1),
        },
        tensors: step.tensors.map((tensor) =>
          this.layout.inputs.includes(tensor.name) ? tokensOf(tensor, index, 1) : tensor,
        ),
      };
      const result = at(await this.runTogether([{ step: single, sequence }], epoch, signal), 0);
      scores.push(...(result.scores ?? []));
      if (accepted < 0) continue;
      const guess = guesses[accepted];
      if (!sampling || result.token !== guess?.token)
        return { ...result, scores, earlier: step.guesses && firstOf(guesses, accepted) };
      sampling = samplingAfter(sampling, guess);
    }
  }
}

export function invalidStep(message: string): StagecoachError {
  return new StagecoachError('invalid_request', message, 'See docs/protocol.md.');
}

function stack(rows: readonly Tensor[]): Tensor {
  const first = at(rows, 0);
  if (rows.length === 1) return first;
  if (rows.some(({ dtype, data }) => dtype !== first.dtype || data.length !== first.data.length)) {
    throw invalidStep(`The steps of a batch differ in the size of "${first.name}".`);
  }
  const data = new Uint8Array(first.data.length * rows.length);
  rows.forEach((row, index) => data.set(row.data, index * first.data.length));
  return { ...first, shape: [rows.length, ...first.shape.slice(1)], data };
}

function rowsOf({ shape }: Tensor): number {
  return elementCount(shape.slice(0, -1));
}

function rowOf(tensor: Tensor, row: number, rows: number): Tensor {
  if (rows === 1) return tensor;
  const rowBytes = tensor.data.length / rows;
  const data = tensor.data.subarray(row * rowBytes, (row + 1) * rowBytes);
  return { ...tensor, shape: [1, ...tensor.shape.slice(1)], data };
}
