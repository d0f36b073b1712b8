import {
  describeKernels,
  describeTerms,
  formatFraction,
  RUNTIME_KERNELS,
  type CpuKernels,
  type DeviceInfo,
  type DeviceList,
  type DoctorCheck,
  type DoctorReport,
} from '../../shared/devices.ts';
import { formatSize } from '../../shared/sizes.ts';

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
  const figures = [
    check.refusal ? `${check.tested ? 'REFUSED' : 'not tested'} (${check.refusal.code})` : 'passed',
    check.kernels !== null && check.kernels !== RUNTIME_KERNELS && `${check.kernels} kernels`,
    check.fraction_on_target !== null && `${formatFraction(check.fraction_on_target)} of nodes`,
    check.weight_fraction_on_target !== null &&
      `${formatFraction(check.weight_fraction_on_target)} of weights`,
    check.error !== null && `error ${check.error.toExponential(1)}`,
    check.run_ms !== null && `${check.run_ms.toFixed(1)} ms`,
    check.peak_rss_bytes !== null && `peak ${formatSize(check.peak_rss_bytes)}`,
  ];
  const lines = [
    figures.filter(Boolean).join(', '),
    left.length > 0 && `on the CPU: ${left.join(', ')}`,
    check.refusal && `${check.refusal.message.trim()} ${check.refusal.remedy}`,
  ];
  return `     ${check.model.padEnd(9)}${lines.filter(Boolean).join(`\n${' '.repeat(14)}`)}`;
}

export function describeReport(report: Omit<DoctorReport, 'text'>): string {
  return [
    `Stagecoach ${report.version}, ONNX Runtime ${report.onnxruntime ?? 'did not load'}, Node ${report.node}\n` +
      `${report.system}, ${formatSize(report.total_memory_bytes)} of RAM`,
    ...report.devices.map((device) =>
      [describeDevice(device, report.kernels), ...device.checks.map(describeCheck)].join('\n'),
    ),
    ...describeOffersAndProblems(report),
  ].join('\n\n');
}
