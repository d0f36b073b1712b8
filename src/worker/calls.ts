import type { DecoderLayout, FixedLayout } from '../shared/decoder/layout.ts';
import { isKv, isRecurrent, isStatic, type KvTensor } from '../shared/decoder/state.ts';
import { MOST_DRAFT_TOKENS } from '../shared/decoder/step.ts';
import { StagecoachError } from '../shared/errors.ts';
import type { InstructionSet } from '../shared/kernels.ts';
import { at, sum } from '../shared/lists.ts';
import type { StageCalls } from '../shared/protocol/stage-calls.ts';
import { Adapters } from './adapters/adapters.ts';
import { CapturedSteps } from './captured-steps.ts';
import { Decoder } from './decoder.ts';
import { runInFixedChunks, type LoadedSegment } from './fixed-graphs.ts';
import { PipelineRunner } from './pipeline.ts';
import type { Session } from './runtime/session.ts';
import { kernelShortlist } from './sampler.ts';
import type { StageGraphs } from './stage-graphs.ts';
import { DeviceKv, GraphWrittenKv, WorkerWrittenKv } from './state/device-kv.ts';
import { CopiedKv, InPlaceKv, WindowedKv } from './state/kv.ts';
import { PagedKv } from './state/paged-kv.ts';
import { PooledRecurrentState } from './state/pooled-recurrent.ts';
import { RecurrentState } from './state/recurrent.ts';
import { runWithState, type RunRows, type State } from './state/state.ts';
import { PagedStaticState, StaticState } from './state/static.ts';

/**
 * A step as short and quick as this runs on the worker's main thread, and can't be cancelled. Handing it
 * to another thread and back took a twentieth of a small model's time for a token.
 */
const BRIEF = { tokens: MOST_DRAFT_TOKENS + 1, ms: 100 };
/** After a pause, the weights may have to be paged in again. */
const STAYS_QUICK_MS = 1_000;

export interface LoadedCalls extends StageCalls {
  readonly adapters: Adapters;
  readStateInto: Decoder['readStateInto'];
  /** Releases all but the graphs, which are the caller's. */
  dispose(): void;
}

/** Drives a stage's graphs. On the CPU, the caller may put another session in their list between two calls. */
export function callsOf(
  graphs: StageGraphs,
  layout: DecoderLayout | undefined,
  kernels?: InstructionSet | null,
): LoadedCalls {
  const { sessions } = graphs;
  const session = at(sessions, 0);
  const segments = layout?.fixed && segmentsOf(layout, layout.fixed, graphs);
  const pipeline = layout?.pipeline && new PipelineRunner(layout, layout.pipeline, sessions);
  const states = pipeline
    ? [pipeline.state]
    : (segments?.flatMap((segment) => segment.states) ?? (layout ? statesOf(layout, graphs) : []));
  const shortlist = kernels ? kernelShortlist(kernels) : undefined;
  const adapters = new Adapters(session.runtime, layout);
  const bound = [...states, adapters];
  const captured = layout?.captures
    ? new CapturedSteps(session, layout, graphs.kvMemory(at(layout.state, 0).past, 'device'))
    : undefined;
  const runRows =
    layout?.fixed && segments
      ? runInFixedChunks(layout, layout.fixed, segments)
      : (pipeline?.runRows ?? (layout && runnerOf(layout, bound, sessions, captured)));
  const decoder = layout && runRows && new Decoder(layout, states, runRows, shortlist);
  const sequences = (): Decoder => {
    if (decoder) return decoder;
    const message = 'This stage holds no sequences.';
    throw new StagecoachError('invalid_request', message, 'Load it with a "decoder" layout.');
  };
  return {
    adapters,
    run: (inputs, signal) => at(sessions, 0).run(inputs, signal),
    claim: (sequence, position) => sequences().claim(sequence, position),
    step: (steps, epoch, signal) => sequences().step(steps, epoch, signal),
    release: (sequence, keeps) => sequences().release(sequence, keeps),
    readState: (range) => sequences().readState(range),
    readStateInto: (range, allocate) => sequences().readStateInto(range, allocate),
    writeState: (range, tensors) => sequences().writeState(range, tensors),
    dispose: () => [...bound, captured].forEach((owner) => owner?.dispose?.()),
  };
}

function segmentsOf(
  { state, context, slots, cache_lengths: lengths = [context] }: DecoderLayout,
  { segments, cache_writer: writer }: FixedLayout,
  graphs: StageGraphs,
): LoadedSegment[] {
  const Kv = { graph: GraphWrittenKv, worker: WorkerWrittenKv, cpu: DeviceKv }[writer];
  const place = writer === 'graph' ? 'device' : 'shared';
  return segments.map((layout, index) => {
    const own = state.filter(({ past }) => !layout.on_cpu && layout.state.includes(past));
    const [caches, recurrent] = [own.filter(isKv), own.filter(isRecurrent)];
    const kv = caches[0] && new Kv(caches, lengths, graphs.kvMemory(caches[0].past, place));
    const states = [
      ...(recurrent.length > 0 ? [new RecurrentState(recurrent, slots)] : []),
      ...(kv ? [kv] : []),
    ];
    return { layout, graphs: graphs.ofSegment(index), states, kv };
  });
}

function statesOf(layout: DecoderLayout, graphs: StageGraphs): State[] {
  const session = at(graphs.sessions, 0);
  const [kv, recurrent] = [layout.state.filter(isKv), layout.state.filter(isRecurrent)];
  const { paged = [], pooled } = layout;
  const statics = layout.state.filter(isStatic);
  return [
    ...(statics.length > 0 ? [new StaticState(statics, layout.slots)] : []),
    ...(layout.paged_static ? [new PagedStaticState(layout.paged_static, layout.slots)] : []),
    ...(recurrent.length > 0 ? [new RecurrentState(recurrent, layout.slots)] : []),
    ...(pooled ? [new PooledRecurrentState(session.runtime, pooled, layout.slots)] : []),
    ...(kv.length > 0 ? kvStatesOf(kv, layout, graphs) : []),
    ...[...new Set(paged.map(({ window }) => window))].map((window) => {
      const caches = paged.filter((cache) => cache.window === window);
      return new PagedKv(session.runtime, caches, window, layout);
    }),
  ];
}

function kvStatesOf(kv: readonly KvTensor[], layout: DecoderLayout, graphs: StageGraphs): State[] {
  const { context, slots, window_capacity: capacity, cache_lengths: lengths = [context] } = layout;
  if (!layout.in_place) return [new CopiedKv(kv)];
  if (layout.cache_on_device)
    return [new DeviceKv(kv, lengths, graphs.kvMemory(at(kv, 0).past, 'device'))];
  if (!capacity) return [new InPlaceKv(kv, slots, context)];
  const [windowed, whole] = [kv.filter(({ window }) => window), kv.filter(({ window }) => !window)];
  return [new WindowedKv(windowed, slots, capacity), new InPlaceKv(whole, slots, context)];
}

function runnerOf(
  layout: DecoderLayout,
  states: readonly State[],
  sessions: readonly Session[],
  captured: CapturedSteps | undefined,
): RunRows {
  const mayBeBrief = layout.in_place && !layout.cache_on_device;
  // The head has read the logits before anything else runs, so they need no copy.
  const borrowed = mayBeBrief ? layout.logits : null;
  const growing = states.find((state) => state instanceof DeviceKv);
  let quickUntilMs = 0;
  return async (rows, inputs, signal) => {
    if (growing) await growing.makeRoom(at(rows, 0));
    if (captured && at(rows, 0).length === 1)
      return runWithState(states, rows, inputs, (all, bound) => captured.run(all, bound));
    const isShort = mayBeBrief && sum(rows.map(({ length }) => length)) <= BRIEF.tokens;
    const startMs = performance.now();
    const isBrief = isShort && startMs < quickUntilMs;
    const outputs = await runWithState(states, rows, inputs, (all, bound) =>
      at(sessions, 0).run(all, signal, { ...bound, borrowed, isBrief }),
    );
    if (isShort)
      quickUntilMs = performance.now() - startMs < BRIEF.ms ? startMs + STAYS_QUICK_MS : 0;
    return outputs;
  };
}
