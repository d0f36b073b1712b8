import type { Snapshot } from '../../shared/decoder/step.ts';
import type { Tensor } from '../../shared/tensor.ts';
import type { Bound, Session } from '../runtime/session.ts';

/** A sequence's place in one run of a graph. */
export interface Row {
  readonly slot: number;
  readonly position: number;
  readonly length: number;
  /** Whether it only fills the gap between two slots of a batch. Its results are thrown away. */
  readonly isPadding?: boolean;
  /** False if its logits will not be read, as for most chunks of a prompt. */
  readonly needsLogits?: boolean;
  /** The id of its adapter. */
  readonly adapter?: string;
  /** See `Step` for these two. */
  readonly long?: boolean;
  readonly room?: number;
  /** With it, the run only fills the slot's static state, and its other results are thrown away. */
  readonly encoded?: Tensor;
}

/** What a state gives to one run. */
export interface Binding extends Partial<Bound> {
  /** Inputs that are made for this run alone. */
  readonly feeds?: readonly Tensor[];
  /** Called if the run succeeds, with the outputs that were not bound. */
  readonly keep?: (outputs: readonly Tensor[]) => void;
}

/** Gives zeros in the memory from which state is handed over. State that is read to anywhere else is copied there. */
export type Allocate = (bytes: number) => Uint8Array;

/** The state tensors of one kind, for all slots of a stage. */
export interface State {
  /** The latest position, at or before this one, from which a slot can go on. Without it, any will do. */
  reach?(slot: number, position: number): number;
  /** A slot will go on from this position, which is within reach, and must stay so. */
  rewind?(slot: number, position: number): void;
  /** A step starts at a position within reach. It may take several runs. */
  beginStep?(slot: number, position: number, snapshot: Snapshot | undefined, length: number): void;
  /** Where a stage has keys and values or static state, the rows have adjacent slots in rising order. */
  bind(rows: readonly Row[]): Binding;
  /** Set if it sums up all tokens so far, so that it is handed over whole and not token by token. */
  readonly isRecurrent?: boolean;
  /** The state of a row's tokens, in the form of `hand-over.ts`. What a window has dropped is zeros. */
  read?(row: Row, allocate: Allocate): Tensor[] | Promise<Tensor[]>;
  /** Keeps a copy of such tensors, as a run of that row would keep its own. */
  write?(row: Row, tensors: readonly Tensor[]): void | Promise<void>;
  /** The slot is free. */
  forget?(slot: number): void;
  /** Frees what the garbage collector can't. */
  dispose?(): void;
}

/** Runs a stage's graph for some rows, and resolves with the outputs that are not state. */
export type RunRows = (
  rows: readonly Row[],
  inputs: readonly Tensor[],
  signal?: AbortSignal,
) => Promise<readonly Tensor[]>;

/** Runs a graph once, with the state of its rows, and keeps what the run adds to that. */
export async function runWithState(
  states: readonly State[],
  rows: readonly Row[],
  inputs: readonly Tensor[],
  run: (inputs: readonly Tensor[], bound: Bound) => ReturnType<Session['run']>,
): Promise<Tensor[]> {
  const bindings = states.map((state) => state.bind(rows));
  const outputs = await run([...inputs, ...bindings.flatMap(({ feeds = [] }) => feeds)], {
    reads: bindings.flatMap(({ reads = [] }) => reads),
    writes: bindings.flatMap(({ writes = [] }) => writes),
  });
  for (const { keep } of bindings) keep?.(outputs);
  return outputs;
}
