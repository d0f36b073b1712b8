import { StagecoachError } from '../../../shared/errors.ts';
import type { Entry, Store } from '../../models/store.ts';

/**
 * The entry for a shard's tar. Like a peer's model, it keeps its id with only some of its files: so
 * further shards add to it, and its graphs are checked as a stranger's before they run.
 */
export function entryForShard(store: Store, entry: Entry, held: readonly string[]): Entry {
  // With the whole model here, the tar brings nothing: and a private one's files must stay private.
  if (store.entries().some(({ id, borrowed }) => id === entry.id && !borrowed)) return entry;
  if (entry.private) {
    throw new StagecoachError(
      'invalid_request',
      `A shard is a part of a shared model, so "${entry.name}" can't be private.`,
      'Add it with --no-private or another --name, or add your own copy of the whole model.',
      'private',
    );
  }
  store.noteFetched(held);
  return { ...entry, borrowed: true, from_shard: true };
}
