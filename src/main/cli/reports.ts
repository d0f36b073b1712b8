import { formatSize } from '../../shared/sizes.ts';
import type { CatalogueEntry, ModelSummary, StageStatus, Status } from '../../shared/status.ts';
import { table } from './terminal.ts';

export function describeModels(models: readonly ModelSummary[]): string {
  if (models.length === 0) return 'No models yet. Add one with "stagecoach add".';
  const rows = models.map((model) => {
    const marks = [model.private && 'private', model.kept && 'kept'].filter(Boolean).join(', ');
    return [
      model.name,
      model.kind.replace('_', ' '),
      formatSize(model.bytes),
      model.id.slice(0, 12),
      marks,
    ];
  });
  return table([['NAME', 'KIND', 'SIZE', 'ID'], ...rows]);
}

export function describeCatalogue(entries: readonly CatalogueEntry[]): string {
  const places = { this_pc: 'this PC', network: 'the network', nowhere: 'neither' };
  const rows = entries.map((entry) => [
    entry.source,
    ...[entry.download_bytes, entry.stored_bytes, entry.memory_bytes].map(formatSize),
    places[entry.fits],
  ]);
  return table([['SOURCE', 'DOWNLOAD', 'DISK', 'MEMORY', 'FITS'], ...rows]);
}

export function describeStages(stages: readonly StageStatus[]): string {
  const rows = stages.map((stage) => [
    stage.model,
    stage.name,
    stage.peer?.name ?? 'here',
    stage.device,
    stage.fraction_on_target === null
      ? 'unknown'
      : `${Math.round(stage.fraction_on_target * 100)}%`,
    formatSize(stage.rss_bytes),
    formatSize(stage.peak_rss_bytes),
    String(stage.runs),
  ]);
  const refusals = stages.flatMap((stage) =>
    stage.refusals.map(
      ({ device, message }) => `${stage.name} is not on the ${device}: ${message}`,
    ),
  );
  return [
    table([['MODEL', 'STAGE', 'HOST', 'DEVICE', 'ON TARGET', 'RSS', 'PEAK', 'RUNS'], ...rows]),
    ...refusals,
  ].join('\n');
}

export function describeStatus(status: Status): string {
  const { memory, network, peers, stages } = status;
  const summary = table([
    ['Host', `${status.name} (${status.id.slice(0, 12)}), ${status.url ?? 'not running'}`],
    [
      'Memory',
      `${formatSize(memory.reserved_bytes)} reserved of ${formatSize(memory.capacity_bytes)}`,
    ],
    ['Lending', `${status.contributing ? 'yes' : 'no'}. ${status.contributing_reason}`],
    ...(network?.address ? [['Links at', network.address]] : []),
    ...(network?.problems ?? []).map(({ address, message, remedy }) => [
      'No link',
      `${address}: ${message} ${remedy}`,
    ]),
  ]);
  const peerRows = peers.map((peer) => [
    peer.name,
    peer.state,
    peer.rtt_ms === null ? '' : `${peer.rtt_ms.toFixed(1)} ms`,
    peer.contributing ? formatSize(peer.free_bytes) : 'nothing',
  ]);
  const sections = [
    summary,
    stages.length > 0 && describeStages(stages),
    peers.length > 0 && table([['PEER', 'STATE', 'PING', 'LENDS'], ...peerRows]),
  ];
  return sections.filter(Boolean).join('\n\n');
}
