import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import type { DeviceInfo, DoctorCheck, DoctorReport } from '../../shared/devices.ts';
import { asStagecoachError, type ErrorBody } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { ignore, onAbort } from '../../shared/waiting.ts';
import { SMALL_DECODER, writeRandomCheckpoint } from '../models/families/random.ts';
import type { Imported } from '../models/importer.ts';
import { isDecoder, type Model } from '../models/manifest.ts';
import { smallGraph } from '../models/self-test.ts';
import { VERSION } from '../programs/installation.ts';
import { DeviceLoader, type Measures } from '../stages/device-loader.ts';
import { WorkerReservation } from '../stages/reservation.ts';
import { sampleRunFor } from '../stages/sample-run.ts';
import { describeReport } from './doctor-text.ts';
import type { Call } from './services.ts';

const KINDS = ['graph', 'decoder'] as const;

/** Puts every device through the gate with a small graph and a small decoder. */
export async function runDoctor(call: Call): Promise<DoctorReport> {
  const { host, signal, onProgress } = call;
  onProgress({ text: 'Looking for devices' });
  host.hardware.kernels.reset();
  const list = await host.hardware.list({ refresh: true });
  const folder = await fs.promises.mkdtemp(host.home.path('tmp', 'doctor-'));
  const imported: Imported[] = [];
  try {
    const sources = [path.join(folder, 'graph.onnx'), path.join(folder, 'decoder')];
    await fs.promises.writeFile(at(sources, 0), smallGraph());
    writeRandomCheckpoint(at(sources, 1), SMALL_DECODER);
    for (const source of sources)
      imported.push(
        await host.importer.import(
          { source, quantize: source.endsWith('.onnx') ? undefined : 'int4' },
          signal,
          ignore,
        ),
      );
    const devices: DoctorReport['devices'][number][] = [];
    for (const device of host.hardware.devices) {
      const checks: DoctorCheck[] = [];
      for (const [index, kind] of KINDS.entries()) {
        onProgress({ text: `Testing ${device.name} (${device.ep}) with a ${kind}` });
        const { id } = at(imported, index);
        const model = {
          id,
          name: 'self-test',
          manifest: await host.store.manifest(id),
          isPrivate: true,
        };
        checks.push({ model: kind, ...(await check(call, model, device)) });
      }
      devices.push({ ...device, checks });
    }
    const system = `${os.type()} ${os.release()} ${process.arch}, ${os.availableParallelism()} threads`;
    const report = {
      ...list,
      devices,
      // The tests may have shown that ours don't work.
      kernels: host.hardware.kernels.status(),
      version: VERSION,
      node: process.version,
      system,
      total_memory_bytes: os.totalmem(),
    };
    return { ...report, text: describeReport(report).replaceAll(os.homedir(), '~') };
  } finally {
    for (const { unpin } of imported) unpin();
    await fs.promises.rm(folder, { recursive: true, force: true });
    await host.sweep();
  }
}

async function check(
  { host, signal }: Call,
  model: Model,
  device: DeviceInfo,
): Promise<Omit<DoctorCheck, 'model'>> {
  const { manifest } = model;
  const context = isDecoder(manifest) ? manifest.context_limit : 0;
  const part = { start: 0, end: manifest.blocks.length, context, slots: Math.sign(context) };
  const spec = host.stages.specFor(model, part, { worker: null });
  const measures: Measures = { wantsError: true };
  let refusal: ErrorBody | null = null;
  let kernels: string | null = null;
  let reservation: WorkerReservation | undefined;
  const stopListening = onAbort(signal, () => void reservation?.close());
  try {
    signal.throwIfAborted();
    const sample = await sampleRunFor(host.store.blobs, manifest, part, undefined);
    const claims = [spec.claim([device])];
    await host.routes.makeWay((released) => !host.ledger.shortfall(claims, released));
    signal.throwIfAborted();
    reservation = WorkerReservation.of(spec, [device]);
    ({ kernels } = await new DeviceLoader(spec, reservation, sample).load(device, measures));
  } catch (error) {
    signal.throwIfAborted();
    refusal = asStagecoachError(error).toBody();
  } finally {
    stopListening();
    await reservation?.close();
  }
  const tested = refusal?.code !== 'budget_exceeds_device';
  // Neither a shorter context nor a peer would help the self-test.
  if (refusal && !tested)
    refusal = { ...refusal, remedy: 'Unload a model, or raise the memory limit.' };
  const { report, error, runMs, peakRssBytes } = measures;
  return {
    passed: refusal === null,
    tested,
    refusal,
    kernels,
    fraction_on_target: report?.fraction_on_target ?? null,
    weight_fraction_on_target: report?.weight_fraction_on_target ?? null,
    fallback_ops: report?.fallback_ops ?? {},
    error: error !== undefined && Number.isFinite(error) ? error : null,
    run_ms: runMs ?? null,
    peak_rss_bytes: peakRssBytes ?? report?.peak_rss_bytes ?? null,
  };
}
