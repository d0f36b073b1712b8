import { deviceOf } from '../../../shared/devices.ts';
import { at, sum } from '../../../shared/lists.ts';
import { totalOf, type MemoryItems } from '../../../shared/memory.ts';
import { CPU_PROVIDER } from '../../../shared/protocol/providers.ts';
import { chargeOn, poolBytesOf, ramBytesOf, type Shortfall } from '../../machine/charge.ts';
import type { Model } from '../../models/manifest.ts';
import type { Part } from '../../models/part.ts';
import type { Advert, DeviceOffer } from '../../network/adverts/advert.ts';
import type { OnlinePeer } from '../../network/peers.ts';
import { layersIn, type Capacity, type RoomDevice } from './capacity.ts';
import { Sizes } from './sizes.ts';

/** For what has not been measured: a laptop's CPU, and its Wi-Fi. */
const USUAL = { decode_bytes_per_s: 15e9, prefill_bytes_per_s: 75e9, network: 20e6, relayed: 2e6 };
/** A peer works at low priority, and may leave. It must be clearly faster to be preferred. */
const PEER_SLOWNESS = 1.5;

type Phase = 'decode_bytes_per_s' | 'prefill_bytes_per_s';
export type Lender = Pick<OnlinePeer, 'id' | 'advert' | 'rttMs' | 'isRelayed'>;

export interface Here extends Pick<Capacity, 'freeBytes' | 'maxLayers' | 'stored' | 'shortfall'> {
  readonly devices: readonly DeviceOffer[];
  readonly networkBytesPerS: number | null;
}

/** This host's room and those of the peers that would run the model. */
export function capacitiesOf(
  model: Model,
  here: Here,
  peers: readonly Lender[],
): { here: Capacity; peers: Capacity[] } {
  const lenders = peers.filter(
    ({ advert }) => advert.contributing && (advert.approved?.includes(model.id) ?? true),
  );
  const measured = (devices: readonly DeviceOffer[], phase: Phase): number[] =>
    devices.flatMap((device) => (device[phase] ? [device[phase]] : []));
  // Until one of the two has been measured, a peer is taken to be no faster than this host.
  const guess = (phase: Phase): { own: number; peer: number } => {
    const own = measured(here.devices, phase);
    const others = lenders.flatMap(({ advert }) => measured(advert.devices, phase));
    return {
      own: own.length > 0 ? Math.min(...own) : Math.max(USUAL[phase], ...others),
      peer: Math.min(USUAL[phase], ...own),
    };
  };
  const [decode, prefill] = [guess('decode_bytes_per_s'), guess('prefill_bytes_per_s')];
  const rated = (side: 'own' | 'peer', slowness: number, offer?: DeviceOffer): RoomDevice => ({
    id: offer?.id,
    type: offer?.type ?? 'cpu',
    decodeBytesPerS: Math.max(offer?.decode_bytes_per_s ?? decode[side], 1) / slowness,
    prefillBytesPerS: Math.max(offer?.prefill_bytes_per_s ?? prefill[side], 1) / slowness,
  });
  const ownRate = here.networkBytesPerS ?? Infinity;
  return {
    here: {
      ...here,
      peer: null,
      rttMs: 0,
      networkBytesPerS: here.networkBytesPerS ?? USUAL.network,
      devices:
        here.devices.length > 0
          ? here.devices.map((offer) => rated('own', 1, offer))
          : [rated('own', 1)],
      loaded: [],
    },
    peers: lenders.map(({ id, advert, rttMs, isRelayed }) => {
      const slowness =
        PEER_SLOWNESS * (1 + sum(advert.loaded.map((one) => one.active_sequences)) / 2);
      const offers = advert.devices.filter((offer) => offer.free_bytes > 0);
      const loaded = advert.loaded.filter(
        ({ model: other, part }) =>
          other === model.id && part.start < part.end && part.end <= model.manifest.blocks.length,
      );
      const rate = advert.network_bytes_per_s ?? here.networkBytesPerS ?? USUAL.network;
      return {
        peer: id,
        freeBytes: advert.free_bytes,
        maxLayers:
          (advert.max_layers ?? Infinity) - sum(loaded.map(({ part }) => layersIn(model, part))),
        rttMs,
        networkBytesPerS: Math.max(
          Math.min(rate, ownRate, isRelayed ? USUAL.relayed : Infinity),
          1,
        ),
        devices: offers.map((offer) => rated('peer', slowness, offer)),
        stored: advert.models.find((holding) => holding.id === model.id)?.blocks ?? [],
        loaded: loaded.map(({ part, device, is_ready: isReady, active_sequences: active }) => ({
          part,
          device: rated(
            'peer',
            slowness,
            advert.devices.find((offer) => offer.id === device),
          ),
          isReady,
          freeSlots: part.slots - active,
        })),
        shortfall: (parts) => shortfallOn(advert, offers, model, parts),
      };
    }),
  };
}

const CPU = deviceOf(CPU_PROVIDER);
/** By the CPU's estimate and the kind of device. A large network asks for the same few many times. */
const needs = new WeakMap<MemoryItems, Map<string, { ramBytes: number; deviceBytes: number }>>();
const kinds = new WeakMap<DeviceOffer, string>();

function needOn(
  offer: DeviceOffer,
  items: MemoryItems,
  isDecoder: boolean,
): { ramBytes: number; deviceBytes: number } {
  const { type, ep, has_own_memory: hasOwn } = offer;
  const graphs = offer.fixes_shapes && isDecoder ? 2 : 1;
  let kind = kinds.get(offer);
  if (!kind) kinds.set(offer, (kind = [type, ep, hasOwn, offer.fixes_shapes].join()));
  const known = needs.get(items) ?? new Map<string, { ramBytes: number; deviceBytes: number }>();
  let need = known.get(kind);
  if (!need) {
    const charge = chargeOn(
      { ...CPU, type, ep, own_memory_bytes: hasOwn ? 1 : null },
      items,
      graphs,
    );
    need = {
      ramBytes: ramBytesOf(charge),
      deviceBytes: (hasOwn ? poolBytesOf : ramBytesOf)(charge),
    };
    needs.set(items, known.set(kind, need));
  }
  return need;
}

/** What the peer's own ledger will find: each part goes to its device, or to the first that has room. */
function shortfallOn(
  advert: Advert,
  offers: readonly DeviceOffer[],
  { manifest }: Model,
  parts: readonly Part[],
): Shortfall | undefined {
  let freeBytes = advert.free_bytes;
  const left = offers.map((offer) => offer.free_bytes);
  for (const part of parts) {
    const items = Sizes.of(manifest).memory(part);
    const isPlaced = offers.some((offer, index) => {
      if ((part.device ?? offer.id) !== offer.id) return false;
      const { ramBytes, deviceBytes } = needOn(offer, items, manifest.kind === 'language');
      if (ramBytes > freeBytes || deviceBytes > at(left, index)) return false;
      freeBytes -= ramBytes;
      left[index] = at(left, index) - deviceBytes;
      return true;
    });
    if (!isPlaced) return { neededBytes: totalOf(items), freeBytes };
  }
  return undefined;
}
