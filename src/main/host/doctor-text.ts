import os from 'node:os';
import path from 'node:path';
import {
  describeKernels,
  describeTerms,
  describeRealSize,
  formatFraction,
  formatRate,
  RUNTIME_KERNELS,
  type CpuKernels,
  type DeviceInfo,
  type DeviceList,
  type DoctorCheck,
  type DoctorReport,
} from '../../shared/devices.ts';
import { formatSize } from '../../shared/sizes.ts';

export function withoutUserFolder(text: string): string {
  return text.replaceAll(os.homedir() + path.sep, `~${path.sep}`);
}

export function describeDevice(device: DeviceInfo, kernels: CpuKernels): string {
  const { own_memory_bytes: ownBytes, plugin } = device;
  const memory = ownBytes === null ? 'its own memory' : `${formatSize(ownBytes)} of its own`;
  const facts = [
    device.vendor,
    device.provider,
    `id ${device.id}`,
    device.adapter_id !== null && `LUID ${device.adapter_id}`,
    device.driver !== null && `driver ${device.driver}`,
    device.shared_memory ? 'shared memory' : memory,
    plugin && `plugin ${plugin.version ?? ''} at ${plugin.path}`,
  ];
  const lines = [
    `${device.type.toUpperCase()}  ${device.name}`,
    facts.filter(Boolean).join(', '),
    device.ep === 'cpu' &&
      `Kernels: ${describeKernels(kernels.name)}. ${kernels.reason ?? ''}`.trim(),
  ];
  return lines.filter(Boolean).join('\n     ');
}

export function describeOffersAndProblems({
  offers,
  problems,
}: Omit<DeviceList, 'devices'>): string[] {
  return [
    ...offers
      .filter(({ installed }) => !installed)
      .map(({ name, package: own }) =>
        [
          `${own?.title ?? name} can be installed: stagecoach devices install ${name}`,
          ...(own ? [describeTerms(own)] : []),
        ].join('\n     '),
      ),
    ...problems.map(
      ({ source, code, message, remedy }) => `${source}: ${code}. ${message.trim()} ${remedy}`,
    ),
  ];
}

function describeCheck(check: DoctorCheck): string {
  const left = Object.entries(check.fallback_ops).map(
    ([operator, count]) => `${count} ${operator}`,
  );
  const { prefill_tokens_per_s: prefill, decode_tokens_per_s: decode, load_ms: loadMs } = check;
  const figures = [
    check.refusal ? `${check.tested ? 'REFUSED' : 'not tested'} (${check.refusal.code})` : 'passed',
    check.kernels !== null && check.kernels !== RUNTIME_KERNELS && `${check.kernels} kernels`,
    check.fraction_on_target !== null && `${formatFraction(check.fraction_on_target)} of nodes`,
    check.weight_fraction_on_target !== null &&
      `${formatFraction(check.weight_fraction_on_target)} of weights`,
    check.error !== null && `error ${check.error.toExponential(1)}`,
    check.run_ms !== null && decode === null && `${check.run_ms.toFixed(1)} ms`,
    check.peak_rss_bytes !== null && `peak ${formatSize(check.peak_rss_bytes)}`,
  ];
  const speeds = [
    prefill !== null && `prefill ${formatRate(prefill)} over ${check.prompt_tokens ?? 0} tokens`,
    decode !== null && `decode ${formatRate(decode)}`,
    check.context !== null && `context ${check.context}`,
    loadMs !== null && `loaded in ${(loadMs / 1000).toFixed(1)} s`,
  ];
  const isStored = check.model === 'stored';
  const lines = [
    isStored && check.stage,
    figures.filter(Boolean).join(', '),
    (isStored || check.model === 'layer' || decode !== null) && speeds.filter(Boolean).join(', '),
    left.length > 0 && `on the CPU: ${left.join(', ')}`,
    check.refusal && `${check.refusal.message.trim()} ${check.refusal.remedy}`.trim(),
  ];
  return `     ${check.model.padEnd(9)}${lines.filter(Boolean).join(`\n${' '.repeat(14)}`)}`;
}

export function describeReport(report: Omit<DoctorReport, 'text'>): string {
  return [
    `Stagecoach ${report.version}, ONNX Runtime ${report.onnxruntime ?? 'did not load'}, Node ${report.node}\n` +
      `${report.system}, ${formatSize(report.total_memory_bytes)} of RAM`,
    ...report.devices.map((device) =>
      [
        describeDevice(device, report.kernels),
        ...[...device.checks, ...device.real_size].map(describeCheck),
      ].join('\n'),
    ),
    describeRealSize(report),
    ...describeOffersAndProblems(report),
  ].join('\n\n');
}
