import type { DecoderLayout } from '../../shared/decoder/layout.ts';
import { isStatic } from '../../shared/decoder/state.ts';
import { at, sum } from '../../shared/lists.ts';
import { findTensor, type Tensor } from '../../shared/tensor.ts';
import { adapterIdFor, type Adapter } from '../models/adapter.ts';
import { chunkTokensOf, type DecoderStage } from '../stages/stage.ts';
import { stepEnd, withPictures, type PictureSpan } from './picture-spans.ts';

interface Rows extends Pick<Tensor, 'dtype'> {
  /** The sizes after the batch's and the tokens'. */
  readonly rowShape: readonly number[];
  readonly rowBytes: number;
  bytes: Uint8Array;
  count: number;
}

/** The activations of one sequence that went to peers or came from them. Repairs and spot checks replay them. */
export class ActivationLog {
  /** With LongRoPE: whether the sequence is computed as a long text, as a replay must be too. */
  isLong = false;
  pictures: readonly PictureSpan[] = [];
  /** What the sequence's static state is computed from, if its model has any. */
  encoded: Tensor | undefined;
  private readonly tensors = new Map<string, Rows>();
  /** A size holds for a whole step, and not for each token, so only the same step can use it again. */
  private readonly sizes = new Map<string, Tensor>();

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

  writeSize(start: number, end: number, size: Tensor): void {
    // A copy, since the tensor may be a view of a whole frame.
    this.sizes.set(`${start}-${end} ${size.name}`, { ...size, data: Uint8Array.from(size.data) });
  }

  /** What a step at this position brings a stage for its static state. */
  encodedFor({ state }: DecoderLayout, position: number): Tensor[] {
    return this.encoded && position === 0 && state.some(isStatic) ? [this.encoded] : [];
  }

  has(name: string, length: number): boolean {
    return (this.tensors.get(name)?.count ?? 0) >= length;
  }

  /** Throws unless the log has the tensor for those tokens. */
  read(name: string, start: number, end: number): Tensor {
    const size = this.sizes.get(`${start}-${end} ${name}`);
    if (size) return size;
    const rows = this.tensors.get(name);
    if (!rows || rows.count < end) throw new RangeError(`The log has no "${name}" up to ${end}`);
    const { dtype, rowShape, rowBytes, bytes } = rows;
    const data = bytes.slice(start * rowBytes, end * rowBytes);
    return { name, dtype, shape: [1, end - start, ...rowShape], data };
  }

  /** A copy of the log's first `length` tokens. With `names`, it has only those tensors. */
  head(length: number, names: readonly string[] = [...this.tensors.keys()]): ActivationLog {
    const copy = new ActivationLog();
    copy.isLong = this.isLong;
    copy.pictures = this.pictures;
    copy.encoded = this.encoded;
    for (const name of names) if (this.has(name, length)) copy.write(0, this.read(name, 0, length));
    for (const [key, size] of this.sizes) if (names.includes(size.name)) copy.sizes.set(key, size);
    return copy;
  }

  /** Like `truncate`, but it also frees the memory. */
  shorten(position: number): void {
    this.truncate(position);
    for (const rows of this.tensors.values())
      rows.bytes = rows.bytes.slice(0, rows.count * rows.rowBytes);
  }

  /** Forgets every token from a position on. */
  truncate(position: number): void {
    for (const rows of this.tensors.values()) rows.count = Math.min(rows.count, position);
  }
}

export interface Replay {
  readonly sequence: string;
  /** For each stage, the position from which it runs. By default, all run from the start. */
  readonly starts?: readonly number[];
  readonly length: number;
  readonly epoch: number;
  /** The sequence's adapter. The caller holds it on the stages. */
  readonly adapter: Adapter | undefined;
  readonly signal: AbortSignal;
}

/** Runs a sequence's first tokens through stages again. Their inputs come from the log, and their outputs go into it. */
export async function replay(
  stages: readonly DecoderStage[],
  log: ActivationLog,
  { sequence, starts = stages.map(() => 0), length, epoch, adapter, signal }: Replay,
): Promise<void> {
  const chunkTokens = chunkTokensOf(at(stages, 0).model.manifest);
  const long = log.isLong || undefined;
  for (let position = Math.min(...starts), end; position < length; position = end) {
    end = Math.min(position + chunkTokens, length, ...starts.filter((start) => start > position));
    end = stepEnd(log.pictures, position, end);
    const made = new Map<string, Tensor>();
    for (const [index, stage] of stages.entries()) {
      if (at(starts, index) > position) continue;
      const { inputs, outputs } = stage.layout;
      const tensors = inputs.map((name) => made.get(name) ?? log.read(name, position, end));
      tensors.push(...log.encodedFor(stage.layout, position));
      const own = { sequence, adapter: adapterIdFor(adapter, stage.part) };
      const step = { ...own, position, length: end - position, tensors, long };
      const result = at(
        await stage.step([withPictures(step, stage, log.pictures)], epoch, signal),
        0,
      );
      for (const name of outputs) {
        const tensor = findTensor(result.tensors, name);
        made.set(name, tensor);
        if (stage.perToken.has(name)) log.write(position, tensor);
        else log.writeSize(position, end, tensor);
      }
    }
  }
}
