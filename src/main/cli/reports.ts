import { formatFraction, type Refusal } from '../../shared/devices.ts';
import type { Work } from '../../shared/lending.ts';
import type { MemoryStatus } from '../../shared/memory.ts';
import type { SharedModel } from '../../shared/network.ts';
import { describeTarget } from '../../shared/precompiled.ts';
import { formatSize } from '../../shared/sizes.ts';
import type { CompileStatus, ModelSummary, StageStatus, Status } from '../../shared/status.ts';
import { table, tableOf } from './terminal.ts';

const sizeIfKnown = (bytes: number | null): string => (bytes === null ? '' : formatSize(bytes));

export function describeKind({ kind, base }: ModelSummary): string {
  return base ? `adapter of ${base.name ?? base.id.slice(0, 12)}` : kind.replace('_', ' ');
}

export function describeSharing({ name, private: isPrivate, base }: ModelSummary): string {
  if (isPrivate) return `${name} is private.`;
  const caveat = ` Its base ${base?.name ?? ''} is private, so only members that have that model too can use it.`;
  return `${name} is shared.${base?.private ? caveat : ''}`;
}

export function describeModels(models: readonly ModelSummary[]): string {
  if (models.length === 0) return 'No models yet. Add one with "stagecoach add".';
  const rows = models.map((model) => [
    model.name,
    describeKind(model),
    model.tasks.join(', '),
    formatSize(model.bytes),
    model.id.slice(0, 12),
    [
      ...(model.compiled_for ?? []).map((target) => `only for ${describeTarget(target)}`),
      model.private && 'private',
      model.kept && 'kept',
      model.borrowed && "a peer's",
    ]
      .filter(Boolean)
      .join(', '),
  ]);
  return table([['NAME', 'KIND', 'TASKS', 'SIZE', 'ID'], ...rows]);
}

export function describeSharedModels(models: readonly SharedModel[]): string {
  if (models.length === 0)
    return 'No member that is online shares a model. One that was added from a disk starts private: "stagecoach share MODEL" on its PC offers it.';
  const rows = models.map((model) => [
    model.name,
    model.base === undefined
      ? model.kind.replace('_', ' ')
      : `adapter of ${models.find(({ id }) => id === model.base)?.name ?? model.base.slice(0, 12)}`,
    formatSize(model.bytes),
    (model.quantization === 'none' ? model.dtype : model.quantization) ?? '',
    model.id.slice(0, 12),
    model.hosts.join(', '),
    [!model.approved && 'not approved', model.name_taken_by && 'its name means another model here']
      .filter(Boolean)
      .join('; '),
  ]);
  const listed = table([['NAME', 'KIND', 'SIZE', 'WEIGHTS', 'ID', 'ON'], ...rows]);
  return [listed, ...describeRivals(models)].join('\n');
}

/** A line for each name under which members share another model than the one used here. */
function describeRivals(models: readonly SharedModel[]): string[] {
  const names = models
    .filter((model) => model.name_taken_by === 'borrowed')
    .map(({ name }) => name);
  return [...new Set(names)].map(
    (name) =>
      `Another model is shared as "${name}". "stagecoach network take" gives it the name here.`,
  );
}

function percent(fraction: number | null): string {
  return fraction === null ? 'unknown' : formatFraction(fraction);
}

function describeRefusal(
  stage: string,
  { device, device_name: name, code, message, remedy }: Refusal,
): string {
  return `${stage} was refused on ${name ?? `the ${device}`} (${code}): ${message.trim()} ${remedy}`;
}

function remarksOn(stage: StageStatus): string[] {
  const { name, fallback_ops: fallback, verified, refusals, rewrites } = stage;
  const kept = rewrites.filter((rewrite) => rewrite.endsWith(' on the CPU'));
  const left = Object.entries(fallback).map(([operator, count]) => `${count} ${operator}`);
  return [
    ...(left.length > 0 ? [`${name} leaves to the CPU: ${left.join(', ')}.`] : []),
    ...(kept.length > 0 ? [`${name} has its ${kept.join(', ')}.`] : []),
    ...(rewrites.includes('plain form')
      ? [`${name} runs in the plain form, since its device failed on the faster one.`]
      : []),
    ...(verified === 'unverified'
      ? [`${name} is precompiled and has no example outputs, so it is unverified.`]
      : []),
    ...(verified === 'itself'
      ? [
          `${name} is precompiled, so it was checked only against itself: prompts against single tokens.`,
        ]
      : []),
    ...refusals.map((refusal) => describeRefusal(name, refusal)),
  ];
}

export function describeCompiles(compiles: readonly CompileStatus[]): string {
  const lines = compiles.map(({ progress: { text, fraction }, lent }) => {
    const share = fraction === undefined ? '' : `: ${formatFraction(fraction)}`;
    return `In the background${lent ? ', for peers' : ''}: ${text}${share}`;
  });
  return lines.join('\n');
}

export function describeStages(stages: readonly StageStatus[]): string {
  const hasDeviceMemory = stages.some((stage) => stage.device_memory_bytes !== null);
  const hasRoles = stages.some(({ role }) => role !== 'both');
  const listed = tableOf(stages, {
    MODEL: (stage) => stage.model,
    STAGE: (stage) => stage.name,
    ...(hasRoles && { ROLE: (stage: StageStatus) => stage.role }),
    HOST: (stage) => stage.peer?.name ?? (stage.lent ? 'lent' : 'here'),
    DEVICE: (stage) => stage.device,
    KERNELS: (stage) => stage.kernels,
    NODES: (stage) => percent(stage.fraction_on_target),
    WEIGHTS: (stage) => percent(stage.weight_fraction_on_target),
    RSS: (stage) => formatSize(stage.rss_bytes),
    PEAK: (stage) => formatSize(stage.peak_rss_bytes),
    RUNS: (stage) => String(stage.runs),
    [hasDeviceMemory ? 'ON DEVICE' : '']: (stage) => sizeIfKnown(stage.device_memory_bytes),
  });
  return [listed, ...stages.flatMap(remarksOn)].join('\n');
}

export function describeMemory(memory: MemoryStatus): string {
  const limits = [{ ...memory, device: 'machine', pool: null }, ...memory.limits].map((limit) => [
    limit.pool ?? limit.device,
    ...[limit.reserved_bytes, limit.capacity_bytes, limit.total_bytes].map(formatSize),
  ]);
  const reservations = tableOf(memory.reservations, {
    ID: ({ id }) => id.slice(0, 8),
    FOR: ({ owner }) => owner,
    DEVICE: ({ device }) => device,
    WEIGHTS: ({ items }) => formatSize(items.weights_bytes),
    CACHE: ({ items }) => formatSize(items.cache_bytes),
    RUNTIME: ({ items }) => formatSize(items.runtime_bytes),
    COMPILE: ({ items }) => formatSize(items.compile_bytes),
    TRANSPORT: ({ items }) => formatSize(items.transport_bytes),
    TOTAL: ({ bytes }) => formatSize(bytes),
    RSS: (reservation) => sizeIfKnown(reservation.measured_bytes),
    '': ({ state }) => (state === 'active' ? '' : state),
  });
  const listed = table([['', 'RESERVED', 'LIMIT', 'OF'], ...limits]);
  return memory.reservations.length > 0 ? `${listed}\n\n${reservations}` : listed;
}

function describeWork({ tokens, runs, compute_s: seconds }: Work): string {
  return `${tokens} tokens, ${runs} runs, ${seconds.toFixed(0)} s`;
}

export function describeStatus(status: Status): string {
  const { lending, memory, network, peers, stages } = status;
  const summary = table([
    ['Host', `${status.name} (${status.id.slice(0, 12)}), ${status.url ?? 'not running'}`],
    [
      'Memory',
      `${formatSize(memory.reserved_bytes)} reserved of ${formatSize(memory.capacity_bytes)}`,
    ],
    ['Lending', `${status.contributing ? 'yes' : 'no'}. ${status.contributing_reason}`],
    ...(network
      ? [
          ['Given', `${describeWork(lending.given)}; ${formatSize(lending.disk_bytes)} stored`],
          ['Used', describeWork(lending.used)],
        ]
      : []),
    ...Object.entries(status.pending_settings).map(([key, waitsFor]) => [
      'Waiting',
      `The new ${key} applies ${waitsFor === 'restart' ? 'at the next start' : 'when the running requests have ended'}.`,
    ]),
    ...(network?.address ? [['Links at', network.address]] : []),
    ...(network?.firewall === 'blocked'
      ? [['Firewall', 'It blocks links to this PC. Use "stagecoach network firewall".']]
      : []),
    ...(network?.firewall === 'too_wide'
      ? [['Firewall', 'An earlier rule opens every port. Use "stagecoach network firewall".']]
      : []),
    ...describeRivals(network?.models ?? []).map((line) => ['Name', line]),
    ...peers.flatMap(({ name, ban }) =>
      ban ? [[ban.dropped ? 'Dropped' : 'Banned', `${name}: ${ban.reason}`]] : [],
    ),
    ...(network?.problems ?? []).map(({ address, message, remedy }) => [
      'No link',
      `${address}: ${message} ${remedy}`,
    ]),
  ]);
  const peerRows = peers.map((peer) => [
    peer.name,
    peer.id.slice(0, 12),
    peer.link === 'relayed' ? `${peer.state}, relayed` : peer.state,
    peer.rtt_ms === null ? '' : `${peer.rtt_ms.toFixed(1)} ms`,
    peer.contributing ? formatSize(peer.free_bytes) : 'nothing',
    peer.devices.map(({ type }) => type).join(', '),
  ]);
  const unloaded = status.models.filter(({ name }) => !stages.some(({ model }) => model === name));
  const sections = [
    summary,
    stages.length > 0 && describeStages(stages),
    describeCompiles(status.compiles),
    unloaded
      .flatMap(({ name, refusals }) =>
        refusals.map((refusal) => describeRefusal(`${name}: ${refusal.stage}`, refusal)),
      )
      .join('\n'),
    peers.length > 0 && table([['PEER', 'ID', 'STATE', 'PING', 'LENDS', 'DEVICES'], ...peerRows]),
  ];
  return sections.filter(Boolean).join('\n\n');
}
