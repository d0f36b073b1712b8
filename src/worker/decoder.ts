import type { StateRange } from '../shared/decoder/hand-over.ts';
import type { DecoderLayout } from '../shared/decoder/layout.ts';
import { ENCODED, isKv, isStatic, PREFILL_CHUNK_TOKENS } from '../shared/decoder/state.ts';
import { invalidStep, type Score, type Step, type StepResult } from '../shared/decoder/step.ts';
import { StagecoachError } from '../shared/errors.ts';
import { at, sum } from '../shared/lists.ts';
import type { SequenceCalls } from '../shared/protocol/stage-calls.ts';
import { tensorOf } from '../shared/tensor-values.ts';
import { elementCount, findTensor, tokensOf, type Tensor } from '../shared/tensor.ts';
import { packed, stacked } from './batch.ts';
import { firstOf, logitRowsOf, needsHead, readHead } from './head.ts';
import { pictureInputs } from './pictures.ts';
import { samplingAfter, type Shortlist } from './sampler.ts';
import { Slots, type Sequence } from './slots.ts';
import type { Allocate, RunRows, State } from './state/state.ts';

interface SlotStep {
  readonly step: Step;
  readonly sequence: Sequence;
  readonly isPadding?: boolean;
}

type HandedState = State & Required<Pick<State, 'read' | 'write'>>;

/** An extra row costs a fifth of a run, so a batch pads over at most this many slots that have no step. */
const MOST_PADDING_ROWS = 3;

/** One stage of a language model: its sequences, their slots, and their steps. Calls take turns. */
export class Decoder implements SequenceCalls {
  private readonly slots: Slots;
  /** A graph of fixed shapes gives the logits of its last token alone, and so do some exports. */
  private givesOneRow: boolean;

  constructor(
    private readonly layout: DecoderLayout,
    private readonly states: readonly State[],
    private readonly runRows: RunRows,
    private readonly shortlist?: Shortlist,
  ) {
    this.slots = new Slots(layout.slots, (slot) => states.forEach((state) => state.forget?.(slot)));
    this.givesOneRow = layout.fixed !== undefined || layout.pipeline !== undefined;
  }

  claim(name: string, position = Infinity): Promise<number> {
    return new Promise((resolve) => {
      const sequence = this.slots.claim(name);
      // What follows is discarded now, or a row that pads a batch could move a window past the answer.
      sequence.length = this.reach(sequence, position);
      for (const state of this.states) state.rewind?.(sequence.slot, sequence.length);
      resolve(sequence.length);
    });
  }

  release(name: string, keeps = false): Promise<void> {
    this.slots.release(name, keeps);
    return Promise.resolve();
  }

  async step(steps: readonly Step[], epoch: number, signal?: AbortSignal): Promise<StepResult[]> {
    if (!this.layout.pictures && steps.some(({ picture, lag }) => picture ?? lag)) {
      const message =
        "A conversation with pictures runs only on the CPU, in Stagecoach's own workers.";
      throw new StagecoachError(
        'no_runnable_device',
        message,
        'Allow the CPU with --device, take away its pins, and leave out --worker.',
      );
    }
    const batch = steps.map((step) => ({ step, sequence: this.sequenceFor(step, epoch) }));
    if (new Set(batch.map(({ sequence }) => sequence)).size < batch.length) {
      throw invalidStep('A batch names a sequence twice.');
    }
    for (const next of batch) {
      next.sequence.epoch = epoch;
      this.begin(next);
      const hasStatic = this.layout.paged_static ?? this.layout.state.some(isStatic);
      if (hasStatic && next.step.position === 0) await this.fillStatic(next, signal);
    }
    return steps.every(({ multiStep }) => multiStep)
      ? this.runMultiStep(batch, signal)
      : this.runBatch(batch, signal);
  }

  readState(range: StateRange): Promise<Tensor[]> {
    return this.readStateInto(range, (bytes) => new Uint8Array(bytes));
  }

  async readStateInto(range: StateRange, allocate: Allocate): Promise<Tensor[]> {
    const { position, length } = range;
    const { slot } = this.holderOf(range, position + length);
    const tensors: Tensor[] = [];
    for (const state of this.statesIn(range))
      tensors.push(...(await state.read({ slot, position, length }, allocate)));
    return tensors;
  }

  async writeState(range: StateRange, tensors: readonly Tensor[]): Promise<void> {
    const { position, length } = range;
    const sequence = this.holderOf(range, position);
    const { slot } = sequence;
    const states = this.statesIn(range);
    // Recurrent state is replaced whole, so it need not reach the position.
    const isReached = (state: State): boolean =>
      state.isRecurrent ?? (state.reach?.(slot, position) ?? position) === position;
    if (!states.every(isReached) || position + length > this.layout.context)
      throw invalidStep(`The sequence can't take ${length} tokens at ${position}.`);
    this.begin({ step: { ...range, tensors }, sequence });
    for (const state of states) await state.write({ slot, position, length }, tensors);
    sequence.length += length;
  }

  /** The sequence that a range belongs to, which must have at least so many tokens. */
  private holderOf({ sequence: name }: StateRange, tokens: number): Sequence {
    const sequence = this.slots.activeOne(name);
    if (!sequence) throw invalidStep(`The sequence "${name}" has no slot.`);
    if (sequence.length >= tokens) return sequence;
    throw invalidStep(`The sequence ends at ${sequence.length}, before token ${tokens}.`);
  }

  private statesIn({ recurrent }: StateRange): HandedState[] {
    if (!this.states.every(isHandedOver))
      throw invalidStep('This stage has state that is not handed over.');
    return this.states.filter(({ isRecurrent }) => !isRecurrent || recurrent);
  }

  /** A graph computes static state in a run of its own, which needs some token to run on. */
  private async fillStatic({ step, sequence }: SlotStep, signal?: AbortSignal): Promise<void> {
    const encoded = step.tensors.find(({ name }) => name === ENCODED);
    // Otherwise the step would attend to the recording that the slot held before.
    if (!encoded) throw invalidStep(`A step at position 0 must bring "${ENCODED}".`);
    const tensors = this.layout.inputs.map((name) =>
      tokensOf(findTensor(step.tensors, name), 0, 1),
    );
    const first = { position: 0, length: 1 };
    const join = this.layout.packs ? packed : stacked;
    const { inputs } = join(this.layout, [{ ...first, sequence: step.sequence, tensors }]);
    await this.runRows([{ ...first, slot: sequence.slot, encoded }], inputs, signal);
  }

  private async runBatch(batch: readonly SlotStep[], signal?: AbortSignal): Promise<StepResult[]> {
    const results: StepResult[] = [];
    for (const group of this.groupIntoRuns(batch)) {
      const groupResults = await this.runTogether(group, signal);
      group.forEach((next, row) => {
        if (batch.includes(next)) results[batch.indexOf(next)] = at(groupResults, row);
      });
    }
    return results;
  }

  /** The latest position, at or before this one, from which every kind of state can go on. */
  private reach(sequence: Sequence, position: number): number {
    const { slot, length } = sequence;
    const reaches = this.states.map((state) => state.reach?.(slot, position) ?? position);
    const least = Math.min(position, length, ...reaches);
    return least === position ? position : this.reach(sequence, least);
  }

  /** A step that fails may overwrite what follows its position, but nothing before it. */
  private begin({ step: { position, length, snapshot, adapter }, sequence }: SlotStep): void {
    sequence.length = position;
    sequence.adapter = adapter;
    for (const state of this.states) state.beginStep?.(sequence.slot, position, snapshot, length);
  }

  private sequenceFor(
    { sequence: name, position, length, scoring, draft, multiStep, adapter }: Step,
    epoch: number,
  ): Sequence {
    const sequence = this.slots.activeOne(name);
    if (!sequence) throw invalidStep(`The sequence "${name}" has no slot.`);
    if (epoch < sequence.epoch) {
      const message = `The step is of epoch ${epoch}; its sequence is at ${sequence.epoch}.`;
      throw new StagecoachError('stale_epoch', message, 'Drop the step.');
    }
    // A stage without state may be skipped, as the head is by most chunks of a prompt.
    const reach = this.states.length > 0 ? this.reach(sequence, position) : position;
    if (position > reach) {
      const limit = position > sequence.length ? 'ends at' : 'can go back only to';
      throw invalidStep(`A step starts at ${position}; its sequence ${limit} ${reach}.`);
    }
    if (position > 0 && this.states.length > 0 && adapter !== sequence.adapter)
      throw invalidStep('A step has another adapter than the tokens before it.');
    if (scoring && scoring.targets.length > length) {
      throw invalidStep(`A step of ${length} tokens has ${scoring.targets.length} targets.`);
    }
    if (draft && (draft.length >= length || scoring)) {
      throw invalidStep('A draft follows at least one token, in a step without scoring.');
    }
    if (multiStep && (draft ?? scoring)) throw invalidStep('Multi-step decoding only samples.');
    if (position + length > this.layout.context) {
      throw new StagecoachError(
        'context_exceeded',
        `A step ends at token ${position + length}; the stage holds ${this.layout.context}.`,
        'Shorten the text, or raise --context.',
      );
    }
    return sequence;
  }

  /** With the runtime's attention, only one-token steps of nearby slots share a run. With ours, any do. */
  private groupIntoRuns(batch: readonly SlotStep[]): SlotStep[][] {
    const batches = this.layout.batches && !this.layout.fixed && !this.layout.cache_on_device;
    const groups: SlotStep[][] = [];
    for (const next of batch.toSorted((a, b) => a.sequence.slot - b.sequence.slot)) {
      const group = groups.at(-1);
      const last = group?.at(-1);
      const joins = this.layout.packs
        ? last &&
          sum([...(group ?? []), next].map(({ step }) => step.length)) <= PREFILL_CHUNK_TOKENS
        : batches && last?.step.length === 1 && next.step.length === 1;
      const isText = !last?.step.picture && !next.step.picture;
      const between = last && joins && isText ? this.paddingRows(last, next) : undefined;
      if (group && between) group.push(...between, next);
      else groups.push([next]);
    }
    return groups;
  }

  /**
   * The keys and values of a batch lie side by side, so the slots between two steps need rows too. Such
   * a row writes after its slot's last token, where the next real step writes again.
   */
  private paddingRows(before: SlotStep, after: SlotStep): SlotStep[] | undefined {
    const { state, context } = this.layout;
    const hasGap = after.sequence.slot > before.sequence.slot + 1;
    // Static state lies side by side too, and reading a slot's is half of what its step costs.
    if (hasGap && state.some(isStatic)) return undefined;
    if (!state.some(isKv)) return [];
    const { sequence, tensors } = before.step;
    const rows: SlotStep[] = [];
    for (let slot = before.sequence.slot + 1; slot < after.sequence.slot; slot++) {
      const position = this.slots.holderOf(slot)?.length ?? 0;
      if (position >= context || rows.length === MOST_PADDING_ROWS) return undefined;
      const step = { sequence, position, length: 1, tensors };
      rows.push({ step, sequence: { slot, length: position, epoch: 0 }, isPadding: true });
    }
    return rows;
  }

  private async runTogether(
    batch: readonly SlotStep[],
    signal?: AbortSignal,
  ): Promise<StepResult[]> {
    const { outputs, logits, packs, pictures } = this.layout;
    const logitRows = logits && !packs ? logitRowsOf(at(batch, 0).step) : 1;
    if (logitRows > 1 && this.givesOneRow) return [await this.runByToken(at(batch, 0), signal)];
    const rows = batch.map(({ step, sequence: { slot }, isPadding }) => {
      const { position, length, adapter, long, room } = step;
      const needsLogits = needsHead(step);
      return { slot, position, length, isPadding, adapter, long, room, needsLogits };
    });
    const steps = batch.map(({ step }) => step);
    const together = (packs ? packed : stacked)(this.layout, steps);
    const inputs = pictures
      ? [...together.inputs, ...pictureInputs(pictures, steps, packs ?? false)]
      : together.inputs;
    const produced = await this.runRows(rows, inputs, signal);
    if (logits && logitRows > 1 && rowsOf(findTensor(produced, logits)) < logitRows) {
      this.givesOneRow = true;
      this.begin(at(batch, 0));
      return this.runTogether(batch, signal);
    }
    return batch.map(({ step, sequence }, index) => {
      sequence.length += step.length;
      const own = produced.map((tensor) => together.shareOf(tensor, index));
      const carried = outputs.map((name) => findTensor(own, name));
      if (!logits || !needsHead(step)) return { token: null, tensors: carried };
      const result = readHead(step, own, logits, this.shortlist);
      return { ...result, tensors: [...carried, ...result.tensors] };
    });
  }

  /** Feeds the chosen tokens back, for as long as every sequence of the batch can go on. */
  private async runMultiStep(
    first: readonly SlotStep[],
    signal?: AbortSignal,
  ): Promise<StepResult[]> {
    const untilMs =
      performance.now() + Math.min(...first.map(({ step }) => step.multiStep?.ms ?? 0));
    const earlier = first.map((): number[] => []);
    const scores = first.map((): Score[] => []);
    for (let batch = first; ;) {
      const results = await this.runBatch(batch, signal);
      results.forEach((result, row) => at(scores, row).push(...(result.scores ?? [])));
      const next = batch.flatMap((done, row) => this.stepAfter(done, at(results, row).token) ?? []);
      if (next.length < batch.length || performance.now() >= untilMs)
        return results.map((result, row) => ({
          ...result,
          earlier: at(earlier, row),
          scores: result.scores && at(scores, row),
        }));
      next.forEach(({ token }, row) => at(earlier, row).push(token));
      batch = next;
    }
  }

  /** The step that feeds a chosen token back. Undefined if the host must see that token first. */
  private stepAfter(
    { step, sequence }: SlotStep,
    token: number | null,
  ): (SlotStep & { token: number }) | undefined {
    const { sampling, multiStep } = step;
    const [draw, ...draws] = multiStep?.draws ?? [];
    if (!sampling || !multiStep || token === null || draw === undefined) return undefined;
    if (multiStep.ends.includes(token) || sequence.length >= this.layout.context) return undefined;
    const { name, dtype } = findTensor(step.tensors, at(this.layout.inputs, 0));
    const next = {
      ...{ sequence: step.sequence, position: sequence.length, length: 1, adapter: step.adapter },
      long: step.long,
      lag: step.lag,
      sampling: samplingAfter(sampling, { token, penalty: 0, draw }),
      multiStep: { ...multiStep, draws },
      tensors: [tensorOf(name, dtype, [1, 1], [token])],
    };
    return { step: next, sequence, token };
  }

  private async runByToken(
    { step, sequence }: SlotStep,
    signal?: AbortSignal,
  ): Promise<StepResult> {
    const scores: Score[] = [];
    const { draft = [] } = step;
    let { sampling } = step;
    for (let index = 0; ; index++) {
      const accepted = index - (step.length - 1 - draft.length);
      const single: Step = {
        ...step,
        position: step.position + index,
        length: 1,
        sampling: accepted >= 0 ? sampling : undefined,
        draft: undefined,
        scoring: step.scoring && {
          ...step.scoring,
          targets: step.scoring.targets.slice(index, index + 1),
        },
        tensors: step.tensors.map((tensor) =>
          this.layout.inputs.includes(tensor.name) ? tokensOf(tensor, index, 1) : tensor,
        ),
      };
      const result = at(await this.runTogether([{ step: single, sequence }], signal), 0);
      scores.push(...(result.scores ?? []));
      if (accepted < 0) continue;
      const drafted = draft[accepted];
      if (!sampling || result.token !== drafted?.token)
        return { ...result, scores, earlier: step.draft && firstOf(draft, accepted) };
      sampling = samplingAfter(sampling, drafted);
    }
  }
}

function isHandedOver(state: State): state is HandedState {
  return state.read !== undefined && state.write !== undefined;
}

function rowsOf({ shape }: Tensor): number {
  return elementCount(shape.slice(0, -1));
}
