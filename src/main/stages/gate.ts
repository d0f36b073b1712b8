import type { DecoderLayout } from '../../shared/decoder/layout.ts';
import { isKv } from '../../shared/decoder/state.ts';
import { formatFraction, type DeviceInfo } from '../../shared/devices.ts';
import { StagecoachError } from '../../shared/errors.ts';
import type { LoadReport } from '../../shared/protocol/messages.ts';
import type { StageCalls } from '../../shared/protocol/stage-calls.ts';
import { QUANTIZE_REMEDY } from '../../shared/qdq.ts';
import { valuesOf } from '../../shared/tensor-values.ts';
import { describeTensor, type Tensor } from '../../shared/tensor.ts';
import { needsOf } from '../models/lower/needs.ts';
import {
  isDecoder,
  isEncoder,
  isGraph,
  pipelineOf,
  type LanguageManifest,
  type Manifest,
} from '../models/manifest.ts';
import { blocksOf, namedStageOf, type Part } from '../models/part.ts';
import { isQuantized } from '../models/quantized-blocks.ts';
import { hasExperts } from '../models/reads.ts';
import type { SampleRun } from './sample-run.ts';

/** An output of zeros is off by 100%, and must fail however badly a copy was quantised. */
const MOST_ROUNDING = 0.5;

/**
 * How far an output may be off, as a share of its largest value. 1% allows for float16, and bfloat16 has
 * three bits fewer. Two devices round a quantised copy's sums differently, and each step that flips
 * spreads like the rounding itself. So they may be as far apart as the copy was from its original.
 */
export function toleranceOf(manifest: Manifest, part: Part, device: DeviceInfo): number {
  if (isDecoder(manifest)) return decoderToleranceOf(manifest, part, device);
  const usual = needsOf(device).bfloat16 ? 0.05 : 0.01;
  const rounding = Math.min(('qdq' in manifest && manifest.qdq?.largest_error) || 0, MOST_ROUNDING);
  return Math.max(namedStageOf(manifest, part)?.tolerance ?? usual, rounding);
}

function decoderToleranceOf(manifest: LanguageManifest, part: Part, { ep }: DeviceInfo): number {
  const blocks = blocksOf(manifest, part);
  // WebGPU rounds quantised experts' activations to int8, which can make a router choose another expert.
  if (hasExperts(blocks)) return isQuantized(manifest) ? 0.15 : 0.05;
  // There such a model stays in float32, and attention that is wrong can be off by less than 5%.
  const isExact =
    ep === 'webgpu' &&
    manifest.in_place &&
    !pipelineOf(manifest) &&
    !isQuantized(manifest) &&
    manifest.blocks.every(({ state }) => state.every(({ dtype }) => dtype === 'float32'));
  return isExact ? 0.01 : 0.05;
}

/** An NPU that declines a float32 graph, or overflows in it, may well take that graph quantised. */
export function withQuantizeRemedy(
  error: unknown,
  manifest: Manifest,
  device: DeviceInfo,
): unknown {
  const isCurable =
    error instanceof StagecoachError &&
    ['execution_provider_declined_graph', 'numeric_gate_failed'].includes(error.code) &&
    isNpuOrSimulator(device) &&
    isGraph(manifest) &&
    !isEncoder(manifest) &&
    !manifest.qdq;
  if (!isCurable) return error;
  const remedy = `${error.remedy} The NPU may take it on integers. ${QUANTIZE_REMEDY}`;
  return new StagecoachError(error.code, error.message, remedy);
}

/** Qualcomm's simulator lists itself as a CPU. */
export function isNpuOrSimulator({ type, ep }: DeviceInfo): boolean {
  return type === 'npu' || (type === 'cpu' && ep === 'qnn');
}

export const DRIVER_REMEDY = "Update the device's driver, or let the stage use another device.";

const LISTED_OPERATORS = 12;

/** Providers hand nodes back to the CPU without an error, so the assignment is checked. */
export function checkPlacement(device: DeviceInfo, report: LoadReport, minFraction: number): void {
  const { fraction_on_target: ofNodes, weight_fraction_on_target: ofWeights } = report;
  const fraction = ofWeights ?? ofNodes;
  if (fraction !== null && ofNodes !== 0 && fraction >= minFraction) return;
  const left = Object.entries(report.fallback_ops)
    .sort((a, b) => b[1] - a[1])
    .slice(0, LISTED_OPERATORS)
    .map(([operator, count]) => `${count} ${operator}`);
  const needed = minFraction > 0 ? ` At least ${formatFraction(minFraction)} is needed.` : '';
  throw new StagecoachError(
    'execution_provider_declined_graph',
    `${nameOf(device)} ${describeShare(report)}.${needed}` +
      (left.length > 0 ? ` Operations that it leaves to the CPU: ${left.join(', ')}.` : ''),
    'Let the stage use another device, or get a version of the model that was made for this one.' +
      (fraction !== null && ofNodes !== 0
        ? ' To accept less, lower the stage\'s "Least placement" ("stagecoach pin --min-fraction").'
        : ''),
  );
}

function describeShare(report: LoadReport): string {
  const { fraction_on_target: ofNodes, weight_fraction_on_target: ofWeights } = report;
  if (ofNodes === 0) return 'takes 0% of the stage';
  const operations = ofNodes === null ? '' : `${formatFraction(ofNodes)} of its operations`;
  if (ofWeights !== null)
    return `takes only ${formatFraction(ofWeights)} of the stage by weight${operations && ` (${operations})`}`;
  return ofNodes === null
    ? 'does not say how much of the stage it takes'
    : `takes only ${formatFraction(ofNodes)} of the stage's operations`;
}

/** How far outputs are from the expected ones, as a share of their size, and where they are worst. */
export interface Deviation {
  readonly error: number;
  /** Worded only when asked: Intl's tables take 5 MiB. */
  readonly how: () => string;
}

/**
 * The worst of the sample's runs. A device has other graphs or programs for each length of its cache, and
 * a short text would try only the first. Where the CPU attends, the device never sees the cache.
 */
export async function deviationOn(
  calls: StageCalls,
  layout: DecoderLayout | undefined,
  sample: SampleRun,
  expected: readonly Tensor[],
  signal: AbortSignal,
): Promise<Deviation> {
  const seesCache = layout?.state.some(isKv) && layout.fixed?.cache_writer !== 'cpu';
  let worst = deviationOf(await sample.run(calls, signal), expected);
  for (const room of seesCache ? (layout?.cache_lengths?.slice(1) ?? []) : []) {
    const outputs = await sample.run(calls, signal, room);
    const { error, how } = deviationOf(outputs, expected.slice(0, outputs.length));
    if (error > worst.error)
      worst = { error, how: () => `with a cache of ${room} tokens, ${how()}` };
  }
  return worst;
}

export function deviationOf(outputs: readonly Tensor[], expected: readonly Tensor[]): Deviation {
  const deviations = expected.map((reference, index) => {
    const output = outputs.find(({ name }) => name === reference.name) ?? outputs[index];
    const subject = `the output "${reference.name}"`;
    if (output?.shape.join() !== reference.shape.join()) {
      const got = output ? describeTensor(output) : 'missing';
      return {
        error: Infinity,
        how: () => `${subject} is ${got}, not ${describeTensor(reference)}`,
      };
    }
    const error = relativeError(output, reference);
    return Number.isFinite(error)
      ? {
          error,
          how: () => `${subject} is off by ${formatFraction(error, 'ceil')} of its largest value`,
        }
      : { error: Infinity, how: () => `${subject} is nowhere near the right values` };
  });
  const none: Deviation = { error: 0, how: () => '' };
  return deviations.reduce((worst, next) => (next.error > worst.error ? next : worst), none);
}

/** Providers also compute wrong numbers without an error, so the outputs are compared. */
export function checkNumbers(
  device: DeviceInfo,
  { error, how }: Deviation,
  tolerance: number,
): void {
  if (error <= tolerance) return;
  throw new StagecoachError(
    'numeric_gate_failed',
    `${nameOf(device)} gives wrong results: ${how()}. Up to ${formatFraction(tolerance)} is allowed.`,
    DRIVER_REMEDY,
  );
}

export function nameOf({ type, provider }: DeviceInfo): string {
  return `The ${type.toUpperCase()} (${provider})`;
}

function relativeError(output: Tensor, reference: Tensor): number {
  const [actual, expected] = [valuesOf(output), valuesOf(reference)];
  let worst = 0;
  let size = Number.MIN_VALUE;
  for (let index = 0; index < expected.length; index++) {
    const [got, wanted] = [Number(actual[index]), Number(expected[index])];
    if (Number.isFinite(wanted)) size = Math.max(size, Math.abs(wanted));
    if (!Object.is(got, wanted)) worst = Math.max(worst, Math.abs(got - wanted));
  }
  return worst / size;
}
