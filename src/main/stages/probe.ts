import path from 'node:path';
import {
  isDefaultAdapter,
  type DeviceInfo,
  type DeviceList,
  type Plugin,
  type ProviderOffer,
} from '../../shared/devices.ts';
import { asStagecoachError, messageOf, StagecoachError } from '../../shared/errors.ts';
import { uniqueBy } from '../../shared/lists.ts';
import {
  devicesReplySchema,
  loadReportSchema,
  providersReplySchema,
  statsSchema,
} from '../../shared/protocol/messages.ts';
import type { Settings } from '../../shared/settings.ts';
import { tensorOf } from '../../shared/tensor-values.ts';
import { ignore, settlesWithin } from '../../shared/waiting.ts';
import { emptyGraph, float16Graph, smallestGraph } from '../models/self-test.ts';
import { graphTensors, providerOptionsOf } from './load.ts';
import { newestFirst, versionOfLibrary } from './plugin-version.ts';
import type { OwnLibraries } from './plugins/plugin-store.ts';
import { Worker, type WorkerWaits } from './worker.ts';

/** A driver that hangs must not hold up the first request for as long as a compile may take. */
const PROBE_CALL_MS = 60_000;

const INSTALL_MS = 3600_000;
const PROGRESS_INTERVAL_MS = 200;

export type FoundDevices = Omit<DeviceList, 'kernels'>;
type Problem = DeviceList['problems'][number];

/** Does some work in a worker of its own, so that a bad driver can crash only that worker. */
export async function inWorker<Result>(
  waits: WorkerWaits,
  signal: AbortSignal,
  work: (worker: Worker) => Promise<Result>,
  command?: readonly string[],
): Promise<Result> {
  const worker = await Worker.start({ command, waits }, signal);
  try {
    return await work(worker);
  } finally {
    await worker.retire();
  }
}

/** What a provider library offers. */
interface Tried {
  readonly plugin: Plugin;
  /** The devices on which it can open a session. */
  readonly devices: DeviceInfo[];
  readonly problems: Problem[];
}

/** Lists the runtime's own devices, and then those of each provider library. */
export async function probeDevices(
  settings: Pick<Settings, 'provider_library' | 'provider_option'>,
  { plugins: ownPlugins, windowsMl: library }: OwnLibraries,
  usualWaits: WorkerWaits,
  signal: AbortSignal,
): Promise<FoundDevices> {
  const waits = { ...usualWaits, callMs: Math.min(usualWaits.callMs, PROBE_CALL_MS) };
  const devices: DeviceInfo[] = [];
  const problems: Problem[] = [];
  const attempt = <Result>(
    source: string,
    work: (worker: Worker) => Promise<Result>,
  ): Promise<Result | undefined> =>
    inWorker(waits, signal, work).catch((error: unknown) => {
      signal.throwIfAborted();
      problems.push({ source, ...asStagecoachError(error).toBody() });
      return undefined;
    });

  const onnxruntime = await attempt('ONNX Runtime', async (worker) => {
    const own = await askDevices(worker, undefined, signal);
    devices.push(...own.devices.filter((device) => !isDefaultAdapter(device)));
    for (const device of own.devices.filter(isDefaultAdapter)) {
      const load = { op: 'load', body: { device }, tensors: graphTensors([smallestGraph()]) };
      await worker.call(load, signal).then(() => devices.push(device), ignore);
    }
    return own.onnxruntime;
  });
  for (const [index, device] of devices.entries()) {
    if (device.ep === 'webgpu')
      devices[index] = { ...device, has_float16: await hasFloat16(device, waits, signal) };
  }
  const hasWindowsMl =
    process.platform === 'win32' || (process.env.STAGECOACH_WINDOWS_ML ?? library) !== undefined;
  const offers: ProviderOffer[] = [];
  const plugins = [...ownPlugins];
  for (const source of hasWindowsMl ? ['catalog', 'packages'] : []) {
    await attempt(`The Windows ML ${source}`, async (worker) => {
      const { body } = await worker.call({ op: 'providers', body: { source, library } }, signal);
      const found = providersReplySchema.parse(body);
      offers.push(...found.offers);
      plugins.push(...found.plugins);
    });
  }
  const named = settings.provider_library.map((file) => path.resolve(file));
  plugins.push(...named.map((file) => ({ path: file, version: null })));
  const tried: Tried[] = [];
  for (const plugin of uniqueBy(plugins, ({ path: file }) => file))
    tried.push(await tryPlugin(plugin, providerOptionsOf(settings), waits, signal));
  const chosen = choosePlugins(tried, named);
  return {
    onnxruntime: onnxruntime ?? null,
    devices: [...devices, ...chosen.devices],
    offers,
    problems: [...problems, ...chosen.problems],
  };
}

/** The runtime doesn't tell an adapter's features, so this tries. */
async function hasFloat16(
  device: DeviceInfo,
  waits: WorkerWaits,
  signal: AbortSignal,
): Promise<boolean> {
  const tensors = [...graphTensors([float16Graph()]), tensorOf('x', 'float32', [1], [1])];
  const load = { op: 'load', body: { device }, tensors };
  try {
    const { body } = await inWorker(waits, signal, (worker) => worker.call(load, signal));
    return loadReportSchema.parse(body).fraction_on_target === 1;
  } catch {
    signal.throwIfAborted();
    return false;
  }
}

async function askDevices(
  worker: Worker,
  plugin: Plugin | undefined,
  signal: AbortSignal,
): Promise<{ onnxruntime: string; devices: DeviceInfo[] }> {
  const { body } = await worker.call({ op: 'devices', body: { plugin } }, signal);
  return devicesReplySchema.parse(body);
}

/** A plugin that is too old for the runtime still lists its devices, and fails only in a session. */
async function tryPlugin(
  plugin: Plugin,
  options: Record<string, string>,
  waits: WorkerWaits,
  signal: AbortSignal,
): Promise<Tried> {
  const tried: Tried = { plugin, devices: [], problems: [] };
  const refuse = (error: unknown): void => {
    signal.throwIfAborted();
    tried.problems.push({ source: plugin.path, ...asStagecoachError(error).toBody() });
  };
  await inWorker(waits, signal, async (worker) => {
    const { devices } = await askDevices(worker, plugin, signal);
    if (devices.length === 0) {
      throw new StagecoachError(
        'no_runnable_device',
        'The provider loads, but finds no device.',
        "Check that this PC has that vendor's hardware, and its driver.",
      );
    }
    const version = await versionOfLibrary(devices[0]?.plugin?.path ?? plugin.path);
    // The NPU comes first, so that another device's crash doesn't hide it.
    for (const device of devices.toSorted((a, b) => b.type.localeCompare(a.type))) {
      const body = { device, provider_options: options };
      try {
        await worker.call({ op: 'load', body, tensors: graphTensors([emptyGraph()]) }, signal);
        const own = device.plugin ?? plugin;
        tried.devices.push({ ...device, plugin: { ...own, version: version ?? own.version } });
      } catch (error) {
        // A plugin's CPU is only for tests, and usually lacks its library.
        if (device.type !== 'cpu' || devices.length === 1) refuse(cannotOpen(device, error));
      }
    }
  }).catch(refuse);
  return tried;
}

function cannotOpen({ name }: DeviceInfo, error: unknown): StagecoachError {
  return new StagecoachError(
    'no_runnable_device',
    `The provider finds "${name}", but can't open it. ${messageOf(error)}`,
    "Get a newer version of the provider, update the device's driver, or check --provider-option.",
  );
}

/** Of the libraries that can open a device, the newest serves it. Those that the owner named come first. */
function choosePlugins(
  tried: readonly Tried[],
  named: readonly string[],
): Pick<FoundDevices, 'devices' | 'problems'> {
  const isNamed = ({ plugin }: Tried): boolean => named.includes(plugin.path);
  const versionOf = ({ devices }: Tried): string | null => devices[0]?.plugin?.version ?? null;
  const fileOf = ({ plugin }: Tried): string => path.basename(plugin.path).toLowerCase();
  const ranked = tried.toSorted(
    (a, b) => Number(isNamed(b)) - Number(isNamed(a)) || newestFirst(versionOf(a), versionOf(b)),
  );
  const sound = new Set(tried.filter(({ problems }) => problems.length === 0).map(fileOf));
  return {
    devices: uniqueBy(
      ranked.flatMap(({ devices }) => devices),
      ({ id }) => id,
    ),
    // Windows keeps old versions around. One that fails is no problem while another works.
    problems: tried.flatMap((one) => (isNamed(one) || !sound.has(fileOf(one)) ? one.problems : [])),
  };
}

/** Has the Windows ML catalog download a vendor's provider. */
export function installProvider(
  request: { name: string; library?: string },
  waits: WorkerWaits,
  signal: AbortSignal,
  onProgress: (fraction: number) => void,
): Promise<void> {
  return inWorker({ ...waits, callMs: INSTALL_MS }, signal, async (worker) => {
    const installed = worker.call({ op: 'install', body: request }, signal);
    while (!(await settlesWithin(installed, PROGRESS_INTERVAL_MS))) {
      const { body } = await worker.call({ op: 'stats' }, signal);
      onProgress(statsSchema.parse(body).progress ?? 0);
    }
    await installed;
  });
}
