// One-token steps on WebGPU, as replays of recorded commands. A recording is tied to the very buffers
// that it was made with, so the inputs and outputs have buffers of their own, and each slot a recording.
import type { DecoderLayout } from '../shared/decoder/layout.ts';
import { at } from '../shared/lists.ts';
import { describeTensor, DTYPES, type Tensor } from '../shared/tensor.ts';
import { Allocator } from './runtime/allocator.ts';
import type { Pointer } from './runtime/library.ts';
import type { Bound, Session } from './runtime/session.ts';
import { Value } from './runtime/values.ts';
import type { KvMemory } from './state/kv-memory.ts';

/** A tensor of the first step, and the buffer on the device that stands for it in later ones. */
interface Port extends Tensor {
  readonly pointer: Pointer;
}

export class CapturedSteps {
  private readonly allocator: Allocator;
  private ports: { inputs: Port[]; outputs: Port[] } | undefined;
  /** For each recording's id, the keys and values that it was made with. */
  private readonly recordings = new Map<number, readonly Pointer[]>();
  private lastId = 0;

  constructor(
    private readonly session: Session,
    private readonly layout: DecoderLayout,
    memory: KvMemory,
  ) {
    this.allocator = new Allocator(session, at(layout.state, 0).past, 'device');
    // A recording would keep a freed buffer alive, and a new buffer may get the same address.
    memory.onFree = (pointer) => {
      for (const [id, buffers] of this.recordings) if (buffers.includes(pointer)) this.drop(id);
    };
  }

  /** Runs a step of one token. It can't be cancelled, which could leave half a recording. */
  async run(all: readonly Tensor[], { reads, writes }: Bound): Promise<Tensor[]> {
    const { session, ports, layout } = this;
    // The CPU reads which logits are wanted. With one token, that never changes.
    const onCpu = all.filter(({ name }) =>
      layout.feeds.some((feed) => feed.name === name && feed.role.startsWith('logits_')),
    );
    const inputs = all.filter((input) => !onCpu.includes(input));
    if (!ports || formOf(inputs) !== formOf(ports.inputs)) {
      const outputs = await session.run(all, undefined, { reads, writes });
      this.ports ??= { inputs: this.portsFor(inputs), outputs: this.portsFor(outputs) };
      return outputs;
    }
    const id = this.idFor(reads.flatMap((held) => ('pointer' in held ? held.pointer : [])));
    const outputs = ports.outputs.map(({ name, dtype, shape, data }) => ({
      ...{ name, dtype, shape },
      data: new Uint8Array(data.length),
    }));
    try {
      await this.copy(inputs, 'to', ports.inputs);
      await session.run(onCpu, undefined, {
        reads: [...reads, ...ports.inputs],
        writes: [...writes, ...ports.outputs],
        recording: id,
      });
      await this.copy(outputs, 'from', ports.outputs);
    } catch (error) {
      this.drop(id);
      throw error;
    }
    return outputs;
  }

  /** The recordings end with the session. */
  dispose(): void {
    this.recordings.clear();
    this.allocator.release();
  }

  private portsFor(tensors: readonly Tensor[]): Port[] {
    return tensors.map((tensor) => ({
      ...tensor,
      pointer: this.allocator.allocate(DTYPES[tensor.dtype].onnx, tensor.shape),
    }));
  }

  private idFor(buffers: readonly Pointer[]): number {
    for (const [id, known] of this.recordings) if (known[0] === buffers[0]) return id;
    this.recordings.set(++this.lastId, buffers);
    return this.lastId;
  }

  private drop(id: number): void {
    const { runtime, pointer } = this.session;
    this.recordings.delete(id);
    runtime.call('SessionReleaseCapturedGraph', pointer, id);
  }

  private async copy(
    tensors: readonly Tensor[],
    way: 'to' | 'from',
    ports: readonly Port[],
  ): Promise<void> {
    const { runtime } = this.session;
    const values = tensors.map((tensor) => new Value(runtime, tensor));
    const sides = [values, ports].map((side) =>
      BigUint64Array.from(side.map((one) => one.pointer)),
    );
    if (way === 'from') sides.reverse();
    try {
      await runtime.callAsync('CopyTensors', runtime.environment, ...sides, null, ports.length);
    } finally {
      for (const value of values) value.release();
    }
  }
}

function formOf(tensors: readonly Tensor[]): string {
  return tensors.map((tensor) => `${tensor.name} ${describeTensor(tensor)}`).join();
}
