import { DTYPES, type Dtype, type Tensor } from '../../shared/tensor.ts';
import type { Pointer, Runtime } from './library.ts';
import { openSession, type SessionSettings } from './open-session.ts';
import type { Session } from './session.ts';

/**
 * DirectML gives each session a queue of its own, and a run returns before that has been worked off
 * unless it reads a result back. So each copy also passes this number through the device.
 */
const FENCE: Tensor = { name: 'fence', dtype: 'float32', shape: [1], data: new Uint8Array(4) };

/** Copies to and from a device's memory. The runtime does that only for a run, so this runs an `Identity`. */
export class DeviceCopies {
  private readonly sessions = new Map<Dtype, Session>();

  constructor(
    private readonly runtime: Runtime,
    private readonly settings: SessionSettings,
  ) {}

  async read(pointer: Pointer, dtype: Dtype): Promise<Uint8Array> {
    const session = await this.sessionFor(dtype);
    const [copy] = await session.run([FENCE], undefined, { reads: [{ name: 'source', pointer }] });
    return copy?.data ?? new Uint8Array();
  }

  /** The value at `pointer` must have the tensor's type and shape. */
  async write(pointer: Pointer, tensor: Omit<Tensor, 'name'>): Promise<void> {
    const session = await this.sessionFor(tensor.dtype);
    const inputs = [{ ...tensor, name: 'source' }, FENCE];
    await session.run(inputs, undefined, { writes: [{ name: 'source/copy', pointer }] });
  }

  release(): void {
    for (const session of this.sessions.values()) session.release();
    this.sessions.clear();
  }

  private async sessionFor(dtype: Dtype): Promise<Session> {
    const session =
      this.sessions.get(dtype) ??
      (await openSession(this.runtime, await copyingGraph(dtype), this.settings));
    this.sessions.set(dtype, session);
    return session;
  }
}

async function copyingGraph(dtype: Dtype): Promise<Uint8Array> {
  // Imported only here, so that a worker on the CPU never loads ONNX's large schema.
  const { create, toBinary } = await import('@bufbuild/protobuf');
  const { ModelProtoSchema } = await import('onnx-buf');
  const { declare } = await import('../../shared/onnx/declare.ts');
  const ports = [{ name: 'source', dtype }, FENCE];
  const graph = {
    name: 'copy',
    node: ports.map(({ name }) => ({
      opType: 'Identity',
      input: [name],
      output: [`${name}/copy`],
    })),
    input: ports.map((port) => declare(port.name, DTYPES[port.dtype].onnx, null)),
    output: ports.map((port) => declare(`${port.name}/copy`, DTYPES[port.dtype].onnx, null)),
  };
  const model = { irVersion: 8n, opsetImport: [{ version: 17n }], graph };
  return toBinary(ModelProtoSchema, create(ModelProtoSchema, model));
}
