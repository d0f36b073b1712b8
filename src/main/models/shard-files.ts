import { z } from 'zod';
import { StagecoachError } from '../../shared/errors.ts';
import { uniqueBy } from '../../shared/lists.ts';
import type { ShardName } from '../../shared/settings.ts';
import {
  hashSchema,
  layerCount,
  textFilesOf,
  type BlobRef,
  type LanguageManifest,
  type Manifest,
} from './manifest.ts';
import { filesOfPart, type BlockRange } from './part.ts';

/** The index of a shard's tar. It lies beside a `blobs/HASH` for the manifest and for each of the shard's files. */
export const SHARD_INDEX = 'shard.json';

export const shardIndexSchema = z.object({
  version: z.literal(1),
  model: z.string(),
  id: hashSchema,
  shard_start: z.int().nonnegative(),
  shard_end: z.int().nonnegative(),
});
export type ShardIndex = z.infer<typeof shardIndexSchema>;

/** A shard from layer 0 has the embedding, and one with the last layer has the head. */
export interface ShardBlocks {
  readonly manifest: LanguageManifest;
  readonly embedding: BlockRange | undefined;
  readonly layers: BlockRange;
  readonly head: BlockRange | undefined;
}

/** Throws unless the model has these layers, and can be cut at them. */
export function blocksOfShard(manifest: Manifest, { model, first, last }: ShardName): ShardBlocks {
  const count = layerCount(manifest.blocks);
  if (manifest.kind === 'adapter') {
    const message = `"${model}" is an adapter, and a shard's routes have no way to name one.`;
    throw new StagecoachError('wrong_model_kind', message, 'Name its base, or a merged model.');
  }
  if (manifest.kind !== 'language' || manifest.blocks.length !== count + 2) {
    throw new StagecoachError(
      'wrong_model_kind',
      `"${model}" is not a language model that is cut into layers, so it has no shards.`,
      'Name another model.',
    );
  }
  if (first > last || last >= count) {
    throw new StagecoachError(
      'invalid_setting',
      `"${model}" has the layers 0 to ${count - 1}, and not ${first} to ${last}.`,
      'A shard includes its END: name layers that the model has.',
    );
  }
  return {
    manifest,
    embedding: first === 0 ? { start: 0, end: 1 } : undefined,
    layers: { start: first + 1, end: last + 2 },
    head: last === count - 1 ? { start: count + 1, end: count + 2 } : undefined,
  };
}

/** All that a host must store to serve a shard, but for the manifest. */
export function filesOfShard({ manifest, embedding, layers, head }: ShardBlocks): BlobRef[] {
  const range = { start: (embedding ?? layers).start, end: (head ?? layers).end };
  return uniqueBy([...filesOfPart(manifest, range), ...textFilesOf(manifest)], ({ hash }) => hash);
}
