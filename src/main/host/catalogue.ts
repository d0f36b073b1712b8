// Where each of the catalogue's models would run and how fast, and which of them to start with.
import { setImmediate } from 'node:timers/promises';
import type { CatalogueEntry } from '../../shared/catalogue.ts';
import { at } from '../../shared/lists.ts';
import { unlessAborted } from '../../shared/waiting.ts';
import { estimateBytes } from '../machine/estimate.ts';
import { freeDiskBytes } from '../models/blobs.ts';
import { readCatalogue, type Offer } from '../models/catalogue/catalogue.ts';
import { blobsOf, totalBytes } from '../models/manifest.ts';
import type { OnlinePeer } from '../network/peers.ts';
import { contextOf } from '../placement/demand.ts';
import { memoryStatus } from './memory.ts';
import type { Call, Services } from './services.ts';

/** The starter leaves the rest of the memory limit for further chats and for a second model. */
const STARTER_MEMORY_SHARE = 0.8;
/** About twice as fast as people read. */
const CHAT_TOKENS_PER_S = 10;
/** The planner's guess is for an old laptop. Two cores of today's processors are twice as fast. */
const GUESS_CAUTION = 2;

type Judged = Omit<CatalogueEntry, 'starter'>;

export async function catalogueOf({ host, signal }: Call): Promise<CatalogueEntry[]> {
  const [offers, lenders] = await unlessAborted(
    Promise.all([readCatalogue(), host.network.survey()]),
    signal,
  );
  const entries: Judged[] = [];
  for (const offer of offers) {
    // A plan over many peers takes some milliseconds, and all of them together would hold up answers.
    await setImmediate(undefined, { signal });
    entries.push(judge(host, offer, lenders));
  }
  const ranks = offers.map((offer) => offer.starter_rank);
  const starter = starterAmong(entries, ranks, memoryStatus(host).capacity_bytes);
  return entries.map((entry) => ({ ...entry, starter: entry === starter }));
}

/** What the planner says of a model, once this PC's others are unloaded. */
function judge(host: Services, offer: Offer, lenders: readonly OnlinePeer[]): Judged {
  const { placer, ledger, store } = host;
  const { source, name, title, maker, licence, parameters, manifest } = offer;
  const settings = host.settings.current;
  const model = { id: source, name, manifest, isPrivate: false };
  const alone = placer.forecast({ model, peers: [] }, ledger.reservations);
  const forecast =
    alone ??
    (lenders.length > 0
      ? placer.forecast({ model, peers: lenders }, ledger.reservations)
      : undefined);
  const whole = {
    start: 0,
    end: manifest.blocks.length,
    context: contextOf(model, settings),
    slots: settings.parallel ?? 1,
  };
  const hasKernels = host.hardware.kernels.choose(settings) !== undefined;
  const towerBytes = offer.tower_bytes ?? 0;
  const downloadBytes = offer.download_bytes + towerBytes;
  const storedBytes = totalBytes(blobsOf(manifest)) + towerBytes;
  // The same file has the same name when it comes from LM Studio or from the hub's cache.
  const added = store
    .entries()
    .find(
      (one) =>
        one.fingerprints?.includes(source) === true ||
        (one.source_name ?? one.first_name ?? one.name) === name,
    );
  return {
    ...{ source, name, title, maker, licence, parameters },
    takes_pictures: towerBytes > 0,
    download_bytes: downloadBytes,
    stored_bytes: storedBytes,
    memory_bytes: estimateBytes(manifest, whole, hasKernels),
    fits: alone ? 'this_pc' : forecast ? 'network' : 'nowhere',
    fits_disk: downloadBytes + storedBytes <= freeDiskBytes(store.blobs.folder),
    tokens_per_s: forecast?.tokensPerS ?? null,
    speed_measured: forecast?.isMeasured ?? false,
    has_been_run: offer.has_been_run,
    added: added?.name ?? null,
  };
}

/** The one of the highest rank that fits with room to spare, and is fast enough. Else the smallest. */
function starterAmong(
  entries: readonly Judged[],
  ranks: readonly (number | undefined)[],
  limitBytes: number,
): Judged {
  const suits = (entry: Judged): boolean =>
    entry.fits === 'this_pc' &&
    entry.fits_disk &&
    entry.memory_bytes <= STARTER_MEMORY_SHARE * limitBytes &&
    (entry.tokens_per_s ?? 0) * (entry.speed_measured ? 1 : GUESS_CAUTION) >= CHAT_TOKENS_PER_S;
  const [best] = entries
    .map((entry, index) => ({ entry, rank: ranks[index] ?? 0 }))
    .filter(({ entry, rank }) => rank > 0 && suits(entry))
    .sort((a, b) => b.rank - a.rank);
  return best?.entry ?? at(entries, 0);
}
