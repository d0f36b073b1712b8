// How fast a planned route would make the tokens of one short chat.
import { sum } from '../../../shared/lists.ts';
import type { Manifest } from '../../models/manifest.ts';
import type { Capacity, Placement, RatedDevice } from './capacity.ts';
import { Costs } from './costs.ts';

export interface Forecast {
  readonly tokensPerS: number;
  /** Whether the rates of this host's devices in the route have been measured. */
  readonly isMeasured: boolean;
}

export function forecastOf(
  manifest: Manifest,
  placements: readonly Placement[],
  hosts: readonly Capacity[],
): Forecast {
  const costs = Costs.of(manifest);
  const stages = placements.flatMap(({ part, peer }) => {
    const host = hosts.find((one) => one.peer === peer);
    const device = host && deviceFor(host, part.device);
    if (!device) return [];
    const seconds = costs.tokenSeconds(host, device, part.start, part.end);
    return { seconds, isMeasured: peer !== null || device.isMeasured };
  });
  return {
    tokensPerS: 1 / sum(stages.map(({ seconds }) => seconds)),
    isMeasured: stages.every(({ isMeasured }) => isMeasured),
  };
}

/** A stage that names no device goes where its gate finds it fastest, which is at least as fast as the CPU. */
function deviceFor({ devices }: Capacity, id: string | undefined): RatedDevice | undefined {
  return (
    devices.find((device) => id !== undefined && device.id === id) ??
    devices.find(({ type }) => type === 'cpu') ??
    devices[0]
  );
}
