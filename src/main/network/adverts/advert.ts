import { z } from 'zod';
import type { DeviceInfo } from '../../../shared/devices.ts';
import type { InstructionSet } from '../../../shared/kernels.ts';
import { uniqueBy } from '../../../shared/lists.ts';
import { deviceSchema } from '../../../shared/protocol/providers.ts';
import { addressSchema } from '../../../shared/settings.ts';
import type { Ledger } from '../../machine/ledger.ts';
import { poolOf } from '../../machine/limits.ts';
import { activityOf, type Speeds } from '../../machine/speeds.ts';
import { hashSchema } from '../../models/manifest.ts';
import { partSchema } from '../../models/part.ts';
import { keySchema } from '../members/invite.ts';
import { peerText as text } from '../peer-errors.ts';

export const ADVERT_LIMITS = {
  devices: 16,
  addresses: 8,
  pings: 12,
  wants: 8,
  adapters: 8,
  list: 128,
};

const count = z.int({ abort: true }).nonnegative({ abort: true });
/** Null until it has been measured. The schema refuses what is negative or not finite. */
const rate = z.number().nonnegative().nullable();
const range = z.tuple([count, count]).readonly();
const listOf = <Item extends z.ZodType>(item: Item, most = ADVERT_LIMITS.list): z.ZodArray<Item> =>
  z.array(item).max(most);

/** How many bytes of weights a device reads in a second, counting for each token those that it reads. */
const ratesSchema = z.object({ decode_bytes_per_s: rate, prefill_bytes_per_s: rate });
export type Rates = z.infer<typeof ratesSchema>;

const deviceOfferSchema = ratesSchema.extend({
  id: text,
  type: deviceSchema,
  name: text,
  ep: text,
  /** What is left under the device's own limit. 0 if the host's settings rule the device out. */
  free_bytes: count,
  has_own_memory: z.boolean(),
  /** Whether another program than our worker runs the stages. It keeps more keys and values. */
  is_outside: z.boolean(),
  /** Set for a CPU that runs quantised models with our kernels: its rates for those models. */
  with_kernels: ratesSchema.optional(),
});
export type DeviceOffer = z.infer<typeof deviceOfferSchema>;

const holdingSchema = z.object({
  id: hashSchema,
  name: text,
  kind: text,
  /** What the model can do, by Hugging Face's names. */
  tasks: listOf(text).default([]),
  bytes: count,
  /** True if the host's owner added the model, and false if the host only fetched parts of it. */
  is_added: z.boolean(),
  /** Of a language model: what it computes in, and how its weights are stored. */
  dtype: text.nullable(),
  quantization: text.nullable(),
  /** Of an adapter: the id of its base. */
  base: hashSchema.optional(),
  /** Half-open ranges of the blocks that the host stores. */
  blocks: listOf(range),
});
export type Holding = z.infer<typeof holdingSchema>;

/** What a host says of itself. Unknown fields are dropped, so later versions can add some. */
export const advertSchema = z.object({
  state: z.enum(['offline', 'joining', 'online']),
  name: text,
  version: text,
  contributing: z.boolean(),
  free_bytes: count,
  max_layers: count.nullable(),
  /** What it could store for one more loan, once it has deleted the lent files that it doesn't use. */
  disk_bytes: count.optional(),
  /** The only models that it runs for others; null for any. */
  approved: z.array(hashSchema).max(ADVERT_LIMITS.list).nullable(),
  devices: listOf(deviceOfferSchema, ADVERT_LIMITS.devices),
  /** The stages that it runs for others. Further requesters may share them. */
  loaded: listOf(
    z.object({
      model: hashSchema,
      part: partSchema,
      device: text,
      is_ready: z.boolean(),
      active_sequences: count,
      /** The ids of the adapters that it has loaded. */
      adapters: listOf(hashSchema, ADVERT_LIMITS.adapters).optional(),
    }),
  ),
  /** What the parts of graphs that have run on its CPU reserve there, in place of the estimate. */
  graph_needs: listOf(z.object({ model: hashSchema, blocks: range, bytes: count })).optional(),
  /** The layers of shared models that it holds for its own requests. */
  own: listOf(z.object({ model: hashSchema, layers: range })),
  models: listOf(holdingSchema),
  network_bytes_per_s: rate,
  addresses: listOf(addressSchema, ADVERT_LIMITS.addresses),
  is_relayed: z.boolean(),
  /** The key of the relay that it runs. */
  relay: keySchema.nullable(),
  /** Round trips in milliseconds, by short id. */
  pings: listOf(z.tuple([text, z.number().nonnegative()]).readonly(), ADVERT_LIMITS.pings),
  /** The short ids of members that this host can't dial. Those members then dial it. */
  wants: listOf(text, ADVERT_LIMITS.wants),
});
export type Advert = z.infer<typeof advertSchema>;

export function shortId(id: string): string {
  return id.slice(0, 12);
}

/** The part of an advert whose changes are sent at once. Pings, rates and load wait for the next refresh. */
export function gistOf(advert: Advert): string {
  const roughly = (bytes: number): number => Math.round(4 * Math.log2(bytes + 1));
  return JSON.stringify({
    ...advert,
    free_bytes: roughly(advert.free_bytes),
    disk_bytes: roughly(advert.disk_bytes ?? 0),
    devices: advert.devices.map((one) => [one.id, roughly(one.free_bytes), !one.with_kernels]),
    loaded: advert.loaded.map(({ model, part, is_ready: isReady }) => [model, part, isReady]),
    models: advert.models.map(({ id, name, is_added: isAdded }) => [id, name, isAdded]),
    graph_needs: advert.graph_needs?.map(({ bytes, ...part }) => [part, roughly(bytes)]),
    network_bytes_per_s: undefined,
    pings: undefined,
  });
}

/** Estimates the round trip to a host that has no link here, by way of the nearest neighbour in common. */
export function estimatePingMs(
  { pings }: Advert,
  ownId: string,
  ownPings: ReadonlyMap<string, number>,
): number | undefined {
  const ways = pings.flatMap(([id, pingMs]) => {
    const neighbourMs = id === shortId(ownId) ? 0 : ownPings.get(id);
    return neighbourMs === undefined ? [] : neighbourMs + pingMs;
  });
  return ways.length > 0 ? Math.min(...ways) : undefined;
}

/** What this host says of each of its devices. Those that are not `usable` offer no memory. */
export function deviceOffers(
  { ledger, speeds }: { ledger: Ledger; speeds: Speeds },
  usable: readonly DeviceInfo[],
  all: readonly DeviceInfo[],
  kernels: InstructionSet | undefined,
  isOutside = false,
): DeviceOffer[] {
  // Several providers may offer the same piece of hardware, which counts once.
  const pieces = uniqueBy([...usable, ...all], ({ type, name, adapter_id: adapter }) =>
    type === 'cpu' ? type : (adapter ?? name),
  );
  return pieces.slice(0, ADVERT_LIMITS.devices).map((device) => {
    const { id, type, name, ep } = device;
    const ratesWith = (name?: string): Rates => ({
      decode_bytes_per_s: speeds.of(activityOf('decode', id, name)),
      prefill_bytes_per_s: speeds.of(activityOf('prefill', id, name)),
    });
    return {
      id,
      type,
      name,
      ep,
      free_bytes: usable.includes(device) ? ledger.freeUnder(poolOf(device) ?? type) : 0,
      has_own_memory: poolOf(device) !== null,
      is_outside: isOutside,
      ...ratesWith(),
      ...(kernels && ep === 'cpu' && { with_kernels: ratesWith(kernels) }),
    };
  });
}
