// A LoRA adapter is a model that points to its base. It has a block for each of the base's blocks,
// whose `graph` is a list of updates in JSON, and whose one file of weights has their values.
import { bytesOfUpdates, updatesSchema, type Update } from '../../shared/decoder/adapters.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { MIB } from '../../shared/sizes.ts';
import type { Progress } from '../../shared/status.ts';
import type { Blobs } from './blobs.ts';
import {
  isDecoder,
  totalBytes,
  type AdapterManifest,
  type Block,
  type LanguageManifest,
  type Manifest,
  type Model,
} from './manifest.ts';
import type { BlockRange } from './part.ts';

/** The values of one layer pass through the host's memory whole. */
export const MAX_ADAPTER_BLOCK_BYTES = 256 * MIB;
export const MAX_UPDATE_LIST_BYTES = MIB / 16;

export interface AdapterWatch {
  readonly signal: AbortSignal;
  readonly onProgress?: (progress: Progress) => void;
}

/** An adapter, as a request brings it to its base's stages. */
export interface Adapter extends Model<AdapterManifest> {
  /** Whether it is private now. The owner may change that while a request runs. */
  readonly staysHere: () => boolean;
  /** Gets the files for some blocks, and keeps them on the disk until the result is called. */
  readonly provide: (range: BlockRange, watch: AdapterWatch) => Promise<() => unknown>;
}

export function isAdapterModel(model: Model): model is Model<AdapterManifest> {
  return model.manifest.kind === 'adapter';
}

/** Whether it changes any of these blocks. */
export function touches({ blocks }: AdapterManifest, { start, end }: BlockRange): boolean {
  return blocks.slice(start, end).some(({ weights }) => weights.length > 0);
}

/** What a step for this part says of its adapter. */
export function adapterIdFor(adapter: Adapter | undefined, part: BlockRange): string | undefined {
  return adapter && touches(adapter.manifest, part) ? adapter.id : undefined;
}

export function misfit(reason: string): StagecoachError {
  return new StagecoachError(
    'manifest_invalid',
    `The adapter does not fit its base: ${reason}.`,
    'Add the adapter again.',
  );
}

export function adapterRemoved(): StagecoachError {
  return new StagecoachError('stage_closed', 'The adapter was removed or replaced.', 'Try again.');
}

/** Throws unless the adapter was made for this model. A peer may have written its manifest. */
export function checkBase(
  { base, blocks }: AdapterManifest,
  model: Model,
): asserts model is Model<LanguageManifest> {
  if (base !== model.id || !isDecoder(model.manifest)) throw misfit('it is for another model');
  if (blocks.length !== model.manifest.blocks.length) throw misfit('it has other layers');
  if (blocks.at(-1)?.weights.length !== 0) throw misfit('it changes the head');
}

export async function readUpdates(blobs: Blobs, { graph, weights }: Block): Promise<Update[]> {
  const text = (await blobs.read(graph.hash)).toString();
  let updates: Update[];
  try {
    updates = updatesSchema.parse(JSON.parse(text));
  } catch {
    throw misfit("a layer's list of updates can't be read");
  }
  if (bytesOfUpdates(updates) === totalBytes(weights)) return updates;
  throw misfit("a layer's values do not have the size that its updates call for");
}

/** The base's manifest, with the tokenizer, template and defaults that the adapter brings. */
export function withAdapterText(
  base: LanguageManifest,
  adapter?: AdapterManifest,
): LanguageManifest {
  if (!adapter) return base;
  return {
    ...base,
    tokenizer: adapter.tokenizer ?? base.tokenizer,
    tokenizer_config: adapter.tokenizer_config ?? base.tokenizer_config,
    end_tokens: [...new Set([...base.end_tokens, ...adapter.end_tokens])],
    sampling: adapter.sampling ?? base.sampling,
  };
}

/** Undefined for any model but an adapter. */
export function baseIdOf(manifest: Manifest | undefined): string | undefined {
  return manifest?.kind === 'adapter' ? manifest.base : undefined;
}
