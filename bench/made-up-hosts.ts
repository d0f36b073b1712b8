import { CPU_WORKER } from '../src/main/machine/estimate.ts';
import type { LanguageManifest, Model } from '../src/main/models/manifest.ts';
import { outlineOf } from '../src/main/models/outline.ts';
import { advertSchema, type Advert } from '../src/main/network/adverts/advert.ts';
import type { Capacity } from '../src/main/placement/plan/capacity.ts';
import { Costs } from '../src/main/placement/plan/costs.ts';
import { headOf, type Offer } from '../src/main/placement/plan/offers.ts';
import { capacitiesOf, type Lender } from '../src/main/placement/plan/peer-capacity.ts';
import { at, sum } from '../src/shared/lists.ts';
import { GIB } from '../src/shared/sizes.ts';

export type Random = () => number;
export type LanguageModel = Model<LanguageManifest>;

export const CONTEXT = 4096;

/** Qwen3's published sizes: its layers, hidden size, MLP's width and heads. */
const SIZES = {
  'Qwen3-0.6B': [28, 1024, 3072, 16],
  'Qwen3-1.7B': [28, 2048, 6144, 16],
  'Qwen3-4B': [36, 2560, 9728, 32],
  'Qwen3-14B': [40, 5120, 17_408, 40],
  'Qwen3-32B': [64, 5120, 25_600, 64],
} as const;
const manifests = new Map<string, LanguageManifest>();

/** A model that has sizes but no files. */
export function outline(name: keyof typeof SIZES): LanguageModel {
  const [layers, hidden, width, heads] = SIZES[name];
  const config = {
    model_type: 'qwen3',
    num_hidden_layers: layers,
    hidden_size: hidden,
    intermediate_size: width,
    num_attention_heads: heads,
    num_key_value_heads: 8,
    head_dim: 128,
    vocab_size: 151_936,
    tie_word_embeddings: hidden <= SIZES['Qwen3-4B'][1],
    max_position_embeddings: 40_960,
  };
  const manifest = manifests.get(name) ?? outlineOf(config).manifest;
  manifests.set(name, manifest);
  return { id: 'a'.repeat(64), name, manifest, isPrivate: false };
}

/** Even on a logarithmic scale. */
export function between(random: Random, least: number, most: number): number {
  return least * (most / least) ** random();
}

export function advertOf(freeBytes: number, bytesPerS: number, more: Partial<Advert> = {}): Advert {
  const cpu = {
    id: 'cpu',
    type: 'cpu',
    name: 'A laptop processor with a long name',
    ep: 'cpu',
    free_bytes: freeBytes,
    has_own_memory: false,
    is_outside: false,
    decode_bytes_per_s: bytesPerS,
    prefill_bytes_per_s: 5 * bytesPerS,
  };
  return advertSchema.parse({
    ...{ state: 'online', name: 'DESKTOP-1234567', version: '0.1.0', contributing: true },
    ...{
      free_bytes: freeBytes,
      max_layers: null,
      devices: [cpu],
      addresses: ['192.168.100.100:7879'],
    },
    ...{ approved: null, loaded: [], own: [], models: [], network_bytes_per_s: null },
    ...{ is_relayed: false, relay: null, pings: [], wants: [] },
    ...more,
  });
}

/** A PC of any size and speed. Some have a GPU, some store layers of the model, and some run them. */
export function randomAdvert(random: Random, { id, manifest }: LanguageModel): Advert {
  const advert = advertOf(Math.round(between(random, GIB, 12 * GIB)), between(random, 5e9, 60e9), {
    network_bytes_per_s: between(random, 5e6, 100e6),
  });
  const cpu = at(advert.devices, 0);
  if (random() < 0.3) {
    const speed = between(random, 50e9, 400e9);
    const own = { free_bytes: Math.round(between(random, 2 * GIB, 8 * GIB)), has_own_memory: true };
    const rates = { decode_bytes_per_s: speed, prefill_bytes_per_s: 20 * speed };
    advert.devices.push({
      ...cpu,
      id: 'dml:0',
      type: 'gpu',
      ep: 'dml',
      ...own,
      ...rates,
    });
  }
  const total = headOf(manifest) - 1;
  const start = 1 + Math.floor(random() * total);
  const end = Math.min(start + 1 + Math.floor((random() * total) / 3), total + 1);
  if (random() < 0.5) {
    const holding = { id, name: '', kind: 'language', tasks: [], bytes: 0, is_added: false };
    advert.models.push({ ...holding, dtype: null, quantization: null, blocks: [[start, end]] });
  }
  if (advert.models.length > 0 && random() < 0.4) {
    const part = { start, end, context: CONTEXT, slots: 2 };
    const load = { active_sequences: Math.floor(3 * random()) };
    advert.loaded.push({ model: id, part, device: 'cpu', is_ready: true, ...load });
  }
  return advert;
}

/** For a requester that has the model, and whose only device is the first of an advert's. */
export function capacitiesFor(
  model: LanguageModel,
  own: Advert,
  peers: readonly Lender[],
): { here: Capacity; peers: Capacity[] } {
  const { free_bytes: freeBytes } = own;
  const needOf = Costs.of(model.manifest).needsOn(CPU_WORKER);
  return capacitiesOf(
    model,
    {
      freeBytes,
      maxLayers: own.max_layers ?? Infinity,
      devices: own.devices.slice(0, 1),
      networkBytesPerS: own.network_bytes_per_s,
      stored: [[0, model.manifest.blocks.length]],
      shortfall(parts) {
        const neededBytes = sum(parts.map((part) => needOf(part).ramBytes));
        return neededBytes > freeBytes ? { neededBytes, freeBytes } : undefined;
      },
    },
    peers,
  );
}

/** The least seconds of any way to cover the layers: every set of offers, in every order, at every cut. */
export function bestSeconds(head: number, offers: readonly Offer[]): number {
  const hosts = offers.filter(({ only }) => !only);
  const sets = 2 ** hosts.length;
  const best = Array.from({ length: head + 1 }, () => new Float64Array(sets).fill(Infinity));
  at(best, 1)[0] = 0;
  for (let start = 1; start < head; start++) {
    for (const offer of offers) {
      const bit = offer.only ? 0 : 1 << hosts.indexOf(offer);
      for (const [index, seconds] of offer.pricesFrom(start).entries()) {
        const [from, to] = [at(best, start), at(best, start + index + 1)];
        for (let used = 0; used < sets && seconds < Infinity; used++)
          if ((used & bit) === 0)
            to[used | bit] = Math.min(to[used | bit] ?? 0, (from[used] ?? 0) + seconds);
      }
    }
  }
  return Math.min(...at(best, head));
}
