// Works out each host's capacity from its advert.
import { sum } from '../../../shared/lists.ts';
import { isQuantized } from '../../models/quantized-blocks.ts';
import type { Shortfall } from '../../machine/charge.ts';
import { hasStaticState, type Model } from '../../models/manifest.ts';
import type { Part } from '../../models/part.ts';
import { hasExperts } from '../../models/reads.ts';
import type { Advert, DeviceOffer, Rates } from '../../network/adverts/advert.ts';
import type { OnlinePeer } from '../../network/peers.ts';
import { layersIn, type Capacity, type RatedDevice } from './capacity.ts';
import { Costs } from './costs.ts';

/** Bytes a second for what has not been measured: a laptop's CPU, its Wi-Fi, and a relay. */
const USUAL = { decode: 15e9, prefill: 75e9, network: 20e6, relayed: 2e6 };
/** A peer works at low priority, and may leave. It must be this much faster to be preferred. */
const PEER_SLOWNESS = 1.5;

export type Lender = Pick<OnlinePeer, 'id' | 'advert' | 'rttMs' | 'isRelayed'>;

/** What this host knows of itself. */
export interface Here extends Pick<Capacity, 'freeBytes' | 'maxLayers' | 'stored' | 'shortfall'> {
  readonly devices: readonly DeviceOffer[];
  readonly networkBytesPerS: number | null;
}

/** Gives a device the speeds that the model will get on it. */
type Rater = (offer: DeviceOffer | undefined, slowness: number) => RatedDevice;

/** The same lender, as if it had none of our kernels. */
export function withRuntimeKernels({ id, advert, rttMs, isRelayed }: Lender): Lender {
  const devices = advert.devices.map((offer) => ({ ...offer, with_kernels: undefined }));
  return { id, advert: { ...advert, devices }, rttMs, isRelayed };
}

/** The capacity of this host, and of each peer that would run the model. */
export function capacitiesOf(
  model: Model,
  here: Here,
  peers: readonly Lender[],
): { here: Capacity; peers: Capacity[] } {
  const lenders = peers.filter(
    ({ advert }) => advert.contributing && (advert.approved?.includes(model.id) ?? true),
  );
  const usesKernels = isQuantized(model.manifest);
  const ratesOf = (offer: DeviceOffer): Rates =>
    usesKernels ? (offer.with_kernels ?? offer) : offer;
  const lent = lenders.flatMap(({ advert }) => advert.devices);
  // Until both have been measured, a peer is taken to be no faster than this host.
  const assumed = (phase: 'decode' | 'prefill'): { own: number; peer: number } => {
    const measured = (devices: readonly DeviceOffer[]): number[] =>
      devices
        .map((device) => ratesOf(device)[`${phase}_bytes_per_s`] ?? 0)
        .filter((rate) => rate > 0);
    const own = measured(here.devices);
    return {
      own: own.length > 0 ? Math.min(...own) : Math.max(USUAL[phase], ...measured(lent)),
      peer: Math.min(USUAL[phase], ...own),
    };
  };
  const [decode, prefill] = [assumed('decode'), assumed('prefill')];
  const ownDevices = here.devices.length > 0 ? here.devices : [undefined];
  const rater =
    (side: 'own' | 'peer'): Rater =>
    (offer, slowness) => {
      const rates = offer && ratesOf(offer);
      return {
        id: offer?.id,
        type: offer?.type ?? 'cpu',
        decodeBytesPerS: Math.max(rates?.decode_bytes_per_s ?? decode[side], 1) / slowness,
        prefillBytesPerS: Math.max(rates?.prefill_bytes_per_s ?? prefill[side], 1) / slowness,
        isMeasured: Boolean(rates?.decode_bytes_per_s),
      };
    };
  const [rateOwn, ratePeer] = [rater('own'), rater('peer')];
  return {
    here: {
      ...here,
      peer: null,
      rttMs: 0,
      networkBytesPerS: here.networkBytesPerS ?? USUAL.network,
      devices: ownDevices.map((offer) => rateOwn(offer, 1)),
      hasKernels: here.devices.some((offer) => offer.with_kernels),
      loaded: [],
    },
    peers: lenders.map((lender) => capacityOf(model, lender, ratePeer, here.networkBytesPerS)),
  };
}

function capacityOf(
  model: Model,
  { id, advert, rttMs, isRelayed }: Lender,
  rated: Rater,
  ownBytesPerS: number | null,
): Capacity {
  const slowness = PEER_SLOWNESS * (1 + sum(advert.loaded.map((one) => one.active_sequences)) / 2);
  const needsCpu = hasExperts(model.manifest.blocks) || hasStaticState(model.manifest);
  const offers = advert.devices.filter(
    (offer) => offer.free_bytes > 0 && (offer.ep === 'cpu' || !needsCpu),
  );
  const costs = Costs.of(model.manifest);
  const holding = advert.models.find(({ id: other }) => other === model.id);
  const diskBytes = holding?.is_added ? Infinity : (advert.disk_bytes ?? Infinity);
  const hasKernels = offers.some((offer) => offer.with_kernels);
  const diskLayers = costs.layersWithin(diskBytes, hasKernels);
  const loaded = advert.loaded.filter(
    ({ model: other, part }) =>
      other === model.id && part.start < part.end && part.end <= model.manifest.blocks.length,
  );
  const loadedLayers = sum(loaded.map(({ part }) => layersIn(model, part)));
  const networkBytesPerS = Math.min(
    advert.network_bytes_per_s ?? ownBytesPerS ?? USUAL.network,
    ownBytesPerS ?? Infinity,
    isRelayed ? USUAL.relayed : Infinity,
  );
  const offerOf = (device: string): DeviceOffer | undefined =>
    advert.devices.find((offer) => offer.id === device);
  return {
    peer: id,
    freeBytes: advert.free_bytes,
    maxLayers: Math.min(
      (advert.max_layers ?? Infinity) - loadedLayers,
      // A lender that has no disk for even one is asked anyway, since its refusal has the numbers.
      diskLayers >= 1 ? diskLayers : Infinity,
    ),
    isShortOfDisk: diskBytes < advert.free_bytes,
    rttMs,
    networkBytesPerS: Math.max(networkBytesPerS, 1),
    devices: offers.map((offer) => rated(offer, slowness)),
    hasKernels,
    stored: holding?.blocks ?? [],
    loaded: loaded.map(({ part, device, is_ready: isReady, active_sequences: active }) => ({
      part,
      device: rated(offerOf(device), slowness),
      isReady,
      freeSlots: part.slots - active,
    })),
    shortfall: ledgerOf(advert, offers, costs, model.id),
  };
}

/** Foresees what the peer's ledger will say: each part goes to its device, or to the first that holds it. */
function ledgerOf(
  advert: Advert,
  offers: readonly DeviceOffer[],
  costs: Costs,
  modelId: string,
): (parts: readonly Part[]) => Shortfall | undefined {
  const devices = offers.map((offer) => {
    const { type, ep, has_own_memory: hasPool, is_outside: isOutside } = offer;
    const [pool, hasKernels] = [hasPool ? 'its own' : null, offer.with_kernels !== undefined];
    const needOf = costs.needsOn({ type, ep, pool, isOutside, hasKernels });
    return { offer, needOf, leftBytes: 0 };
  });
  const measured = advert.graph_needs?.filter(({ model }) => model === modelId) ?? [];
  const measuredBytes = ({ start, end }: Part): number =>
    measured.find(({ blocks }) => blocks[0] === start && blocks[1] === end)?.bytes ?? Infinity;
  return (parts) => {
    let freeBytes = advert.free_bytes;
    for (const device of devices) device.leftBytes = device.offer.free_bytes;
    for (const part of parts) {
      let neededBytes = 0;
      let isPlaced = false;
      for (const device of devices) {
        const { offer, needOf } = device;
        if ((part.device ?? offer.id) !== offer.id) continue;
        const { ramBytes: estimatedBytes, poolBytes } = needOf(part);
        const ramBytes = Math.min(
          estimatedBytes,
          offer.ep === 'cpu' ? measuredBytes(part) : Infinity,
        );
        const deviceBytes = offer.has_own_memory ? poolBytes : ramBytes;
        neededBytes = ramBytes + poolBytes;
        if (ramBytes > freeBytes || deviceBytes > device.leftBytes) continue;
        freeBytes -= ramBytes;
        device.leftBytes -= deviceBytes;
        isPlaced = true;
        break;
      }
      if (!isPlaced) return { neededBytes, freeBytes };
    }
    return undefined;
  };
}
