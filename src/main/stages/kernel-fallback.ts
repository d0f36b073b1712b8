// Tells whether our kernels are at fault when a load fails, so that the runtime's can take their place.
import type { DeviceInfo } from '../../shared/devices.ts';
import { asStagecoachError, codeOf, StagecoachError } from '../../shared/errors.ts';
import type { InstructionSet } from '../../shared/kernels.ts';
import type { Tensor } from '../../shared/tensor.ts';
import type { Composed } from '../models/lower/for-device.ts';
import { TooLong } from './confinement.ts';
import { checkTestLayer, runTestLayer, type TestLayer } from './kernel-gate.ts';
import { loadOn } from './load.ts';
import type { StageSpec } from './spec.ts';
import type { Worker } from './worker.ts';

/** A failure that may be due to our kernels, so that the runtime's are worth a try. */
export class KernelFailure extends StagecoachError {
  constructor(cause: unknown) {
    const { code, message, remedy } = asStagecoachError(cause);
    super(code, message, remedy);
  }
}

/** Runs `load`. If it fails with our kernels, it runs once more with the runtime's. */
export async function withKernelFallback<Result>(
  spec: StageSpec,
  load: () => Promise<Result>,
): Promise<Result> {
  try {
    return await load();
  } catch (failure) {
    if (!(failure instanceof KernelFailure)) throw failure;
    spec.kernels = undefined;
    try {
      const result = await load();
      excludeFromKernels(spec, failure);
      return result;
    } catch (error) {
      // If the stored graph fails too, the fault is the model's. A lack of memory leaves that open.
      if (codeOf(error) === 'budget_exceeds_device') excludeFromKernels(spec, failure);
      throw error;
    }
  }
}

/** At their first use in each run of the host, our kernels must give the runtime's results. */
export async function gateKernels(
  { host, loadOptions, kernels: set }: StageSpec,
  worker: Worker,
  device: DeviceInfo,
  { reference, lowered }: TestLayer,
  signal: AbortSignal,
): Promise<void> {
  const { kernels } = host.hardware;
  const run = async (composed: Composed, own?: InstructionSet): Promise<Tensor[]> => {
    const load = { ...loadOptions, composed, device, kernels: own };
    return runTestLayer((await loadOn(worker, load, signal)).calls, signal);
  };
  const expected = await run(reference);
  try {
    await blamingKernels(
      run(lowered, set).then((got) => checkTestLayer(got, expected)),
      signal,
    );
    kernels.hasPassed = true;
  } catch (error) {
    if (error instanceof KernelFailure) kernels.refuse(error);
    throw error;
  }
}

/** The host's own limits on memory and time, and an unload, say nothing against our kernels. */
export function blamingKernels<Result>(
  work: Promise<Result>,
  signal: AbortSignal,
): Promise<Result> {
  return work.catch((error: unknown) => {
    signal.throwIfAborted();
    const isLimit = codeOf(error) === 'budget_exceeds_device' || error instanceof TooLong;
    throw isLimit ? error : new KernelFailure(error);
  });
}

/** Later plans then reserve for the runtime's kernels. What a peer asked for decides nothing here. */
function excludeFromKernels(
  { host, model, settings, lentTo }: StageSpec,
  failure: KernelFailure,
): void {
  const { kernels } = host.hardware;
  if (lentTo === undefined && kernels.choose(settings, model)) kernels.exclude(model, failure);
}
