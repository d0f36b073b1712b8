import { isDefaultAdapter, type DeviceInfo } from '../../shared/devices.ts';
import type { CompiledFor } from '../../shared/precompiled.ts';
import { deviceSchema, PROVIDERS, type Device } from '../../shared/protocol/providers.ts';
import type { Settings } from '../../shared/settings.ts';
import type { Pin } from '../../shared/status.ts';
import { hasStaticState, isDecoder, type Manifest } from '../models/manifest.ts';
import { blocksOf, compiledTargetIn, namedStageOf, type Part } from '../models/part.ts';
import { hasExperts } from '../models/reads.ts';

const DEFAULT_MIN_FRACTION = 0.5;

/** Where a stage may run, from the settings, the owner's pin and the model's manifest. */
export interface DevicePreference {
  /** The types of device, in the order in which to try them. Empty if the manifest rules out the named one. */
  readonly types: readonly Device[];
  /** Whether the stage goes to the fastest device that passes the gate, rather than to the first. */
  readonly wantsFastest: boolean;
  readonly adapter: string | null;
  readonly minFraction: number;
  /** Of a precompiled stage: the only devices that can run it. */
  readonly target?: CompiledFor;
}

export function preferenceOf(
  manifest: Manifest,
  part: Part,
  settings: Settings,
  pin: Pin = {},
): DevicePreference {
  const rules = namedStageOf(manifest, part);
  const named = pin.device ?? settings.device;
  const isOutside = settings.worker !== null;
  const target = isOutside ? undefined : compiledTargetIn(manifest, part);
  // An outside worker gets a decoder unchanged. Its shapes change at every token, which only a CPU takes.
  // Experts run on WebGPU only if it is named: it would take a copy of twice their size just to time them.
  const needsCpu = (isOutside && isDecoder(manifest)) || hasExperts(blocksOf(manifest, part));
  const any: Device[] = needsCpu ? ['cpu'] : ['npu', 'gpu', 'cpu'];
  // An accelerator would be sent static state again for each token. The named device gets the encoder.
  const isBesideEncoder = hasStaticState(manifest) && pin.device === undefined;
  return {
    types: isBesideEncoder
      ? ['cpu']
      : named === 'auto'
        ? (rules?.devices ?? any)
        : (rules?.devices ?? [named]).filter((type) => type === named),
    // Whoever names an outside worker wants its accelerator.
    wantsFastest: named === 'auto' && !rules?.devices && !isOutside && !target,
    adapter: isOutside ? null : settings.adapter,
    // Compiled code counts as one node, however much it does, and doesn't load unless the device takes it.
    minFraction:
      pin.min_fraction_on_target ??
      rules?.min_fraction_on_target ??
      (target ? 0 : DEFAULT_MIN_FRACTION),
    target,
  };
}

/** The preference of a stage that has no pin and no rules of its own. */
export function defaultPreference({ device, adapter }: Settings): DevicePreference {
  const types = device === 'auto' ? deviceSchema.options : [device];
  return { types, adapter, wantsFastest: device === 'auto', minFraction: DEFAULT_MIN_FRACTION };
}

export function devicesAllowed(settings: Settings, all: readonly DeviceInfo[]): DeviceInfo[] {
  const preference = defaultPreference(settings);
  return preference.types.flatMap((type) => devicesOfType(type, preference, all));
}

export function isNamedBy(
  adapter: string,
  { id, ep, adapter_id: luid, name }: DeviceInfo,
): boolean {
  return [id, ep, luid].includes(adapter) || name.toLowerCase().includes(adapter.toLowerCase());
}

/** The devices of one type that a preference allows, in the order in which to try them. */
export function devicesOfType(
  type: Device,
  { adapter, wantsFastest, target }: DevicePreference,
  all: readonly DeviceInfo[],
): DeviceInfo[] {
  const rank = ({ ep }: DeviceInfo): number =>
    PROVIDERS.findIndex((provider) => provider.ep === ep);
  const ofType = all
    .filter((device) => device.type === type && (!target || device.provider === target.provider))
    .sort((a, b) => rank(a) - rank(b));
  const named = adapter === null ? [] : ofType.filter((device) => isNamedBy(adapter, device));
  if (named.length > 0) return named;
  if (target) return (target.device ?? type) === type ? ofType : [];
  // A plugin's CPU and a software adapter are for tests, and are used only when asked for.
  return ofType.filter((device) =>
    type === 'cpu' ? device.ep === 'cpu' : !(wantsFastest && isDefaultAdapter(device)),
  );
}
