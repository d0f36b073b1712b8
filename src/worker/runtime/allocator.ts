import { DTYPES, type Dtype } from '../../shared/tensor.ts';
import type { Pointer } from './library.ts';
import type { Session } from './session.ts';

const HOST_ACCESSIBLE = 5;

/** Makes values that a provider reads without a copy, and owns them. */
export class Allocator {
  private readonly pointer: Pointer;
  private readonly isOwn: boolean;
  private readonly values: Pointer[] = [];

  /**
   * On the `device`, they lie where the session computes with `input`. `shared` ones lie in memory
   * that the worker can write too: a plugin's own if it has such, or else the ordinary kind.
   */
  constructor(
    private readonly session: Session,
    input: string,
    place: 'device' | 'shared',
  ) {
    const { runtime, inputs } = session;
    const ask = (
      name: 'SessionGetMemoryInfoForInputs' | 'SessionGetEpDeviceForInputs',
    ): Pointer => {
      const answers = new BigUint64Array(inputs.length);
      runtime.call(name, session.pointer, answers, answers.length);
      return answers[inputs.findIndex((port) => port.name === input)] ?? 0n;
    };
    const device = place === 'shared' && ask('SessionGetEpDeviceForInputs');
    const memory =
      place === 'device'
        ? ask('SessionGetMemoryInfoForInputs')
        : device && runtime.read('EpDevice_MemoryInfo', device, HOST_ACCESSIBLE);
    this.isOwn = Boolean(memory);
    this.pointer = memory
      ? runtime.get('CreateAllocator', session.pointer, memory)
      : runtime.get('GetAllocatorWithDefaultOptions');
  }

  /** Its contents are undefined. */
  allocate(dtype: Dtype, shape: readonly number[]): { pointer: Pointer } {
    const pointer = this.session.runtime.get(
      'CreateTensorAsOrtValue',
      this.pointer,
      BigInt64Array.from(shape, BigInt),
      shape.length,
      DTYPES[dtype].onnx,
    );
    this.values.push(pointer);
    return { pointer };
  }

  release(): void {
    const { runtime } = this.session;
    for (const value of this.values) runtime.call('ReleaseValue', value);
    if (this.isOwn) runtime.call('ReleaseAllocator', this.pointer);
  }
}
