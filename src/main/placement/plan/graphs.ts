// Plans the models that keep no state between runs: stage graphs, and graphs that can be cut.
import { at, least } from '../../../shared/lists.ts';
import type { Manifest, Model } from '../../models/manifest.ts';
import { namedStageOf, type Part } from '../../models/part.ts';
import { checkMemory, covers, largest, type Capacity, type Placement } from './capacity.ts';
import { Costs } from './costs.ts';

/** How far from even a cut may move to reach a narrower place, as a share of one stage. */
const SLACK = 0.25;

const partOf = (start: number, end: number): Part => ({ start, end, context: 0, slots: 0 });

/** Each stage goes to the best host that has the memory for it. */
export function planStageGraph(
  { name, manifest }: Model,
  here: Capacity,
  peers: readonly Capacity[],
): Placement[] {
  const parts = manifest.blocks.map((_, start) => partOf(start, start + 1));
  const held = new Map<Capacity, Part[]>();
  return parts.map((part) => {
    const withPart = (host: Capacity): Part[] => [
      ...(held.get(host) ?? []),
      ...(isLoaded(host, part) ? [] : [part]),
    ];
    const hosts = ranked(manifest, part, [here, ...peers]);
    const found = hosts.find((host) => !host.shortfall(withPart(host)));
    if (found) held.set(found, withPart(found));
    else checkMemory(here, `"${name}"`, parts);
    return { part, peer: found?.peer ?? null };
  });
}

/** The best host runs all of the graph, and this host does so in `stages` workers. If none can, several share it. */
export function planCutGraph(
  { name, manifest }: Model,
  stages: number,
  here: Capacity,
  peers: readonly Capacity[],
): Placement[] {
  const own = divide(manifest, stages);
  const whole = partOf(0, manifest.blocks.length);
  const best = ranked(manifest, whole, [here, ...peers]).find(
    (host) => isLoaded(host, whole) || !host.shortfall(host === here ? own : [whole]),
  );
  if (best && best !== here) return [{ part: whole, peer: best.peer }];
  if (!best) {
    const hosts = [here, ...peers.toSorted((a, b) => b.freeBytes - a.freeBytes)];
    const shared = fillInTurn(manifest, hosts, SLACK) ?? fillInTurn(manifest, hosts, 0);
    if (shared) return shared;
    checkMemory(here, `"${name}"`, own);
  }
  return own.map((part) => ({ part, peer: null }));
}

function isLoaded({ loaded }: Capacity, { start, end }: Part): boolean {
  return loaded.some(({ part }) => part.start === start && part.end === end);
}

/** The hosts that could run a part, the best first. */
function ranked(manifest: Manifest, part: Part, hosts: readonly Capacity[]): Capacity[] {
  const { start, end } = part;
  const costs = Costs.of(manifest);
  const blocks = Array.from({ length: end - start }, (_, offset) => start + offset);
  const allowed = namedStageOf(manifest, part)?.devices;
  const secondsOn = (host: Capacity): number => {
    const devices = host.devices.filter(({ type }) => allowed?.includes(type) ?? true);
    if (isLoaded(host, part)) return costs.travelSeconds(host, start, end);
    if (devices.length === 0) return Infinity;
    // A graph's tensors can be of any size, so sending them has no known cost. What is here stays here.
    if (host.peer === null && blocks.every((block) => covers(host.stored, block))) return 0;
    return least(devices.map((device) => costs.newStageSeconds(host, device, start, end)));
  };
  // This host stays in the list even without a fitting device, so that its gate says which is missing.
  return hosts
    .map((host) => ({ host, seconds: secondsOn(host) }))
    .filter(({ host, seconds }) => seconds < Infinity || host.peer === null)
    .sort((a, b) => a.seconds - b.seconds)
    .map(({ host }) => host);
}

/**
 * Where to end a part that should store `targetBytes`, at `lastEnd` or before: at the narrowest cut
 * that misses the target by no more than the share `slack`, or else at the nearest.
 */
function bestCut(
  manifest: Manifest,
  start: number,
  lastEnd: number,
  targetBytes: number,
  slack: number,
): number {
  const cuts = manifest.blocks.slice(start + 1, lastEnd + 1).map(({ width = 0 }, offset) => {
    const end = start + 1 + offset;
    const distance = Math.abs(Costs.of(manifest).storedBytes(start, end) - targetBytes);
    return { end, distance, width: distance <= slack * targetBytes ? width : Number.MAX_VALUE };
  });
  cuts.sort((a, b) => a.width - b.width || a.distance - b.distance);
  return at(cuts, 0).end;
}

/** Cuts a graph into parts of about equal size. */
function divide(manifest: Manifest, wanted: number): Part[] {
  const { length } = manifest.blocks;
  const parts: Part[] = [];
  let start = 0;
  for (let left = Math.min(wanted, length); left > 1; left--) {
    const shareBytes = Costs.of(manifest).storedBytes(start, length) / left;
    const end = bestCut(manifest, start, length - left + 1, shareBytes, SLACK);
    parts.push(partOf(start, end));
    start = end;
  }
  return [...parts, partOf(start, length)];
}

/** Gives each host as much as it holds, less up to the share `slack` of that for a narrower cut. */
function fillInTurn(
  manifest: Manifest,
  hosts: readonly Capacity[],
  slack: number,
): Placement[] | undefined {
  const { length } = manifest.blocks;
  const placements: Placement[] = [];
  let start = 0;
  for (const { peer, shortfall } of hosts) {
    const reach =
      start + largest(length - start, (count) => !shortfall([partOf(start, start + count)]));
    if (reach === length) return [...placements, { part: partOf(start, length), peer }];
    if (reach === start) continue;
    const heldBytes = Costs.of(manifest).storedBytes(start, reach);
    const end = bestCut(manifest, start, reach, heldBytes, slack);
    placements.push({ part: partOf(start, end), peer });
    start = end;
  }
  return undefined;
}
