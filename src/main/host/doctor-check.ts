// One of the doctor's tests: a part of a model on one device, through the gate and timed.
import type { DeviceInfo, DoctorCheck } from '../../shared/devices.ts';
import { asStagecoachError, type ErrorBody } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { onAbort } from '../../shared/waiting.ts';
import { isForSlowness } from '../machine/findings.ts';
import { isDecoder, type Model } from '../models/manifest.ts';
import type { BlockRange } from '../models/part.ts';
import { demandOf } from '../placement/demand.ts';
import { DeviceLoader, type Measures } from '../stages/device-loader.ts';
import { WorkerReservation } from '../stages/reservation.ts';
import { sampleRunFor, type SampleRun } from '../stages/sample-run.ts';
import type { StageSpec } from '../stages/spec.ts';
import type { Call } from './services.ts';

export interface Test {
  readonly type: DoctorCheck['model'];
  readonly model: Model;
  readonly range: BlockRange;
  /** In place of the context that the owner's settings give the model. */
  readonly context?: number;
  /** In place of the stage's own example, or of made-up inputs. */
  readonly sample?: SampleRun;
}

/** The stage as a route would have it, with the most slots that fit once unused models have made way. */
async function specFor({ host }: Call, test: Test, device: DeviceInfo): Promise<StageSpec> {
  const { model, range } = test;
  const demand = demandOf(model, host.settings.current);
  const context = test.context ?? demand.context;
  const choices = isDecoder(model.manifest) ? (test.type === 'stored' ? demand.slots : [1]) : [0];
  const specs = choices.map((slots) =>
    host.stages.specFor(model, { ...range, context, slots }, { worker: null }),
  );
  const least = at(specs, specs.length - 1);
  await host.routes.makeWay(
    (released) => !host.ledger.shortfall([least.claim([device])], released),
  );
  return specs.find((spec) => !host.ledger.shortfall([spec.claim([device])])) ?? least;
}

export async function check(call: Call, test: Test, device: DeviceInfo): Promise<DoctorCheck> {
  const { host, signal, onProgress } = call;
  const { type, model } = test;
  // The CPU is the measure. Comparing it with an exact reference is quick only on a small model.
  const measures: Measures = { wantsError: type === 'graph' || type === 'decoder' };
  const spec = await specFor(call, test, device);
  const sample =
    test.sample ?? (await sampleRunFor(host.store.blobs, model.manifest, spec.part, undefined));
  signal.throwIfAborted();
  if (!sample) {
    return notTested(type, spec.name, {
      code: 'invalid_request',
      message: `There are no inputs to test "${spec.name}" with.`,
      remedy: 'Give the stage "shapes" or "example_inputs" in a stage graph\'s manifest.',
    });
  }
  let refusal: ErrorBody | null = null;
  let kernels: string | null = null;
  let reservation: WorkerReservation | undefined;
  const stopListening = onAbort(
    signal,
    () => void reservation?.close(asStagecoachError(signal.reason)),
  );
  try {
    reservation = WorkerReservation.of(spec, [device]);
    // The self-test's own models have no names that would tell the owner anything.
    const options = type === 'stored' ? { onProgress } : {};
    ({ kernels } = await new DeviceLoader(spec, reservation, sample, options).load(
      device,
      measures,
    ));
  } catch (error) {
    signal.throwIfAborted();
    refusal = asStagecoachError(error).toBody();
  } finally {
    stopListening();
    await reservation?.close();
  }
  const lacksMemory = refusal?.code === 'budget_exceeds_device';
  // A peer would not help a test.
  if (refusal && lacksMemory)
    refusal = { ...refusal, remedy: 'Unload a model, or raise the memory limit.' };
  const { report, error, runMs, times, loadMs, peakRssBytes } = measures;
  return {
    model: type,
    stage: spec.name,
    context: spec.part.context || null,
    passed: refusal === null,
    tested: !lacksMemory && !(refusal && isForSlowness(refusal)),
    refusal,
    kernels,
    fraction_on_target: report?.fraction_on_target ?? null,
    weight_fraction_on_target: report?.weight_fraction_on_target ?? null,
    fallback_ops: report?.fallback_ops ?? {},
    error: error !== undefined && Number.isFinite(error) ? error : null,
    load_ms: loadMs ?? null,
    run_ms: runMs ?? null,
    prompt_tokens: times?.prompt_tokens ?? null,
    prefill_tokens_per_s: times ? 1000 / times.prefill_ms : null,
    decode_tokens_per_s: times ? 1000 / times.decode_ms : null,
    peak_rss_bytes: peakRssBytes ?? report?.peak_rss_bytes ?? null,
  };
}

export function notTested(type: Test['type'], stage: string, why: ErrorBody): DoctorCheck {
  return {
    ...{ model: type, stage, context: null },
    ...{ passed: false, tested: false, refusal: why, kernels: null },
    ...{ fraction_on_target: null, weight_fraction_on_target: null, fallback_ops: {}, error: null },
    ...{ load_ms: null, run_ms: null, peak_rss_bytes: null },
    ...{ prompt_tokens: null, prefill_tokens_per_s: null, decode_tokens_per_s: null },
  };
}
