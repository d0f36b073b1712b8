// Keys and values for the graphs that Qualcomm's own tools make, with attention on the NPU. They are
// bytes: keys `[heads, 1, size, positions]`, and values `[heads, 1, positions, size]`. A graph reads the
// past from the end of its input, and returns only what its own tokens add.
import type { KvTensor } from '../../shared/decoder/state.ts';
import { invalidStep } from '../../shared/decoder/step.ts';
import { at } from '../../shared/lists.ts';
import { describeTensor, findTensor, type Tensor } from '../../shared/tensor.ts';
import type { Binding, Row, State } from './state.ts';

/** A buffer of `positions`, of which those from `start` on are meant. */
interface Span {
  readonly data: Uint8Array;
  readonly positions: number;
  readonly start: number;
}

/** Each slot keeps its tokens from the first on, so it can go back to any position. */
export class SlidingKv implements State {
  private readonly slots = new Map<number, Uint8Array[]>();
  /** What the graphs read. All slots, and frames of all sizes, have the same memory for it. */
  private readonly scratch: Uint8Array[];
  private readonly inputs = new Map<number, Tensor[]>();

  /** `tensors` are each layer's keys, and then its values. The graphs see `capacity` positions. */
  constructor(
    private readonly tensors: readonly KvTensor[],
    private readonly context: number,
    private readonly capacity: number,
    private readonly padValue: number,
  ) {
    this.scratch = this.buffersFor(capacity);
  }

  bind(rows: readonly Row[]): Binding {
    const row = at(rows, 0);
    return this.bindFrame({ ...row, tokens: row.length, first: 0 });
  }

  /** For a run of `tokens`, among which the row's own start at `first`. */
  bindFrame(frame: Row & { tokens: number; first: number }): Binding {
    const { slot, position, length, tokens, first } = frame;
    const held = this.slots.get(slot) ?? this.buffersFor(this.context);
    this.slots.set(slot, held);
    const kept = (index: number, start: number): Span => {
      return { data: at(held, index), positions: this.context, start };
    };
    const positions = this.capacity - tokens;
    const reads = this.inputs.get(positions) ?? this.inputsFor(positions);
    this.inputs.set(positions, reads);
    reads.forEach(({ data }, index) => {
      data.fill(this.padValue);
      this.copy(index, kept(index, 0), { data, positions, start: positions - position }, position);
    });
    const keep = (outputs: readonly Tensor[]): void =>
      this.tensors.forEach(({ present, heads, size }, index) => {
        const output = findTensor(outputs, present);
        if (output.data.length !== heads * size * tokens)
          throw invalidStep(`"${present}" is ${describeTensor(output)} for ${tokens} tokens.`);
        const own = { data: output.data, positions: tokens, start: first };
        this.copy(index, own, kept(index, position), length);
      });
    return { reads, keep };
  }

  forget(slot: number): void {
    this.slots.delete(slot);
  }

  private buffersFor(positions: number): Uint8Array[] {
    return this.tensors.map(({ heads, size }) => new Uint8Array(heads * size * positions));
  }

  private inputsFor(positions: number): Tensor[] {
    return this.tensors.map(({ past: name, dtype, heads, size }, index) => ({
      name,
      dtype,
      shape: isKeys(index) ? [heads, 1, size, positions] : [heads, 1, positions, size],
      data: at(this.scratch, index).subarray(0, heads * size * positions),
    }));
  }

  private copy(index: number, from: Span, to: Span, tokens: number): void {
    const { heads, size } = at(this.tensors, index);
    const [lines, width] = isKeys(index) ? [heads * size, 1] : [heads, size];
    for (let line = 0; line < lines; line++) {
      const start = (line * from.positions + from.start) * width;
      const bytes = from.data.subarray(start, start + tokens * width);
      to.data.set(bytes, (line * to.positions + to.start) * width);
    }
  }
}

const isKeys = (index: number): boolean => index % 2 === 0;
