import { uniqueBy } from '../../shared/lists.ts';
import type { LayerMap } from '../../shared/network.ts';
import { layerCount } from '../models/manifest.ts';
import { layersOf } from '../models/part.ts';
import type { Store } from '../models/store.ts';
import type { LocalStage } from '../stages/local-stage.ts';
import type { Advert } from './adverts/advert.ts';
import type { Loan } from './loans/loan.ts';
import type { OnlinePeer } from './peers.ts';

interface Holders {
  readonly stages: readonly LocalStage[];
  readonly loans: readonly Loan[];
  readonly peers: readonly OnlinePeer[];
}

/** The layers that this host holds for its own requests, each with its model's id. */
export function ownLayers(store: Store, stages: readonly LocalStage[]): Advert['own'] {
  return stages.flatMap((stage) => {
    const { model, layers, lent, role } = stage.status();
    const entry = store.entries().find(({ name }) => name === model);
    return entry && layers && !lent && role !== 'prefill' ? { model: entry.id, layers } : [];
  });
}

/** Who holds which layers, for each model with layers that this host has or runs for others. */
export function layerMaps(store: Store, { stages, loans, peers }: Holders): LayerMap[] {
  const own = ownLayers(store, stages);
  const loaded = loans.map((loan) => loan.advert());
  const models = [...store.entries(), ...loans.map(({ model }) => model)];
  return uniqueBy(models, ({ id }) => id).flatMap(({ id, name }) => {
    const manifest = store.knownManifest(id);
    const total = layerCount(manifest?.blocks ?? []);
    if (!manifest || total === 0) return [];
    const spansOf = (
      peer: LayerMap['spans'][number]['peer'],
      held: Pick<Advert, 'own' | 'loaded'>,
    ): LayerMap['spans'] =>
      [...held.own, ...held.loaded]
        .filter(({ model }) => model === id)
        .map((one) => ('part' in one ? layersOf(manifest, one.part) : one.layers))
        .flatMap((layers) => (layers ? { peer, layers } : []));
    const spans = peers
      .flatMap(({ id: peerId, advert }) => spansOf({ id: peerId, name: advert.name }, advert))
      .concat(spansOf(null, { own, loaded }))
      .sort((a, b) => a.layers[0] - b.layers[0]);
    return { model: name, layers: total, spans };
  });
}
