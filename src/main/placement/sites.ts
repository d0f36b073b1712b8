// Where a model's replicas can go: to each peer that lends, and to this PC's other devices.
import type { Settings } from '../../shared/settings.ts';
import { ignore } from '../../shared/waiting.ts';
import type { Part } from '../models/part.ts';
import { demandOf } from './demand.ts';
import type { Placer } from './placer.ts';
import { planOnPeer, wholeParts } from './plan/replica.ts';
import type { Route } from './route.ts';

export interface Site {
  readonly id: string;
  /** Reserves a replica there, and evicts nothing for it. Undefined if it doesn't fit. Nothing is loaded yet. */
  reserve(): Route | undefined;
}

/** The sites that the main route leaves unused. */
export function sitesBeside(main: Route, placer: Placer, withPeers: boolean): Site[] {
  return [...deviceSites(main, placer), ...(withPeers ? peerSites(main, placer) : [])];
}

function peerSites({ model, stages }: Route, placer: Placer): Site[] {
  const { store, network, settings } = placer.parts;
  if (model.isPrivate || store.isPrivate(model.id)) return [];
  const idle = network
    .online()
    .filter(({ id, isBanned }) => !isBanned && !stages.some(({ peer }) => peer?.id === id));
  return idle.map((lender) => ({
    id: lender.id,
    reserve() {
      const situation = { model, peers: [lender] };
      const {
        here,
        peers: [peer],
      } = placer.capacities(situation);
      const placements = peer && planOnPeer(model, demandOf(model, settings()), here, peer);
      const requester = { report: ignore, isKept: () => false };
      return (
        placements && placer.replicaOf(model, placer.stagesFor(situation, placements, requester))
      );
    },
  }));
}

function deviceSites(main: Route, placer: Placer): Site[] {
  const { stages, settings } = placer.parts;
  const { model } = main;
  // A stage's device is known only once it has passed the gate.
  if (settings().device !== 'auto' || main.stages.some(({ isLoaded }) => !isLoaded)) return [];
  // A replica would compile the same graphs a second time.
  if (stages.compiles.hasModel(model.id)) return [];
  const used = main.status().filter(({ peer }) => !peer);
  const { devices } = placer.capacities({ model, peers: [] }).here;
  return devices.flatMap(({ id, type }) => {
    const device = stages.hardware.devices.find((one) => one.id === id);
    if (!device || used.some((one) => one.device === type && one.device_name === device.name))
      return [];
    const overrides: Partial<Settings> = { device: type, adapter: device.id };
    // A pin, the manifest, the model's kind of state or an earlier refusal may rule the device out.
    const isAllowed = (part: Part): boolean =>
      [{}, overrides].every((changed) => {
        const spec = stages.specFor(model, part, changed);
        return spec.devices.includes(device) && !spec.findingOn(device)?.is_final;
      });
    const reserve = (): Route | undefined => {
      const parts = wholeParts(model, demandOf(model, settings())).find(
        (some) => some.every(isAllowed) && !stages.shortfall(model, some, [], overrides),
      );
      const own = parts && stages.reserve(model, parts, undefined, overrides);
      return (
        own &&
        placer.replicaOf(
          model,
          own.map((stage) => placer.supplied(stage)),
        )
      );
    };
    return { id: device.id, reserve };
  });
}
