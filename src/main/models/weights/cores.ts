// An import converts several tensors side by side. Each goes piece by piece through reading,
// rounding, hashing and writing, so those steps overlap, and memory doesn't grow with the model.
import os from 'node:os';

/** With more cores than this, hashing on the one JavaScript thread is the limit. */
const MOST_CORES = 32;

/** Also the threads that the import's process needs. The extra ones wait for the disk. */
export const TENSORS_AT_ONCE = Math.min(os.availableParallelism(), MOST_CORES) + 4;

/** Maps items in order. After a failure no more are begun, and it throws once the others have ended. */
export async function onAllCores<Item, Result>(
  items: readonly Item[],
  convert: (item: Item) => Promise<Result>,
): Promise<Result[]> {
  const results: Result[] = [];
  const failures: unknown[] = [];
  const remaining = items.entries();
  const work = async (): Promise<void> => {
    for (const [index, item] of remaining) {
      if (failures.length > 0) return;
      results[index] = await convert(item);
    }
  };
  await Promise.all(
    Array.from({ length: TENSORS_AT_ONCE }, () =>
      work().catch((error: unknown) => failures.push(error)),
    ),
  );
  if (failures.length > 0) throw failures[0];
  return results;
}
