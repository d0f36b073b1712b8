// A host's copies of state on its way between two workers. New memory costs more than the copying does,
// in page faults and in garbage collection, so a copy that has been passed on serves the next piece.
import type { Tensor } from '../../shared/tensor.ts';

const inUse = new WeakSet<ArrayBufferLike>();
/** The garbage collector takes them when no state has passed for a while. */
let spent: WeakRef<ArrayBufferLike>[] = [];

/** Its contents are undefined. */
export function stateBuffer(bytes: number): Uint8Array {
  spent = spent.filter((held) => held.deref());
  const index = spent.findIndex((held) => (held.deref()?.byteLength ?? -1) >= bytes);
  const reused = index < 0 ? undefined : spent.splice(index, 1)[0]?.deref();
  const buffer = reused ?? Buffer.allocUnsafeSlow(bytes).buffer;
  inUse.add(buffer);
  return new Uint8Array(buffer, 0, bytes);
}

/** Nothing may read these tensors afterwards, nor any that were read along with them. */
export function markSpent(tensors: readonly Tensor[]): void {
  for (const { data } of tensors)
    if (inUse.delete(data.buffer)) spent.push(new WeakRef(data.buffer));
}
