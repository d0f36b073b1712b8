import { uniqueBy } from '../../shared/lists.ts';
import type { LayerMap } from '../../shared/status.ts';
import { layerCount } from '../models/manifest.ts';
import { layersOf } from '../models/part.ts';
import type { Store } from '../models/store.ts';
import type { LocalStage } from '../stages/local-stage.ts';
import type { Loan } from './loan.ts';
import type { OnlinePeer } from './peers.ts';

interface Holders {
  readonly stages: readonly LocalStage[];
  readonly loans: readonly Loan[];
  readonly peers: readonly OnlinePeer[];
}

/** Who holds which layers, of each language model that this host has or lends to. */
export function layerMaps(store: Store, { stages, loans, peers }: Holders): LayerMap[] {
  const own = stages.map((stage) => stage.status()).filter(({ lent }) => !lent);
  const models = [...store.entries(), ...loans.map(({ model }) => model)];
  return uniqueBy(models, ({ id }) => id).flatMap(({ id, name }) => {
    const manifest = store.knownManifest(id);
    if (manifest?.kind !== 'language') return [];
    const names = store.entries().flatMap((entry) => (entry.id === id ? entry.name : []));
    const here = [
      ...own.filter(({ model }) => names.includes(model)).map(({ layers }) => layers),
      ...loans.filter(({ model }) => model.id === id).map(({ part }) => layersOf(manifest, part)),
    ].map((layers) => ({ peer: null, layers }));
    const there = peers.flatMap(({ id: peerId, advert }) =>
      advert.loaded
        .filter(({ model }) => model === id)
        .map(({ part }) => ({
          peer: { id: peerId, name: advert.name },
          layers: layersOf(manifest, part),
        })),
    );
    const spans = [...here, ...there]
      .flatMap(({ peer, layers }) => (layers ? { peer, layers } : []))
      .sort((a, b) => a.layers[0] - b.layers[0]);
    return { model: name, layers: layerCount(manifest.blocks), spans };
  });
}
