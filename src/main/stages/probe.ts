import path from 'node:path';
import {
  isDefaultAdapter,
  type DeviceInfo,
  type DeviceList,
  type Plugin,
  type ProviderOffer,
} from '../../shared/devices.ts';
import { asStagecoachError, StagecoachError } from '../../shared/errors.ts';
import { uniqueBy } from '../../shared/lists.ts';
import {
  devicesReplySchema,
  providersReplySchema,
  statsSchema,
} from '../../shared/protocol/messages.ts';
import { ignore, settlesWithin } from '../../shared/waiting.ts';
import { smallestGraph } from '../models/self-test.ts';
import { graphTensors } from './load.ts';
import { Worker, type WorkerWaits } from './worker.ts';

/** A driver that hangs must not hold up the first request for as long as a compile may take. */
const PROBE_CALL_MS = 60_000;

const INSTALL_MS = 3600_000;
const PROGRESS_INTERVAL_MS = 200;

export type FoundDevices = Omit<DeviceList, 'kernels'>;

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

/** Lists the runtime's own devices, and then those of each provider library. */
export async function probeDevices(
  libraries: readonly string[],
  usualWaits: WorkerWaits,
  signal: AbortSignal,
): Promise<FoundDevices> {
  const waits = { ...usualWaits, callMs: Math.min(usualWaits.callMs, PROBE_CALL_MS) };
  const devices: DeviceInfo[] = [];
  const problems: DeviceList['problems'][number][] = [];
  const attempt = <Result>(
    source: string,
    work: (worker: Worker) => Promise<Result>,
  ): Promise<Result | undefined> =>
    inWorker(waits, signal, work).catch((error: unknown) => {
      signal.throwIfAborted();
      problems.push({ source, ...asStagecoachError(error).toBody() });
      return undefined;
    });
  const ask = async (
    worker: Worker,
    plugin?: Plugin,
  ): Promise<{ onnxruntime: string; devices: DeviceInfo[] }> =>
    devicesReplySchema.parse((await worker.call({ op: 'devices', body: { plugin } }, signal)).body);

  const onnxruntime = await attempt('ONNX Runtime', async (worker) => {
    const own = await ask(worker);
    devices.push(...own.devices.filter((device) => !isDefaultAdapter(device)));
    for (const device of own.devices.filter(isDefaultAdapter)) {
      const load = { op: 'load', body: { device }, tensors: graphTensors([smallestGraph()]) };
      await worker.call(load, signal).then(() => devices.push(device), ignore);
    }
    return own.onnxruntime;
  });
  const hasWindowsMl =
    process.platform === 'win32' || process.env.STAGECOACH_WINDOWS_ML !== undefined;
  const offers: ProviderOffer[] = [];
  const plugins: Plugin[] = [];
  for (const source of hasWindowsMl ? ['catalog', 'packages'] : []) {
    await attempt(`The Windows ML ${source}`, async (worker) => {
      const { body } = await worker.call({ op: 'providers', body: { source } }, signal);
      const found = providersReplySchema.parse(body);
      offers.push(...found.offers);
      plugins.push(...found.plugins);
    });
  }
  plugins.push(...libraries.map((file) => ({ path: path.resolve(file), version: null })));
  for (const plugin of uniqueBy(plugins, ({ path: file }) => file)) {
    await attempt(plugin.path, async (worker) => {
      const found = (await ask(worker, plugin)).devices;
      devices.push(...found);
      if (found.length > 0) return;
      throw new StagecoachError(
        'no_runnable_device',
        'The provider loads, but finds no device.',
        "Check that this PC has that vendor's hardware, and its driver.",
      );
    });
  }
  // Of two libraries for one device, the one that was found first serves it.
  const unique = uniqueBy(devices, ({ id }) => id);
  return { onnxruntime: onnxruntime ?? null, devices: unique, offers, problems };
}

/** Has the Windows ML catalog download a vendor's provider. */
export function installProvider(
  name: string,
  waits: WorkerWaits,
  signal: AbortSignal,
  onProgress: (fraction: number) => void,
): Promise<void> {
  return inWorker({ ...waits, callMs: INSTALL_MS }, signal, async (worker) => {
    const installed = worker.call({ op: 'install', body: { name } }, signal);
    while (!(await settlesWithin(installed, PROGRESS_INTERVAL_MS))) {
      const { body } = await worker.call({ op: 'stats' }, signal);
      onProgress(statsSchema.parse(body).progress ?? 0);
    }
    await installed;
  });
}
