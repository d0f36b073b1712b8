import { tensorOf } from '../../shared/tensor-values.ts';
import { DTYPES, type Dtype, type Tensor } from '../../shared/tensor.ts';
import type { Pointer, Runtime } from './library.ts';
import { openSession, type SessionSettings } from './open-session.ts';
import type { Session } from './session.ts';

/**
 * DirectML gives each session a queue of its own, and a run returns before that has been worked off
 * unless it reads a result back. So each copy also passes this number through the device.
 */
const FENCE: Tensor = { name: 'fence', dtype: 'float32', shape: [1], data: new Uint8Array(4) };

/** Each operator's inputs, with their types where those are not the data's. */
const COPIES = {
  Identity: { source: undefined },
  Gather: { source: undefined, indices: 'int64' },
  ScatterND: { source: undefined, indices: 'int64', updates: undefined },
} as const;
type Copy = keyof typeof COPIES;
/** Of `[1, heads, tokens, size]`. */
const TOKEN_AXIS = 2;

/** Copies to and from a device's memory. The runtime does that only for a run, so this runs graphs of one operator. */
export class DeviceCopies {
  private readonly sessions = new Map<string, Session>();

  constructor(
    private readonly runtime: Runtime,
    private readonly settings: SessionSettings,
  ) {}

  async read(pointer: Pointer, dtype: Dtype): Promise<Uint8Array> {
    const session = await this.sessionFor('Identity', dtype);
    const [copy] = await session.run([FENCE], undefined, { reads: [{ name: 'source', pointer }] });
    return copy?.data ?? new Uint8Array();
  }

  /** The value at `pointer` must have the tensor's type and shape. */
  async write(pointer: Pointer, tensor: Omit<Tensor, 'name'>): Promise<void> {
    const session = await this.sessionFor('Identity', tensor.dtype);
    const inputs = [{ ...tensor, name: 'source' }, FENCE];
    await session.run(inputs, undefined, { writes: [{ name: 'source/copy', pointer }] });
  }

  /** Some tokens of keys or values. Only those leave the device. */
  async readTokens(
    pointer: Pointer,
    dtype: Dtype,
    start: number,
    length: number,
  ): Promise<Uint8Array> {
    const session = await this.sessionFor('Gather', dtype);
    const tokens = Array.from({ length }, (_, index) => start + index);
    const inputs = [tensorOf('indices', 'int64', [length], tokens), FENCE];
    const [copy] = await session.run(inputs, undefined, { reads: [{ name: 'source', pointer }] });
    return copy?.data ?? new Uint8Array();
  }

  /** Makes `target` a copy of `source` that has these tokens from `start` on. No provider promises to do that in place. */
  async writeTokens(
    source: Pointer,
    target: Pointer,
    start: number,
    tokens: Tensor,
  ): Promise<void> {
    const session = await this.sessionFor('ScatterND', tokens.dtype);
    const [, heads = 0, length = 0] = tokens.shape;
    const places = Array.from({ length: heads * length }, (_, index) => [
      ...[0, Math.floor(index / length)],
      start + (index % length),
    ]);
    const indices = tensorOf('indices', 'int64', [1, heads, length, 3], places.flat());
    await session.run([indices, { ...tokens, name: 'updates' }, FENCE], undefined, {
      reads: [{ name: 'source', pointer: source }],
      writes: [{ name: 'source/copy', pointer: target }],
    });
  }

  release(): void {
    for (const session of this.sessions.values()) session.release();
    this.sessions.clear();
  }

  private async sessionFor(copy: Copy, dtype: Dtype): Promise<Session> {
    const key = `${copy} ${dtype}`;
    const session =
      this.sessions.get(key) ??
      (await openSession(this.runtime, await copyingGraph(copy, dtype), this.settings));
    this.sessions.set(key, session);
    return session;
  }
}

async function copyingGraph(opType: Copy, dtype: Dtype): Promise<Uint8Array> {
  // Imported only here, so that a worker on the CPU never loads ONNX's large schema.
  const { create, toBinary } = await import('@bufbuild/protobuf');
  const { AttributeProto_AttributeType: Kind, ModelProtoSchema } = await import('onnx-buf');
  const { declare } = await import('../../shared/onnx/declare.ts');
  const inputs = Object.entries<Dtype | undefined>({ ...COPIES[opType], fence: FENCE.dtype });
  const outputs = Object.entries({ 'source/copy': dtype, 'fence/copy': FENCE.dtype });
  const axis = { name: 'axis', type: Kind.INT, i: BigInt(TOKEN_AXIS) };
  const graph = {
    name: 'copy',
    node: [
      {
        ...{ opType, input: Object.keys(COPIES[opType]), output: ['source/copy'] },
        attribute: opType === 'Gather' ? [axis] : [],
      },
      { opType: 'Identity', input: ['fence'], output: ['fence/copy'] },
    ],
    input: inputs.map(([name, type = dtype]) => declare(name, DTYPES[type].onnx, null)),
    output: outputs.map(([name, type]) => declare(name, DTYPES[type].onnx, null)),
  };
  const model = { irVersion: 8n, opsetImport: [{ version: 17n }], graph };
  return toBinary(ModelProtoSchema, create(ModelProtoSchema, model));
}
