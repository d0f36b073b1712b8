import { longAfter } from '../../shared/decoder/feeds.ts';
import { codeOf, StagecoachError } from '../../shared/errors.ts';
import { commonLength, sum } from '../../shared/lists.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { ignore, onAbort, unlessAborted } from '../../shared/waiting.ts';
import { encoderOf, type Model } from '../models/manifest.ts';
import { currentBatch } from '../placement/batch-context.ts';
import type { Lane } from '../placement/lanes.ts';
import { CHECKED_TOKENS } from '../placement/demand.ts';
import { lastStepEnd } from '../placement/picture-spans.ts';
import type { Route } from '../placement/route.ts';
import type { Routes, UseOptions } from '../placement/routes.ts';
import type { SpotChecks } from '../placement/spot-checks.ts';
import { Executor, type RouteShape } from './executor.ts';
import { Prefiller } from './prefiller.ts';
import { keysOf, type PromptPicture } from './prefix-cache.ts';
import { runGraph } from './run-graph.ts';
import { Scheduler, type Batch } from './scheduler.ts';
import { Run, Sequence, type Output, type SequenceOptions, type Work } from './sequence.ts';

export interface EngineParts {
  /** Gives a model's route, and the one that replaces it after a loss. */
  readonly routes: Pick<Routes, 'use'> & Partial<Pick<Routes, 'spareLane'>>;
  readonly checks?: SpotChecks;
  /** The slots that a model is expected to get, and how many sequences may wait for all models together. */
  readonly limits: () => { slots: number; mostWaiting: number };
}

/** A scheduler, with its latest route. */
interface Loop {
  /** The model's name, or a replica. */
  readonly key: string | Route;
  readonly scheduler: Scheduler;
  route?: Route;
  executor?: Promise<Executor>;
  prefiller?: Prefiller;
}

/**
 * The token loop. Whenever something has changed, `tick` asks a model's scheduler what to do, and starts
 * that. Each result is a change again. A task opens a sequence, starts it, runs work on it, and closes it.
 */
export class Engine {
  private readonly loops = new Map<Loop['key'], Loop>();
  /** A sequence that waits for a lane, or is on its way to a replica, is in no loop. */
  private readonly loopOf = new WeakMap<Sequence, Loop>();
  /** Of the requests that spill over to a replica. */
  private readonly spareLanes = new WeakMap<Sequence, Lane>();
  private readonly ofBatches = new WeakSet<Sequence>();

  constructor(private readonly parts: EngineParts) {}

  get running(): number {
    return sum([...this.loops.values()].map(({ scheduler }) => scheduler.running.length));
  }

  /** The sequences, of all models, for which there is no slot. */
  get waiting(): number {
    return sum([...this.loops.values()].map(({ scheduler }) => Math.max(0, -scheduler.freeSlots)));
  }

  /** Takes a place in the queue, or throws `too_many_requests`. A batch limits its sequences itself. */
  open(options: SequenceOptions): Sequence {
    const { name } = options.model;
    const { slots, mostWaiting } = this.parts.limits();
    const sequence = new Sequence(options);
    if (currentBatch()) {
      this.ofBatches.add(sequence);
      sequence.staysHere = currentBatch()?.isShared === false;
      return sequence;
    }
    if ((this.loops.get(name)?.scheduler.freeSlots ?? slots) <= 0 && this.waiting >= mostWaiting) {
      throw new StagecoachError(
        'too_many_requests',
        `Every slot of "${name}" is busy, and the queue holds ${this.waiting} of ${mostWaiting} requests.`,
        'Try again shortly, or raise --max-queue or --parallel.',
      );
    }
    this.join(sequence, name);
    return sequence;
  }

  /** Resolves when it is the sequence's turn, on the main route or a replica. Nothing is loaded for it yet. */
  async turn(sequence: Sequence, signal: AbortSignal): Promise<void> {
    // A batch's sequence waits for a lane when it starts.
    if (this.ofBatches.has(sequence)) return;
    const isWaiting = (): boolean => sequence.phase === 'waiting';
    sequence.phase = 'waiting';
    this.tick(sequence);
    if (!isWaiting()) return;
    const { model, adapter } = sequence.options;
    const served = new AbortController();
    this.parts.routes.spareLane?.(model, { adapter, signal: served.signal })?.then((lane) => {
      if (served.signal.aborted || sequence.hasEnded || !isWaiting()) {
        lane.release();
        return;
      }
      this.spareLanes.set(sequence, lane);
      this.leave(sequence, false);
      sequence.phase = 'admitted';
      sequence.changes.notify();
    }, ignore);
    await waitFor(sequence, () => !isWaiting(), signal).finally(() => served.abort());
  }

  /** Loads the model if need be, and takes a slot, if possible one that holds the start of the prompt. */
  async start(
    sequence: Sequence,
    prompt: readonly number[],
    signal: AbortSignal,
    pictures: readonly PromptPicture[] = [],
  ): Promise<RouteShape> {
    const { model, adapter, onProgress } = sequence.options;
    Object.assign(sequence, { prompt: keysOf(prompt, pictures), pictures });
    const lane = this.spareLanes.get(sequence);
    const hasPictures = pictures.length > 0;
    sequence.served = this.parts.routes
      .use(
        model,
        { signal: sequence.ending.signal, onProgress, adapter, lane, hasPictures },
        (route, outdated) =>
          this.serve(sequence, route, outdated).catch((error: unknown) => {
            // A batch's sequence waits for a lane again, and those that have the lanes may need its slot.
            const waitsAgain = this.ofBatches.has(sequence) || sequence.phase === 'waiting';
            if (waitsAgain && !sequence.hasEnded) this.withdraw(sequence);
            throw error;
          }),
      )
      .catch((error: unknown) => end(sequence, error));
    await waitFor(sequence, () => sequence.isAligned, signal);
    return executorOf(sequence).shape;
  }

  /** Yields each step's output. Leaving the loop ends the work, and the sequence can then take another. */
  async *run(sequence: Sequence, work: Work, signal: AbortSignal): AsyncGenerator<Output> {
    sequence.parkedAtMs = undefined;
    while (sequence.inFlight > 0) await waitFor(sequence, () => sequence.inFlight === 0, signal);
    const { end_tokens: endTokens, feeds } = sequence.options.model.manifest;
    const shortTokens = feeds.map(({ name }) => longAfter(name)).find(Boolean);
    const run = new Run(work, endTokens, shortTokens, sequence.pictures);
    sequence.chooseRotation(run);
    sequence.attendTo(work.encoded);
    const { tokens } = sequence.history;
    const reused = Math.min(commonLength(tokens, run.tokens), run.from);
    if (reused < tokens.length && !executorOf(sequence).shape.rewindsFreely)
      sequence.isAligned = false;
    sequence.truncate(reused);
    sequence.run = run;
    try {
      this.prepareSampling(sequence, run);
      this.tick(sequence);
      for (;;) {
        await waitFor(
          sequence,
          () => run.outputs.length > 0 || !!run.error || !sequence.hasWork,
          signal,
        );
        const [output] = run.outputs;
        if (!output) break;
        yield output;
        run.outputs.shift();
        if (run.outputs.length > 0) this.tick(sequence);
      }
      if (run.error) throw run.error;
    } finally {
      sequence.run = undefined;
      // A constraint makes one mask at a time, and the next work may use the same constraint.
      await run.masking;
    }
  }

  /** Runs a model's encoder. That has a route of its own, which is loaded when it is first needed. */
  encode(model: Model, inputs: readonly Tensor[], options: UseOptions): Promise<readonly Tensor[]> {
    const encoder = encoderOf(model);
    if (!encoder) throw new RangeError('The model has no encoder');
    return this.parts.routes.use(encoder, options, (route) =>
      runGraph(route, encoder.manifest, inputs, options.signal),
    );
  }

  /** A preemptible sequence keeps its slot from now on only for as long as no other needs it. */
  park(sequence: Sequence): void {
    sequence.parkedAtMs = performance.now();
    this.tick(sequence);
  }

  close(sequence: Sequence): Promise<void> {
    end(sequence, new StagecoachError('stage_closed', 'The sequence was closed.', 'Try again.'));
    return (sequence.closed ??= this.release(sequence));
  }

  /** Ends the sequences that use these adapters. With `onlyOnPeers`, those that stay on this PC go on. */
  endAdapters(
    isMeant: (id: string) => boolean,
    reason: StagecoachError,
    onlyOnPeers = false,
  ): void {
    for (const sequence of [...this.loops.values()].flatMap(({ scheduler }) => scheduler.all)) {
      const usesPeers = sequence.executor?.route.stages.some(({ peer }) => peer);
      const { adapter } = sequence.options;
      if (adapter && isMeant(adapter.id) && (usesPeers || !onlyOnPeers)) end(sequence, reason);
    }
  }

  /** Starts whatever can start now that a sequence has changed, and wakes those who wait for it. */
  private tick(changed: Sequence): void {
    const loop = this.loopOf.get(changed);
    if (loop) this.advance(loop);
    changed.changes.notify();
  }

  private advance(loop: Loop): void {
    const { admitted, preempted, claims, batches } = loop.scheduler.schedule();
    for (const batch of batches) void this.execute(batch, loop);
    for (const sequence of claims) void this.align(sequence);
    for (const sequence of admitted) sequence.changes.notify();
    if (preempted) void this.close(preempted);
  }

  private async execute(batch: Batch, loop: Loop): Promise<void> {
    const [first] = batch.steps;
    if (!first) return;
    const startMs = performance.now();
    // A decode step is short, and other sequences may depend on it, so it is never cancelled.
    const signal = batch.isDecode ? undefined : first.sequence.leaving.signal;
    const executor = executorOf(first.sequence);
    const executing =
      batch.isApart && loop.prefiller
        ? loop.prefiller.execute(first, executor)
        : executor.execute(batch.steps, signal);
    const results = await executing.catch((error: unknown) => {
      for (const { sequence } of batch.steps) fail(sequence, error);
      return undefined;
    });
    loop.scheduler.finish(batch, results, performance.now() - startMs);
    for (const { sequence, run, order } of batch.steps)
      if (results && order?.sampling && sequence.run === run) this.prepareSampling(sequence, run);
    // The workers start on the next tokens before the tasks turn these into text.
    this.advance(loop);
    for (const { sequence } of batch.steps) sequence.changes.notify();
  }

  private async align(sequence: Sequence): Promise<void> {
    const { history, leaving, hasMoved, options } = sequence;
    const executor = executorOf(sequence);
    history.log.pictures = sequence.pictures;
    try {
      const aligning = hasMoved
        ? executor.repair(history, leaving.signal, options.adapter)
        : executor.align(history, leaving.signal);
      sequence.truncate(await aligning);
      const { run } = sequence;
      if (run?.work.activations && sequence.position < run.from) throw lostActivations();
      sequence.isAligned = true;
    } catch (error) {
      fail(sequence, error);
    }
    sequence.inFlight -= 1;
    this.tick(sequence);
  }

  private prepareSampling(sequence: Sequence, run: Run): void {
    run.masking = run.work.sampler
      ?.prepare()
      ?.catch((error: unknown) => (run.error = error as Error))
      .then(() => this.tick(sequence));
  }

  /** Keeps a sequence on a route until it ends. If this throws, it may be called again with another route. */
  private async serve(sequence: Sequence, route: Route, outdated: AbortSignal): Promise<void> {
    sequence.ending.signal.throwIfAborted();
    const loop = this.join(sequence, route.isReplica ? route : sequence.options.model.name);
    const executor = await unlessAborted(
      this.executorFor(loop, sequence, route),
      sequence.ending.signal,
    );
    if (sequence.phase === 'arrived') {
      // It has come from a batch or from another route, and takes its turn with this one's requests.
      sequence.phase = 'waiting';
      this.tick(sequence);
      // Those that have their turns may wait for an outdated route to go, so none may wait on it for theirs.
      const isWaiting = (): boolean => sequence.phase === 'waiting';
      const stopWatching = onAbort(outdated, () => sequence.changes.notify());
      await waitFor(sequence, () => !isWaiting() || outdated.aborted, route.broken).finally(
        stopWatching,
      );
      if (isWaiting()) outdated.throwIfAborted();
    }
    route.broken.throwIfAborted();
    sequence.hasMoved = sequence.history.tokens.length > 0 || sequence.hasMoved;
    Object.assign(sequence, { executor, phase: 'running', isAligned: false, stepError: undefined });
    sequence.leaving = new AbortController();
    const stopListening = onAbort(route.broken, () => sequence.changes.notify());
    this.tick(sequence);
    // A sequence that has all its tokens, and only waits for its reader, is not harmed by a loss.
    const isStranded = (): boolean =>
      route.broken.aborted && (sequence.hasWork || !sequence.isAligned);
    await sequence.changes.until(() => sequence.hasEnded || !!sequence.stepError || isStranded());
    stopListening();
    const error = sequence.stepError ?? (route.broken.reason as Error);
    sequence.phase = 'admitted';
    sequence.leaving.abort();
    // A step that found its slot gone would fail the whole batch that it travels in.
    await sequence.changes.until(() => sequence.inFlight === 0);
    if (!sequence.hasEnded) throw error;
  }

  private executorFor(
    loop: Loop,
    { options: { model } }: Sequence,
    route: Route,
  ): Promise<Executor> {
    route.broken.throwIfAborted();
    if (loop.route !== route) {
      Object.assign(loop, { route, executor: undefined });
      onAbort(route.broken, () => this.forgetIfUnused(loop));
    }
    return (loop.executor ??= Executor.of(route, model.manifest).then((executor) => {
      if (loop.route === route) loop.scheduler.moveTo(executor.shape);
      return executor;
    }));
  }

  private async release(sequence: Sequence): Promise<void> {
    await sequence.served;
    this.spareLanes.get(sequence)?.release();
    const { executor, history, hasSlot, hasMoved, options } = sequence;
    // After a repair, a stage's logged inputs and outputs may be of different runs.
    const isSound = hasSlot && !hasMoved && executor?.route.broken.aborted === false;
    const caches = isSound && history.scope !== undefined && history.tokens.length > 0;
    if (isSound)
      this.parts.checks?.consider(
        executor.route,
        history.log,
        lastStepEnd(sequence.pictures, Math.min(history.tokens.length, CHECKED_TOKENS)),
        options.adapter,
      );
    const released = hasSlot ? executor?.release(history, caches) : undefined;
    this.leave(sequence, caches);
    sequence.changes.notify();
    await released;
  }

  /** Has a sequence scheduled in this loop from now on. */
  private join(sequence: Sequence, key: Loop['key']): Loop {
    const present = this.loopOf.get(sequence);
    if (present?.key === key) return present;
    this.withdraw(sequence);
    const readsApart = (one: Sequence, run: Run): boolean =>
      prefillerOf(loop)?.takes(one, run) ?? false;
    const loop: Loop = this.loops.get(key) ?? {
      key,
      scheduler: new Scheduler(this.parts.limits().slots, readsApart),
    };
    this.loops.set(key, loop);
    this.loopOf.set(sequence, loop);
    sequence.phase = 'arrived';
    loop.scheduler.add(sequence);
    return loop;
  }

  private withdraw(sequence: Sequence): void {
    // Stages of the route that it leaves may go on.
    void sequence.executor?.release(sequence.history, false);
    this.leave(sequence, false);
  }

  private leave(sequence: Sequence, caches: boolean): void {
    const loop = this.loopOf.get(sequence);
    if (!loop) return;
    this.loopOf.delete(sequence);
    loop.scheduler.remove(sequence, caches);
    this.advance(loop);
    this.forgetIfUnused(loop);
  }

  private forgetIfUnused(loop: Loop): void {
    const { key, scheduler, route } = loop;
    if (scheduler.isEmpty && route?.broken.aborted !== false && this.loops.get(key) === loop)
      this.loops.delete(key);
  }
}

/** A stage that lacks memory may take a slot away. The sequence then claims one again, and waits for it. */
function fail(sequence: Sequence, error: unknown): void {
  if (codeOf(error) !== 'no_free_slot') sequence.stepError ??= error as Error;
}

/** Undefined unless the loop's route has a prefill route beside it now. */
function prefillerOf(loop: Loop): Prefiller | undefined {
  const { route, prefiller } = loop;
  if (prefiller?.prefill !== route?.prefill)
    loop.prefiller = route?.prefill && new Prefiller(route.prefill, route);
  return loop.prefiller;
}

function end(sequence: Sequence, reason: unknown): void {
  sequence.ending.abort(reason);
  sequence.changes.notify();
}

/** Rejects if the sequence ends first. */
async function waitFor(
  sequence: Sequence,
  isMet: () => boolean,
  signal: AbortSignal,
): Promise<void> {
  await sequence.changes.until(() => isMet() || sequence.hasEnded, Infinity, signal);
  if (!isMet()) sequence.ending.signal.throwIfAborted();
}

function executorOf({ executor }: Sequence): Executor {
  if (!executor) throw new RangeError('The sequence is on no route');
  return executor;
}

function lostActivations(): StagecoachError {
  return new StagecoachError(
    'unknown_sequence',
    "A call failed, and the model's state can't go back to where the session was before it.",
    'Send all its tokens again, as a prefill from chunk 0.',
  );
}
