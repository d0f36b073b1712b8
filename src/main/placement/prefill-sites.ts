// The places that could read a model's prompts in place of its main route: this PC's devices, and peers.
import type { DeviceInfo } from '../../shared/devices.ts';
import { isStatic } from '../../shared/decoder/state.ts';
import { sum } from '../../shared/lists.ts';
import type { Settings } from '../../shared/settings.ts';
import { ignore } from '../../shared/waiting.ts';
import type { DecoderTimes } from '../machine/findings.ts';
import { isDecoder, pipelineOf, type Model } from '../models/manifest.ts';
import { hasExperts } from '../models/reads.ts';
import { LocalStage } from '../stages/local-stage.ts';
import type { Stage } from '../stages/stage.ts';
import { demandOf } from './demand.ts';
import type { Placer } from './placer.ts';
import { costOnPeer, gainOf, pays, prefillParts, ratedPrefillMs } from './plan/prefill.ts';
import type { PromptCost } from './plan/prefill.ts';
import { planOnPeer } from './plan/replica.ts';
import type { PrefillRoute, Route } from './route.ts';

export interface PrefillSite extends Pick<PrefillRoute, 'pays'> {
  readonly id: string;
  /** How many times as fast as the main route it reads a prompt. */
  readonly gain: number;
  /** Throws if it doesn't fit. It evicts nothing, and loads nothing yet. */
  reserve(): Stage[];
}

/** Static state comes from a recording, and its prompts are a few tokens. An outside worker gets no second one, and a pipeline can't be cut. */
export function canPrefillApart({ manifest }: Model, { worker }: Settings): boolean {
  if (pipelineOf(manifest)) return false;
  const state = manifest.blocks.flatMap((block) => block.state);
  return isDecoder(manifest) && worker === null && state.length > 0 && !state.some(isStatic);
}

/** The type of device that the owner has named for prompts. Experts run only on the CPU, whatever is named. */
export function namedDevice(
  { manifest }: Model,
  { prefill_device: named }: Settings,
): DeviceInfo['type'] | undefined {
  return named === 'auto' || (named !== 'cpu' && hasExperts(manifest.blocks)) ? undefined : named;
}

/** Workers of this host that read every prompt, because the owner says so. */
export function ownSite(
  model: Model,
  placer: Placer,
  settings: Settings,
  overrides: Partial<Settings>,
): PrefillSite {
  const parts = prefillParts(model.manifest, demandOf(model, settings));
  // Sequences with adapters or pictures stay on the main route, so these stages need not allow for them.
  const plain = { ...model, forAdapters: undefined };
  return {
    id: [overrides.device, overrides.adapter].join(' '),
    gain: 1,
    pays: () => true,
    reserve: () =>
      placer.parts.stages
        .reserve(plain, parts, undefined, overrides)
        .map((stage) => placer.supplied(stage)),
  };
}

/** The devices that the launcher has timed with every stage of the main route. */
export function deviceSites(main: Route, placer: Placer, settings: Settings): PrefillSite[] {
  const { model } = main;
  const { stages } = placer.parts;
  if (stages.hardware.devices.length < 2) return [];
  const own = main.stages.filter((stage) => stage instanceof LocalStage);
  const specs = own.map(({ part }) => stages.specFor(model, part));
  // A device that the owner has named, or pinned, does all the work.
  if (specs.some(({ preference }) => !preference.wantsFastest)) return [];
  const costOn = (deviceOf: (index: number) => DeviceInfo | undefined): PromptCost => {
    const times = specs.map((spec, index) => {
      const device = deviceOf(index);
      const finding = device && spec.findingOn(device);
      return finding?.is_final ? undefined : finding?.times;
    });
    const total = (key: keyof DecoderTimes): number => sum(times.map((one) => one?.[key] ?? NaN));
    return { prefillMs: total('prefill_ms'), handOverMs: total('hand_over_ms') };
  };
  const onMain = costOn((index) => own[index]?.running.device);
  const parts = prefillParts(model.manifest, demandOf(model, settings));
  return (specs[0]?.devices ?? []).flatMap((device) => {
    const overrides = { device: device.type, adapter: device.id };
    const { prefillMs, handOverMs } = costOn(() => device);
    const cost = { prefillMs, handOverMs: handOverMs + onMain.handOverMs };
    const gain = gainOf(cost, onMain.prefillMs);
    const hasRefused = parts.some(
      (part) => stages.specFor(model, part, overrides).findingOn(device)?.is_final,
    );
    const isMain = own.every(({ running }) => running.device.id === device.id);
    if (Number.isNaN(gain) || isMain || hasRefused || stages.hardware.wasLost(device)) return [];
    return {
      ...ownSite(model, placer, settings, overrides),
      gain,
      pays: (tokens, lacking) => pays(cost, onMain.prefillMs, tokens, lacking),
    } satisfies PrefillSite;
  });
}

/** Each lender that could hold all the layers. As on any route, the embedding stays here, and the text with it. */
export function peerSites(main: Route, placer: Placer, settings: Settings): PrefillSite[] {
  const { model } = main;
  const { store, network } = placer.parts;
  if (settings.offload !== 'when-faster' || model.isPrivate || store.isPrivate(model.id)) return [];
  const lenders = network.online().filter(({ isBanned }) => !isBanned);
  const situation = { model: { ...model, forAdapters: undefined }, peers: lenders };
  const { here, peers } = placer.capacities(situation);
  const used = main.stages.filter((stage) => stage instanceof LocalStage);
  const rated = here.devices.find(({ id }) => used.some(({ running }) => running.device.id === id));
  if (!rated) return [];
  const mainMs = ratedPrefillMs(model.manifest, rated);
  const demand = { ...demandOf(model, settings), slots: [1] };
  return peers.flatMap((peer) => {
    const [fastest] = peer.devices.toSorted((a, b) => b.prefillBytesPerS - a.prefillBytesPerS);
    const device = peer.loaded.find(({ isReady }) => isReady)?.device ?? fastest;
    if (!device) return [];
    const cost = costOnPeer(model.manifest, peer, device);
    return {
      id: peer.peer ?? '',
      gain: gainOf(cost, mainMs),
      pays: (tokens, lacking) => pays(cost, mainMs, tokens, lacking),
      reserve() {
        const placements = planOnPeer(model, demand, here, peer);
        if (!placements) throw new RangeError('The peer has no room for the layers.');
        return placer.stagesFor(situation, placements.slice(0, -1), {
          report: ignore,
          isKept: () => false,
        });
      },
    } satisfies PrefillSite;
  });
}
