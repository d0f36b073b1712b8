// Copies state between the order in which a manifest declares it and the order in which our kernels keep it.
// native/hand-over.c does the work, and trusts these sizes.
import type { PagedCache } from '../../shared/decoder/state.ts';
import { kernelLibrary } from '../../shared/kernel-library.ts';
import { at } from '../../shared/lists.ts';
import type { NativeFunction } from '../../shared/native.ts';
import { byteCount } from '../../shared/tensor.ts';

/** Into the kernels' memory, or out of it. */
type Way = 'in' | 'out';

/** Some tokens of one page: where they start in it and in the handed tensors, and how many they are. */
interface Tokens {
  readonly inPage: number;
  readonly inSides: number;
  readonly count: number;
}

const bound = new Map<string, NativeFunction>();

function copy(name: string, way: Way, buffers: Uint8Array[], sizes: readonly number[]): void {
  const native =
    bound.get(name) ??
    kernelLibrary()?.func(`stagecoach_copy_${name}`, 'void', [
      'bool',
      ...buffers.map(() => 'void *'),
      ...sizes.map(() => 'size_t'),
    ]);
  if (!native) throw new RangeError('This system has no kernels');
  bound.set(name, native);
  native(way === 'in', ...buffers, ...sizes);
}

/** Copies tokens of a page. The `sides` are the keys and the values, as `[heads, tokens, size]` in float16. */
export function copyPage(
  way: Way,
  { heads, size }: PagedCache,
  page: Uint8Array,
  sides: readonly Uint8Array[],
  { inPage, inSides, count }: Tokens,
): void {
  const length = at(sides, 0).length / byteCount('float16', [heads, size]);
  copy('page', way, [page, ...sides], [heads, length, size, inPage, inSides, count]);
}

/** Copies a convolution's `[channels, tokens]`, or the delta rule's `[heads, key size, value size]`, in float32. */
export function copyRecurrent(
  way: Way,
  shape: readonly number[],
  pooled: Uint8Array,
  handed: Uint8Array,
): void {
  if (![2, 3].includes(shape.length)) throw new RangeError('No kernel keeps such a state');
  copy(shape.length === 2 ? 'convolution' : 'delta_rule', way, [pooled, handed], shape);
}
