import type { Pointer } from './library.ts';
import type { Session } from './session.ts';

const HOST_ACCESSIBLE = 5;

/**
 * On the `device`, values lie where a session computes with them. `shared` ones lie in memory that
 * the worker can write too: a plugin's own if it has such, or else the ordinary kind.
 */
export type Place = 'device' | 'shared';

/** Makes values that a provider reads without a copy, and owns them. */
export class Allocator {
  private readonly pointer: Pointer;
  private readonly isOwn: boolean;
  private readonly values = new Set<Pointer>();

  /** The values are for the session's `input`, or for others like it. */
  constructor(
    private readonly session: Session,
    input: string,
    place: Place,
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
  allocate(elementType: number, shape: readonly number[]): Pointer {
    const pointer = this.session.runtime.get(
      'CreateTensorAsOrtValue',
      this.pointer,
      BigInt64Array.from(shape, BigInt),
      shape.length,
      elementType,
    );
    this.values.add(pointer);
    return pointer;
  }

  free(pointer: Pointer): void {
    if (this.values.delete(pointer)) this.session.runtime.call('ReleaseValue', pointer);
  }

  release(): void {
    const { runtime } = this.session;
    for (const value of this.values) runtime.call('ReleaseValue', value);
    if (this.isOwn) runtime.call('ReleaseAllocator', this.pointer);
  }
}
