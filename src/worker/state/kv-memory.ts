import { findHanded, handedName, handedShape } from '../../shared/decoder/hand-over.ts';
import type { KvTensor } from '../../shared/decoder/state.ts';
import { asFloats } from '../../shared/tensor-values.ts';
import { byteCount, DTYPES, type Tensor } from '../../shared/tensor.ts';
import { Allocator, type Place } from '../runtime/allocator.ts';
import type { DeviceCopies } from '../runtime/device-copies.ts';
import type { Pointer } from '../runtime/library.ts';
import type { Session } from '../runtime/session.ts';
import { viewOf } from '../runtime/values.ts';
import { readTokens, writeTokens } from './kv.ts';
import type { Row } from './state.ts';

/** One slot's keys or values in one layer: `[1, heads, length, size]`. */
export interface KvBuffer extends Pick<KvTensor, 'dtype' | 'heads' | 'size'> {
  readonly pointer: Pointer;
  readonly length: number;
}

type Form = Omit<KvBuffer, 'pointer'>;

const shapeOf = ({ heads, length, size }: Form): number[] => [1, heads, length, size];
const keyOf = (form: Form): string => [form.dtype, ...shapeOf(form)].join();

/** The memory in which an accelerator's stage keeps all its keys and values. */
export class KvMemory {
  onFree: ((pointer: Pointer) => void) | undefined;
  private readonly allocator: Allocator;
  private readonly spares = new Map<string, KvBuffer[]>();

  /** The buffers lie where `session` wants its `input`. */
  constructor(
    private readonly session: Session,
    input: string,
    private readonly place: Place,
    private readonly copies: DeviceCopies,
  ) {
    this.allocator = new Allocator(session, input, place);
  }

  /** Its contents are undefined. */
  allocate({ dtype, heads, size }: Omit<Form, 'length'>, length: number): KvBuffer {
    const form = { dtype, heads, size, length };
    return { ...form, pointer: this.allocator.allocate(DTYPES[dtype].onnx, shapeOf(form)) };
  }

  free({ pointer }: KvBuffer): void {
    this.onFree?.(pointer);
    this.allocator.free(pointer);
  }

  /** A buffer for a run to write into. Segments run in turn, so one segment's worth serves them all. */
  takeSpare(form: Form): KvBuffer {
    return this.spares.get(keyOf(form))?.pop() ?? this.allocate(form, form.length);
  }

  keepSpare(buffer: KvBuffer): void {
    const key = keyOf(buffer);
    this.spares.set(key, [...(this.spares.get(key) ?? []), buffer]);
  }

  /** Only `shared` memory has views. */
  viewOf(buffer: KvBuffer): Uint8Array {
    return viewOf(this.session.runtime, buffer.pointer, byteCount(buffer.dtype, shapeOf(buffer)));
  }

  /** Gives `buffer` the first `tokens` positions of `source`, and zeros after them. */
  async fill(buffer: KvBuffer, source: KvBuffer | undefined, tokens: number): Promise<void> {
    const { dtype, heads, size, length } = buffer;
    const [isShared, shape] = [this.place === 'shared', shapeOf(buffer)];
    const data = isShared ? this.viewOf(buffer).fill(0) : new Uint8Array(byteCount(dtype, shape));
    if (source && tokens > 0) {
      const old = isShared ? this.viewOf(source) : await this.copies.read(source.pointer, dtype);
      const tokenBytes = byteCount(dtype, [size]);
      for (let head = 0; head < heads; head++) {
        const start = head * source.length * tokenBytes;
        data.set(old.subarray(start, start + tokens * tokenBytes), head * length * tokenBytes);
      }
    }
    if (!isShared) await this.copies.write(buffer.pointer, { dtype, shape, data });
  }

  /** Some tokens of a buffer, to hand over. */
  async read(tensor: KvTensor, buffer: KvBuffer, start: number, length: number): Promise<Tensor> {
    if (this.place === 'shared') return readTokens(tensor, this.viewOf(buffer), start, length);
    const { dtype, pointer } = buffer;
    const data = await this.copies.readTokens(pointer, dtype, start, length);
    return { name: handedName(tensor), dtype, shape: handedShape(tensor, length), data };
  }

  /** Puts in the tokens that were handed over. Resolves with the buffer that takes this one's place. */
  async write(
    tensor: KvTensor,
    buffer: KvBuffer,
    { position, length }: Row,
    handed: readonly Tensor[],
  ): Promise<KvBuffer> {
    if (this.place === 'shared') {
      writeTokens(tensor, this.viewOf(buffer), position, length, handed);
      return buffer;
    }
    const tokens = asFloats(findHanded(handed, tensor, length), buffer.dtype);
    const next = this.allocate(buffer, buffer.length);
    await this.copies
      .writeTokens(buffer.pointer, next.pointer, position, tokens)
      .catch((error: unknown) => {
        this.free(next);
        throw error;
      });
    this.free(buffer);
    return next;
  }

  release(): void {
    this.allocator.release();
  }
}
