import { sum } from '../../shared/lists.ts';
import type { Tensor } from '../../shared/tensor.ts';

interface Rows extends Pick<Tensor, 'dtype'> {
  /** The sizes after the batch's and the tokens'. */
  readonly rowShape: readonly number[];
  readonly rowBytes: number;
  bytes: Uint8Array;
  count: number;
}

/** The activations of one sequence that crossed some of its route's cuts, by the name of the tensor. */
export class ActivationLog {
  private readonly tensors = new Map<string, Rows>();

  get bytes(): number {
    return sum([...this.tensors.values()].map(({ bytes }) => bytes.length));
  }

  /** Takes a tensor of shape `[1, tokens, …]`, unless that would leave a gap before it. */
  write(position: number, { name, dtype, shape, data }: Tensor): void {
    const [, length = 1, ...rowShape] = shape;
    const rowBytes = data.length / length;
    const rows = this.tensors.get(name) ?? {
      dtype,
      rowShape,
      rowBytes,
      bytes: new Uint8Array(),
      count: 0,
    };
    if (position > rows.count || rowBytes !== rows.rowBytes) return;
    rows.count = Math.max(rows.count, position + length);
    if (rows.count * rowBytes > rows.bytes.length) {
      const grown = new Uint8Array(Math.ceil(1.5 * rows.count) * rowBytes);
      grown.set(rows.bytes);
      rows.bytes = grown;
    }
    rows.bytes.set(data, position * rowBytes);
    this.tensors.set(name, rows);
  }

  has(name: string, length: number): boolean {
    return (this.tensors.get(name)?.count ?? 0) >= length;
  }

  /** For a range that it `has`. */
  read(name: string, start: number, end: number): Tensor {
    const rows = this.tensors.get(name);
    if (!rows || rows.count < end) throw new RangeError(`The log has no "${name}" up to ${end}`);
    const { dtype, rowShape, rowBytes, bytes } = rows;
    const data = bytes.slice(start * rowBytes, end * rowBytes);
    return { name, dtype, shape: [1, end - start, ...rowShape], data };
  }

  /** A copy of its first tokens. */
  head(length: number): ActivationLog {
    const copy = new ActivationLog();
    for (const name of this.tensors.keys())
      if (this.has(name, length)) copy.write(0, this.read(name, 0, length));
    return copy;
  }

  /** Like `truncate`, but it also frees the memory. */
  shorten(position: number): void {
    for (const rows of this.tensors.values()) {
      rows.count = Math.min(rows.count, position);
      rows.bytes = rows.bytes.slice(0, rows.count * rows.rowBytes);
    }
  }

  /** Forgets every token from a position on. */
  truncate(position: number): void {
    for (const rows of this.tensors.values()) rows.count = Math.min(rows.count, position);
  }
}
