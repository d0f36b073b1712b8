// Keys and values in ordinary memory.
import { findHanded, handedName, handedShape } from '../../shared/decoder/hand-over.ts';
import {
  longestStepOf,
  REWIND_TOKENS,
  WINDOW_INPUTS,
  type KvTensor,
} from '../../shared/decoder/state.ts';
import { invalidStep } from '../../shared/decoder/step.ts';
import { at } from '../../shared/lists.ts';
import { asFloats, tensorOf } from '../../shared/tensor-values.ts';
import { byteCount, findTensor, type Tensor } from '../../shared/tensor.ts';
import type { Binding, Row, State } from './state.ts';

/** Some tokens of a `[heads, capacity, size]` buffer, to hand over. Those before its start are zeros. */
export function readTokens(
  tensor: KvTensor,
  buffer: Uint8Array,
  start: number,
  length: number,
): Tensor {
  const { dtype, heads, size } = tensor;
  const tokenBytes = byteCount(dtype, [size]);
  const data = new Uint8Array(heads * length * tokenBytes);
  const missing = Math.max(-start, 0);
  for (let head = 0; head < heads && missing < length; head++) {
    const from = (head * buffer.length) / heads + start * tokenBytes;
    const held = buffer.subarray(from + missing * tokenBytes, from + length * tokenBytes);
    data.set(held, (head * length + missing) * tokenBytes);
  }
  return { name: handedName(tensor), dtype, shape: handedShape(tensor, length), data };
}

/** Puts the tokens that were handed over into such a buffer. */
export function writeTokens(
  tensor: KvTensor,
  buffer: Uint8Array,
  start: number,
  length: number,
  handed: readonly Tensor[],
): void {
  const { dtype, heads, size } = tensor;
  const { data } = asFloats(findHanded(handed, tensor, length), dtype);
  const tokenBytes = byteCount(dtype, [size]);
  for (let head = 0; head < heads; head++) {
    const own = data.subarray(head * length * tokenBytes, (head + 1) * length * tokenBytes);
    buffer.set(own, (head * buffer.length) / heads + start * tokenBytes);
  }
}

/**
 * One `[slots, heads, capacity, size]` buffer for each tensor, which fused attention reads as the
 * past and extends as the present. Pages that no token has reached stay out of memory.
 */
export class InPlaceKv implements State {
  protected readonly buffers: readonly Uint8Array[];
  /** One for each range of slots that has run, so that the runtime's views are made once. */
  private readonly bindings = new Map<string, Binding>();

  constructor(
    protected readonly tensors: readonly KvTensor[],
    protected readonly slots: number,
    protected readonly capacity: number,
  ) {
    this.buffers = tensors.map(
      ({ dtype, heads, size }) => new Uint8Array(byteCount(dtype, [slots, heads, capacity, size])),
    );
  }

  bind(rows: readonly Row[]): Binding {
    const { slot } = at(rows, 0);
    const key = `${slot}+${rows.length}`;
    const binding = this.bindings.get(key) ?? this.viewOf(slot, rows.length);
    this.bindings.set(key, binding);
    return binding;
  }

  read({ slot, position, length }: Row): Tensor[] {
    const { reads } = this.viewOf(slot, 1);
    return this.tensors.map((tensor, index) =>
      readTokens(tensor, at(reads, index).data, position, length),
    );
  }

  write({ slot, position, length }: Row, handed: readonly Tensor[]): void {
    const { reads } = this.viewOf(slot, 1);
    this.tensors.forEach((tensor, index) => {
      writeTokens(tensor, at(reads, index).data, position, length, handed);
    });
  }

  private viewOf(firstSlot: number, count: number): { reads: Tensor[]; writes: Tensor[] } {
    const reads = this.tensors.map(({ past: name, dtype, heads, size }, index) => {
      const buffer = at(this.buffers, index);
      const slotBytes = buffer.length / this.slots;
      const data = buffer.subarray(firstSlot * slotBytes, (firstSlot + count) * slotBytes);
      return { name, dtype, shape: [count, heads, this.capacity, size], data };
    });
    const writes = this.tensors.map(({ present: name }, index) => ({ ...at(reads, index), name }));
    return { reads, writes };
  }
}

/** For windowed attention: a slot holds only its latest tokens, and moves them up when it is full. */
export class WindowedKv extends InPlaceKv {
  /** For each slot, the position of the first token that it still holds. */
  private readonly starts = new Array<number>(this.slots).fill(0);
  private readonly longestStep = longestStepOf(this.tensors);
  private readonly window = this.capacity - this.longestStep;

  reach(slot: number, position: number): number {
    const start = at(this.starts, slot);
    return start === 0 || position - this.window >= start ? position : 0;
  }

  override bind(rows: readonly Row[]): Binding {
    const ends = rows.map((row) => this.slideFor(row) + row.length);
    const positions = rows.flatMap(({ position, length }) =>
      Array.from({ length }, (_, index) => position + index),
    );
    const lastIndexes = ends.map((end) => end - 1);
    const feeds = [
      tensorOf(WINDOW_INPUTS.lastIndexes, 'int32', [rows.length], lastIndexes),
      tensorOf(WINDOW_INPUTS.length, 'int32', [], [Math.max(...ends)]),
      tensorOf(WINDOW_INPUTS.positions, 'int64', [rows.length, at(rows, 0).length], positions),
    ];
    return { ...super.bind(rows), feeds };
  }

  override read(row: Row): Tensor[] {
    return super.read({ ...row, position: row.position - at(this.starts, row.slot) });
  }

  override write(row: Row, handed: readonly Tensor[]): void {
    super.write({ ...row, position: this.slideFor(row) }, handed);
  }

  /** Drops old tokens if the row would not fit. Returns where in the slot's buffer its first token goes. */
  private slideFor({ slot, position, length }: Row): number {
    const { capacity, starts, longestStep } = this;
    if (position === 0) starts[slot] = 0;
    const held = position - at(starts, slot);
    if (held + length <= capacity) return held;
    if (length > longestStep)
      throw invalidStep(`A windowed stage takes steps of up to ${longestStep} tokens.`);
    // It drops many tokens at once, so that it seldom has to move the others.
    const kept = capacity - Math.max(length, longestStep - REWIND_TOKENS);
    this.tensors.forEach(({ dtype, heads, size }, index) => {
      const tokenBytes = byteCount(dtype, [size]);
      for (let head = slot * heads; head < (slot + 1) * heads; head++) {
        const offsetOf = (token: number): number => (head * capacity + token) * tokenBytes;
        at(this.buffers, index).copyWithin(offsetOf(0), offsetOf(held - kept), offsetOf(held));
      }
    });
    starts[slot] = position - kept;
    return kept;
  }
}

/** For graphs that return new, longer tensors from every run. They take one row at a time. */
export class CopiedKv implements State {
  private readonly slots = new Map<number, readonly Tensor[]>();

  constructor(private readonly tensors: readonly KvTensor[]) {}

  bind(rows: readonly Row[]): Binding {
    const { slot, position } = at(rows, 0);
    const held = this.slots.get(slot);
    return {
      feeds: this.tensors.map((tensor, index) => trim(tensor, held?.[index], position)),
      keep: (outputs) => {
        const longer = this.tensors.map(({ present }) => findTensor(outputs, present));
        this.slots.set(slot, longer);
      },
    };
  }

  read({ slot, position, length }: Row): Tensor[] {
    return this.tensors.map((tensor, index) =>
      readTokens(tensor, at(this.slots.get(slot) ?? [], index).data, position, length),
    );
  }

  write({ slot, position, length }: Row, handed: readonly Tensor[]): void {
    const held = this.slots.get(slot);
    const longer = this.tensors.map((tensor, index) => {
      const made = trim(tensor, held?.[index], position, position + length);
      writeTokens(tensor, made.data, position, length, handed);
      return made;
    });
    this.slots.set(slot, longer);
  }

  forget(slot: number): void {
    this.slots.delete(slot);
  }
}

/** The first `positions` positions of `held`, as the graph's input, with room for `capacity`. */
function trim(
  tensor: KvTensor,
  held: Tensor | undefined,
  positions: number,
  capacity = positions,
): Tensor {
  const { past: name, dtype, heads, size } = tensor;
  if (held?.shape[2] === positions && capacity === positions) return { ...held, name };
  const headBytes = byteCount(dtype, [positions, size]);
  const data = new Uint8Array(byteCount(dtype, [heads, capacity, size]));
  for (let head = 0; held && head < heads; head++) {
    const start = (head * held.data.length) / heads;
    data.set(held.data.subarray(start, start + headBytes), (head * data.length) / heads);
  }
  return { name, dtype, shape: [1, heads, capacity, size], data };
}
