// Plans a replica: a further route that has all of a model's work on one peer, or on one device here.
import { isDecoderModel, type Model } from '../../models/manifest.ts';
import { namedStageOf, type Part } from '../../models/part.ts';
import type { Demand } from '../demand.ts';
import type { Capacity, Placement } from './capacity.ts';
import { fastestPlan } from './layers.ts';

/** The parts that hold the whole model, for each number of slots that will do. */
export function wholeParts(model: Model, { context, slots: choices }: Demand): Part[][] {
  const { manifest } = model;
  const end = manifest.blocks.length;
  if (isDecoderModel(model)) return choices.map((slots) => [{ start: 0, end, context, slots }]);
  const stateless = { context: 0, slots: 0 };
  return 'stages' in manifest
    ? [manifest.blocks.map((_, start) => ({ start, end: start + 1, ...stateless }))]
    : [[{ start: 0, end, ...stateless }]];
}

/**
 * Undefined if the peer can't hold it. A language model's embedding and head stay here as on any route, so
 * the peer gets no text, can't choose a token, and is checked like any lender.
 */
export function planOnPeer(
  model: Model,
  demand: Demand,
  here: Capacity,
  peer: Capacity,
): Placement[] | undefined {
  const { manifest } = model;
  if (isDecoderModel(model)) {
    const [lean, ends] = [
      { ...demand, stages: 1, checksPeers: false },
      { ...here, maxLayers: 0 },
    ];
    for (const slots of manifest.blocks.length > 1 ? demand.slots : []) {
      const plan = fastestPlan(manifest, lean, ends, [peer], { context: demand.context, slots });
      if (plan) return plan.placements;
    }
    return undefined;
  }
  const [parts = []] = wholeParts(model, demand);
  const unloaded = parts.filter(
    ({ start, end }) => !peer.loaded.some(({ part }) => part.start === start && part.end === end),
  );
  const hasDevices = unloaded.every((part) =>
    peer.devices.some(({ type }) => namedStageOf(manifest, part)?.devices?.includes(type) ?? true),
  );
  if (!hasDevices || peer.shortfall(unloaded)) return undefined;
  return parts.map((part) => ({ part, peer: peer.peer }));
}
