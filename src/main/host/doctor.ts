import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import {
  formatRate,
  type DeviceInfo,
  type DoctorCheck,
  type DoctorReport,
} from '../../shared/devices.ts';
import { StagecoachError, type ErrorBody } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { describeTarget, type CompiledFor } from '../../shared/precompiled.ts';
import { ignore } from '../../shared/waiting.ts';
import { REAL_LAYER, SMALL_DECODER, writeRandomCheckpoint } from '../models/families/random.ts';
import { encoderOf, hasStaticState, isDecoder, type Model } from '../models/manifest.ts';
import { compiledTargetIn, describePart } from '../models/part.ts';
import { hasExperts } from '../models/reads.ts';
import { smallGraph } from '../models/self-test.ts';
import { VERSION } from '../programs/installation.ts';
import { check, notTested, type Test } from './doctor-check.ts';
import { describeReport, withoutUserFolder } from './doctor-text.ts';
import type { Call, Handler } from './services.ts';

/** A language model's first block is its embedding. */
const FIRST_LAYER = { start: 1, end: 2 };
/**
 * The real layer has 20 times the small decoder's weights, and gets many more tokens. A device that reads
 * the small one's prompt more slowly than this is a simulator, and would take many minutes.
 */
const LEAST_SMALL_TOKENS_PER_S = 100;

export const runDoctor: Handler<'doctor'> = (call, { model }) => {
  const { host, signal, onProgress } = call;
  const waiting = setTimeout(() => onProgress({ text: 'Waiting for another self-test' }));
  return host.doctorRuns.run(async () => {
    clearTimeout(waiting);
    signal.throwIfAborted();
    return (host.doctorReport = await testDevices(call, model));
  });
};

/**
 * Puts every device through the gate with a small graph and a small decoder. Then it times prefill and
 * decode at the real size and context: on a stored model, or else on a layer that is made up.
 */
async function testDevices(call: Call, name: string | undefined): Promise<DoctorReport> {
  const { host, signal, onProgress } = call;
  const stored = name === undefined ? undefined : await storedModel(call, name);
  onProgress({ text: 'Looking for devices' });
  host.hardware.kernels.reset();
  const list = await host.hardware.list({ refresh: true });
  const folder = await fs.promises.mkdtemp(host.home.path('tmp', 'doctor-'));
  const unpins: (() => void)[] = [];
  const madeUp = async (file: string, write: (source: string) => void): Promise<Model> => {
    const source = path.join(folder, file);
    write(source);
    const quantize = file.endsWith('.onnx') ? undefined : 'int4';
    const { id, unpin } = await host.importer.import({ source, quantize }, signal, ignore);
    unpins.push(unpin);
    return { id, name: 'self-test', manifest: await host.store.manifest(id), isPrivate: true };
  };
  try {
    onProgress({ text: 'Making the test models' });
    const [graph, decoder] = [
      await madeUp('graph.onnx', (file) => fs.writeFileSync(file, smallGraph())),
      await madeUp('decoder', (source) => writeRandomCheckpoint(source, SMALL_DECODER)),
    ];
    let layer: Model | undefined;
    const realLayer = async (): Promise<Model> =>
      (layer ??= await madeUp('layer', (source) => writeRandomCheckpoint(source, REAL_LAYER)));
    const small: Test[] = [
      { type: 'graph', model: graph, range: wholeOf(graph) },
      {
        ...{ type: 'decoder', model: decoder, range: wholeOf(decoder) },
        context: SMALL_DECODER.max_position_embeddings,
      },
    ];
    const devices: DoctorReport['devices'][number][] = [];
    for (const device of host.hardware.devices) {
      const tell = (what: string): void =>
        onProgress({ text: `Testing ${device.name} (${device.ep}) with ${what}` });
      const checks: DoctorCheck[] = [];
      for (const test of small) {
        tell(`a small ${test.type}`);
        checks.push(await check(call, test, device));
      }
      tell(stored?.name ?? 'a layer of real size');
      const real = stored
        ? await checkStored(call, stored, device)
        : [await checkLayer(call, realLayer, device, at(checks, 1))];
      devices.push({ ...device, checks, real_size: real });
    }
    const system = `${os.type()} ${os.release()} ${process.arch}, ${os.availableParallelism()} threads`;
    const report = {
      ...list,
      devices,
      model: stored?.name ?? null,
      // The tests may have shown that ours don't work.
      kernels: host.hardware.kernels.status(),
      version: VERSION,
      node: process.version,
      system,
      total_memory_bytes: os.totalmem(),
    };
    return { ...report, text: withoutUserFolder(describeReport(report)) };
  } finally {
    for (const unpin of unpins) unpin();
    await fs.promises.rm(folder, { recursive: true, force: true });
    await host.sweep();
  }
}

/** For an adapter, its base. */
async function storedModel({ host, signal, onProgress }: Call, name: string): Promise<Model> {
  const { name: known } = host.store.entry(name);
  const { model } = await host.library.withBase(known, signal);
  if (model.isBorrowed) {
    const message = `"${model.name}" is a peer's model, and this PC stores only the parts that it runs.`;
    throw new StagecoachError(
      'invalid_request',
      message,
      'Test it on the PC that shares it.',
      'model',
    );
  }
  // The test then uses what that has compiled. If there is no memory for it, the test says so too.
  await host.stages.compiles.finish(model.name, signal, onProgress).catch(ignore);
  signal.throwIfAborted();
  return model;
}

/** The layer takes seconds to make, so it is made only for a device that did well with the `small` decoder. */
async function checkLayer(
  call: Call,
  layer: () => Promise<Model>,
  device: DeviceInfo,
  { refusal, prefill_tokens_per_s: rate }: DoctorCheck,
): Promise<DoctorCheck> {
  const skipped = (code: string, message: string): DoctorCheck =>
    notTested('layer', 'layers 0–0', {
      code,
      message,
      remedy: '"stagecoach doctor --model NAME" tests a stored model all the same.',
    });
  if (refusal) return skipped(refusal.code, 'The small decoder has not passed.');
  if (device.ep !== 'cpu' && rate !== null && rate < LEAST_SMALL_TOKENS_PER_S) {
    const message = `At ${formatRate(rate)} on the small decoder's prompt, a real layer would take many minutes.`;
    return skipped('run_too_long', message);
  }
  return check(call, { type: 'layer', model: await layer(), range: FIRST_LAYER }, device);
}

/** Tests each stage. A language model that is too large for the device has its first layer tested too. */
async function checkStored(call: Call, model: Model, device: DeviceInfo): Promise<DoctorCheck[]> {
  const { manifest } = model;
  const encoder = hasStaticState(manifest) ? encoderOf(model) : undefined;
  const checks = encoder ? await checkStored(call, encoder, device) : [];
  const ranges =
    'stages' in manifest
      ? manifest.stages.map((_, start) => ({ start, end: start + 1 }))
      : [wholeOf(model)];
  const lacksExperts = hasExperts(manifest.blocks) && device.ep !== 'webgpu';
  const staysOnCpu = device.ep !== 'cpu' && (encoder !== undefined || lacksExperts);
  for (const range of ranges) {
    const test: Test = { type: 'stored', model, range };
    const target = compiledTargetIn(manifest, range);
    const isForOther = target && target.provider !== device.provider;
    const reason = staysOnCpu ? ONLY_CPU : isForOther && boundTo(target);
    const whole = reason
      ? notTested('stored', describePart(manifest, range), reason)
      : await check(call, test, device);
    checks.push(whole);
    if (
      isDecoder(manifest) &&
      manifest.blocks.length > 1 &&
      whole.refusal?.code === 'budget_exceeds_device'
    )
      checks.push(await check(call, { ...test, range: FIRST_LAYER }, device));
  }
  return checks;
}

const ONLY_CPU: ErrorBody = {
  code: 'no_runnable_device',
  message:
    "Layers with experts run only on the CPU and WebGPU, and those that read an encoder's output only on the CPU.",
  remedy: '',
};

function boundTo(target: CompiledFor): ErrorBody {
  const message = `It is compiled for ${describeTarget(target)}.`;
  return { code: 'no_runnable_device', message, remedy: '' };
}

function wholeOf({ manifest }: Model): Test['range'] {
  return { start: 0, end: manifest.blocks.length };
}
