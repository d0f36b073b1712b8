import type { CatalogueEntry } from '../../shared/status.ts';
import type { Host } from '../host.ts';
import { estimateBytes } from '../machine/estimate.ts';
import { readCatalogue } from '../models/catalogue.ts';
import { blobsOf, totalBytes } from '../models/manifest.ts';
import { contextOf } from '../placement/demand.ts';

const CHECKPOINT_BYTES_PER_PARAMETER = 2;

/** The catalogue, with what the planner says of each model once this PC's others are unloaded. */
export async function catalogueOf({
  placer,
  network,
  ledger,
  settings,
}: Host): Promise<CatalogueEntry[]> {
  const lenders = await network.survey();
  return readCatalogue().map(({ source, parameters, model }) => {
    const { manifest, name } = model;
    const whole = {
      start: 0,
      end: manifest.blocks.length,
      context: contextOf(model, settings.current),
      slots: settings.current.parallel ?? 1,
    };
    const fitsWith = (peers: typeof lenders): boolean =>
      placer.canPlan({ model, peers }, ledger.reservations);
    return {
      source,
      name,
      parameters,
      download_bytes: parameters * CHECKPOINT_BYTES_PER_PARAMETER,
      stored_bytes: totalBytes(blobsOf(manifest)),
      memory_bytes: estimateBytes(manifest, whole),
      fits: fitsWith([]) ? 'this_pc' : fitsWith(lenders) ? 'network' : 'nowhere',
    };
  });
}
