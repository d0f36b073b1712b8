import {
  MOST_DRAFT_TOKENS,
  MOST_FURTHER_TOKENS,
  type StepResult,
} from '../../shared/decoder/step.ts';
import { commonLength } from '../../shared/lists.ts';
import { tokensOf } from '../../shared/tensor.ts';
import { stepEnd } from '../placement/picture-spans.ts';
import { DraftCost } from './drafter.ts';
import type { RouteShape, RouteStep } from './executor.ts';
import { PrefixCache } from './prefix-cache.ts';
import type { HeadOrder, Sampler } from './sampler.ts';
import { REFED_TOKENS, type Run, type Sequence } from './sequence.ts';

/** Each scored token has a row of logits. This many rows fit in what a reservation allows for garbage. */
const SCORED_CHUNK_TOKENS = 16;
/** A prompt's chunks are this short while other sequences decode, since those wait for each chunk. */
const CONSIDERATE_CHUNK_TOKENS = 64;

/** One chunk is handed over while the prefill route computes the next. */
const CHUNKS_APART = 2;

export interface ScheduledStep extends RouteStep {
  readonly sequence: Sequence;
  readonly run: Run;
}

/** Steps that pass the stages together: the next token of several sequences, or one chunk of a prompt. */
export interface Batch {
  readonly steps: readonly ScheduledStep[];
  readonly isDecode: boolean;
  /** Whether the prefill route computes the chunk, and hands its state over. */
  readonly isApart?: boolean;
}

/** What the engine is to do next. */
export interface Schedule {
  /** The sequences whose turn has come. */
  readonly admitted: readonly Sequence[];
  /** The sequence that must give up its slot. */
  readonly preempted: Sequence | undefined;
  /** The sequences that are to take a slot on every stage, or to ask the stages how far back they can go. */
  readonly claims: readonly Sequence[];
  readonly batches: readonly Batch[];
}

/** What the scheduler knows of the model's present route. */
interface OnRoute extends RouteShape {
  readonly prefixes: PrefixCache;
  readonly draftCost: DraftCost;
  /** The decode batches that are on their way. */
  readonly decoding: Set<Batch>;
  /** The sequences with a slot. Those that decoded longest ago come first. */
  readonly holders: Set<Sequence>;
  /** The sequence whose prompt the prefill route is reading. It reads one at a time. */
  apart?: Sequence;
}

/**
 * Decides all that happens next on one model: whose turn it is, which slot a sequence gets, and which
 * tokens go into which step. It waits for nothing, and reads no clock.
 */
export class Scheduler {
  /** In the order of their arrival. */
  private readonly sequences = new Set<Sequence>();
  /** The clients that are here, in the order of their next turns. */
  private clients: string[] = [];
  private route: OnRoute | undefined;

  /** `slots` is what the settings promise, until a route tells how many it really has. */
  constructor(
    private slots: number,
    /** Whether a prefill route is to read the rest of a sequence's prompt. That may change at any time. */
    private readonly readsApart?: (sequence: Sequence, run: Run) => boolean,
  ) {}

  /** The sequences that have had their turn, and still count against the slots. */
  get running(): Sequence[] {
    return [...this.sequences].filter(({ phase }) => phase === 'admitted' || phase === 'running');
  }

  /** Below zero, it counts the sequences for which there is no slot. */
  get freeSlots(): number {
    return this.slots - this.sequences.size;
  }

  get all(): Sequence[] {
    return [...this.sequences];
  }

  get isEmpty(): boolean {
    return this.sequences.size === 0;
  }

  add(sequence: Sequence): void {
    const { client } = sequence.options;
    const { clients, running } = this;
    this.sequences.add(sequence);
    if (clients.includes(client)) return;
    // A newcomer goes behind the clients that only wait, or ever new ones would keep those out.
    const isWaiting = (other: string): boolean =>
      !running.some(({ options }) => options.client === other);
    clients.splice(clients.findLastIndex(isWaiting) + 1, 0, client);
  }

  /** With `caches`, a later prompt may go on from what the sequence leaves in its slot. */
  remove(sequence: Sequence, caches: boolean): void {
    this.sequences.delete(sequence);
    const present = new Set([...this.sequences].map(({ options }) => options.client));
    this.clients = this.clients.filter((client) => present.has(client));
    if (this.route?.holders.delete(sequence) && caches) this.route.prefixes.keep(sequence.history);
  }

  /** From now on it schedules for a new route, on which no sequence has a slot yet. */
  moveTo(shape: RouteShape): void {
    this.slots = shape.slots;
    this.route = {
      ...shape,
      prefixes: new PrefixCache(shape.slots),
      draftCost: new DraftCost(shape.isRecurrent, shape.expertShare),
      decoding: new Set(),
      holders: new Set(),
    };
    for (const sequence of this.running) sequence.phase = 'admitted';
  }

  schedule(): Schedule {
    const { route } = this;
    const admitted = this.admit();
    const claims = route ? this.assignSlots(route) : [];
    const batches = route ? [...this.decodeBatches(route), ...this.prefillChunks(route)] : [];
    return { admitted, preempted: this.preempt(), claims, batches };
  }

  /** Applies a batch's results. They are undefined if it failed; some stages may then have taken its tokens in. */
  finish(batch: Batch, results: readonly StepResult[] | undefined, elapsedMs: number): void {
    const { route } = this;
    const isTimed = route?.decoding.delete(batch) && isSparse(route);
    for (const [index, step] of batch.steps.entries()) {
      const { sequence, order, position } = step;
      sequence.inFlight -= 1;
      const result = results?.[index];
      // A chunk that follows a failed one doesn't count either.
      if (!result || position !== sequence.history.tokens.length) {
        sequence.isAligned = false;
        continue;
      }
      const runs = order?.multiStep ? 1 + (result.earlier?.length ?? 0) : 1;
      if (isTimed) route?.draftCost.note(order?.draft?.length ?? 0, elapsedMs / runs);
      apply(step, result, route?.isRecurrent ?? false);
    }
  }

  /** Clients take turns, and each client's sequences go in the order of their arrival. */
  private admit(): Sequence[] {
    const admitted: Sequence[] = [];
    for (let next; this.running.length < this.slots && (next = this.nextInLine());) {
      const { client } = next.options;
      this.clients = [...this.clients.filter((other) => other !== client), client];
      next.phase = 'admitted';
      admitted.push(next);
    }
    return admitted;
  }

  private nextInLine(): Sequence | undefined {
    const placeOf = ({ options }: Sequence): number => this.clients.indexOf(options.client);
    const waiting = [...this.sequences].filter(({ phase }) => phase === 'waiting');
    return waiting.sort((a, b) => placeOf(a) - placeOf(b))[0];
  }

  /** The client with the most sequences gives up the one that has been unused longest. So no client can push another out. */
  private preempt(): Sequence | undefined {
    const candidates = this.running.filter(({ options }) => options.isPreemptible);
    const next = candidates.length > 0 && this.nextInLine();
    if (!next || this.running.some(({ hasEnded }) => hasEnded)) return undefined;
    const countOf = ({ options: { client } }: Sequence): number =>
      [...candidates, next].filter(({ options }) => options.client === client).length;
    const parkedAt = ({ parkedAtMs = Number.MAX_VALUE }: Sequence): number => parkedAtMs;
    const [first] = candidates.sort((a, b) => countOf(b) - countOf(a) || parkedAt(a) - parkedAt(b));
    return first?.parkedAtMs === undefined ? undefined : first;
  }

  private assignSlots({ holders, prefixes, slots }: OnRoute): Sequence[] {
    const claims: Sequence[] = [];
    for (const sequence of this.sequences) {
      if (!isOnRoute(sequence) || sequence.isAligned || sequence.inFlight > 0) continue;
      if (!holders.has(sequence) && holders.size >= slots) continue;
      const { prompt, history } = sequence;
      if (!sequence.hasSlot && history.scope !== undefined) {
        sequence.history = prefixes.take(prompt, history.scope, holders.size) ?? history;
        sequence.truncate(commonLength(sequence.history.tokens, prompt.slice(0, -REFED_TOKENS)));
      }
      holders.add(sequence);
      sequence.hasSlot = true;
      sequence.inFlight += 1;
      claims.push(sequence);
    }
    return claims;
  }

  /** With one batch on its way for each device, no device waits for another. */
  private decodeBatches(route: OnRoute): Batch[] {
    const { holders, decoding, lanes } = route;
    const due = [...holders].flatMap((sequence) => {
      const run = runOf(sequence);
      const sampler = run?.work.sampler;
      return run && sampler?.order && isDecoding(sequence, run) ? { sequence, run, sampler } : [];
    });
    const size = Math.ceil(holders.size / lanes);
    const batches: Batch[] = [];
    while (decoding.size < lanes && due.length > 0) {
      const steps = due.splice(0, size).map(({ sequence, run, sampler }, _, { length }) => {
        holders.delete(sequence);
        holders.add(sequence);
        return stepOf(sequence, run, 1, {
          ...sampler.order,
          ...lookAhead(run, sampler, route, length),
        });
      });
      const batch = { steps, isDecode: true };
      decoding.add(batch);
      batches.push(batch);
    }
    return batches;
  }

  /** A prompt's chunks follow each other through the stages, fewer and shorter while others decode. */
  private prefillChunks(route: OnRoute): Batch[] {
    const isBusy = route.decoding.size > 0;
    const batches: Batch[] = [];
    if (route.apart?.inFlight === 0 && !this.isForPrefillRoute(route.apart))
      route.apart = undefined;
    for (const sequence of route.holders) {
      const run = runOf(sequence);
      // Chunks on the two routes would overtake each other, so a sequence changes over only with none in flight.
      const isApart = this.isForPrefillRoute(sequence);
      if (isApart || sequence === route.apart) {
        if (sequence.inFlight === 0) route.apart ??= sequence;
        if (run && isApart && sequence === route.apart)
          batches.push(...chunksApart(sequence, run, route));
        continue;
      }
      while (run && sequence.inFlight < (isBusy ? route.lanes : route.depth)) {
        const { position, pictures } = sequence;
        const end = stepEnd(
          pictures,
          position,
          position + chunkLength(position, run, route, isBusy),
        );
        const length = end - position;
        const { sampler, scoring } = run.work;
        const isLast = sampler !== undefined && end === run.tokens.length;
        if (length === 0 || isDecoding(sequence, run) || (isLast && !sampler.order)) break;
        const scored = scoring && {
          scoring: { ...scoring, targets: scoring.targets.slice(position, end) },
        };
        const step = stepOf(sequence, run, length, isLast ? sampler.order : scored);
        batches.push({ steps: [step], isDecode: false });
      }
    }
    return batches;
  }

  /** The main route feeds a prompt's last tokens itself, since it has the head. */
  private isForPrefillRoute(sequence: Sequence): boolean {
    const { run, position, isAligned } = sequence;
    if (!run || position >= run.from || !isAligned || !isOnRoute(sequence)) return false;
    return this.readsApart?.(sequence, run) ?? false;
  }
}

function isOnRoute({ phase, hasEnded, stepError }: Sequence): boolean {
  return phase === 'running' && !hasEnded && !stepError;
}

/** Undefined unless the sequence can take a step. It stays one output ahead of a slow reader, and no more. */
function runOf(sequence: Sequence): Run | undefined {
  const { run, isAligned, hasWork } = sequence;
  return isOnRoute(sequence) && isAligned && hasWork && run && run.outputs.length <= 1
    ? run
    : undefined;
}

/** These chunks need not be short for others' sake. */
function chunksApart(sequence: Sequence, run: Run, route: OnRoute): Batch[] {
  const batches: Batch[] = [];
  while (sequence.inFlight < CHUNKS_APART && sequence.position < run.from) {
    const { position } = sequence;
    const length = Math.min(chunkLength(position, run, route, false), run.from - position);
    const steps = [stepOf(sequence, run, length, undefined)];
    batches.push({ steps, isDecode: false, isApart: true });
  }
  return batches;
}

function isDecoding({ position, inFlight }: Sequence, { work, tokens }: Run): boolean {
  return !!work.sampler && !work.activations && inFlight === 0 && position === tokens.length - 1;
}

/** Whether each sequence has a device to itself. */
function isSparse({ holders, lanes }: OnRoute): boolean {
  return holders.size <= lanes;
}

/**
 * Gets several tokens out of one step where that can be done: by a draft, or else by multi-step decoding.
 * Among others, it gets a draft only where that doesn't break their batch up.
 */
function lookAhead(
  { drafter, roomWhileShort: room }: Run,
  sampler: Sampler,
  route: OnRoute,
  batchSize: number,
): HeadOrder {
  const isAlone = isSparse(route);
  // A step must not run past the place where its text becomes a long one.
  const further = room < 0 ? sampler.lookahead : Math.min(sampler.lookahead, room);
  const lookahead = isAlone || route.packs ? further : 0;
  const most = Math.min(
    Math.floor(MOST_DRAFT_TOKENS / batchSize),
    lookahead,
    route.chunkTokens - 1,
  );
  const costOf = (count: number): number =>
    isAlone ? route.draftCost.of(count) : route.draftCost.inBatch(count, batchSize);
  const draft = sampler.draftOf(drafter?.propose(most, costOf) ?? []);
  if (draft.length > 0) return { draft };
  // A sequence that is not in the batch, such as one with a prompt to take in, would wait for all its steps.
  return route.depth === 1 && batchSize === route.holders.size
    ? { multiStep: sampler.multiStep(Math.min(MOST_FURTHER_TOKENS, further)) }
    : {};
}

function chunkLength(position: number, run: Run, route: OnRoute, isBusy: boolean): number {
  const most = Math.min(
    route.chunkTokens,
    run.work.scoring ? SCORED_CHUNK_TOKENS : isBusy ? CONSIDERATE_CHUNK_TOKENS : Infinity,
  );
  const left = run.tokens.length - position;
  // With the runtime's int4 kernels, a last token that ran alone would round otherwise than in any chunk.
  const length = most > 1 && left === most + 1 ? most - 1 : Math.min(most, left);
  // Recurrent state can be kept only between two steps.
  const stops = route.isRecurrent
    ? [...run.snapshots.keys()].filter((stop) => stop > position)
    : [];
  return Math.min(length, ...stops.map((stop) => stop - position));
}

function stepOf(
  sequence: Sequence,
  run: Run,
  length: number,
  order: HeadOrder | undefined,
): ScheduledStep {
  const { position, history } = sequence;
  const { activations } = run.work;
  const draft = order?.draft?.map(({ token }) => token) ?? [];
  const input = activations
    ? tokensOf(activations, position - run.from, length)
    : [...run.tokens.slice(position, position + length), ...draft];
  sequence.position += length;
  sequence.inFlight += 1;
  // A window needs no step to start there, so only recurrent state has chunks cut for it.
  const endsPrompt = position <= run.from && run.from < position + length;
  const snapshot = endsPrompt ? 'prompt' : run.snapshots.get(position);
  return {
    sequence,
    run,
    history,
    position,
    length: length + draft.length,
    input,
    order,
    snapshot,
    adapter: sequence.options.adapter,
  };
}

function apply(step: ScheduledStep, result: StepResult, isRecurrent: boolean): void {
  const { sequence, run, history, position, length, order } = step;
  const { token, earlier = [] } = result;
  const drafted = order?.draft?.length ?? 0;
  run.outputs.push({ ...result, position, drafted });
  history.questionLength = run.questionLength;
  if (isRecurrent) history.firstSnapshot = Math.max(Math.min(...run.snapshots.keys()), 1);
  if (token === null) {
    history.tokens.push(...run.tokens.slice(position, position + length));
    return;
  }
  for (const sampled of [...earlier, token]) {
    run.tokens.push(sampled);
    run.work.sampler?.add(sampled);
    run.drafter?.add(sampled);
  }
  // Recurrent state has taken in the rejected draft tokens too, so it goes back to before the step.
  // The next step then feeds the accepted ones again.
  const isTakenBack = isRecurrent && earlier.length < drafted;
  if (!isTakenBack) history.tokens.push(...run.tokens.slice(position, -1));
  sequence.truncate(history.tokens.length);
  if (sequence.run === run && sequence.hasWork) sequence.chooseRotation(run);
}
