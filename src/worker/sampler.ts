import type { DraftToken, Sampling } from '../shared/decoder/step.ts';
import { StagecoachError } from '../shared/errors.ts';
import { kernelLibrary } from '../shared/kernel-library.ts';
import type { InstructionSet } from '../shared/kernels.ts';
import { at } from '../shared/lists.ts';
import { applyTranscriptRules } from './transcript.ts';

/** Tokens this far below the best weigh under 2e-9 each, and are passed over. */
const NEGLIGIBLE_LOG_RATIO = -20;

/** The tokens that could be drawn, their weights, and spare space for selecting among those. Reused. */
let scratch = { tokens: new Int32Array(), weights: new Float64Array(), spare: new Float64Array() };

/**
 * Puts the tokens that could be drawn into `scratch`, in their order and with their weights, and returns
 * their number. The best token weighs 1. At a temperature of 0, only the first in the list counts.
 */
export type Shortlist = (logits: Float32Array, sampling: Sampling) => number;

/**
 * Chooses a token, in transformers' order: penalties, mask, temperature, top-k, top-p, min-p.
 * Penalties and mask are applied to `logits` in place.
 */
export function sampleToken(
  logits: Float32Array,
  sampling: Sampling,
  mask?: Uint8Array,
  shortlist: Shortlist = plainShortlist,
): number {
  penalise(logits, sampling);
  if (mask) forbid(logits, mask);
  if (sampling.transcript) applyTranscriptRules(logits, sampling.transcript);
  const { length } = logits;
  if (scratch.tokens.length < length) {
    const [weights, spare] = [new Float64Array(length), new Float64Array(length)];
    scratch = { tokens: new Int32Array(length), weights, spare };
  }
  const { tokens } = scratch;
  const weights = scratch.weights.subarray(0, shortlist(logits, sampling));
  if (weights.length === 0) {
    throw new StagecoachError(
      'runtime_error',
      'The model gave no finite logit.',
      'Its weights may be damaged, or overflow in float16; import another variant.',
    );
  }
  if (sampling.temperature === 0) return at(tokens, 0);
  const least = leastWeightKept(weights, sampling);
  let remaining = sampling.draw * totalFrom(weights, least);
  for (let index = 0; index < weights.length; index++) {
    const weight = weights[index] ?? 0;
    if (weight >= least && (remaining -= weight) < 0) return at(tokens, index);
  }
  return at(tokens, weights.indexOf(1));
}

/** Right after `sampleToken`: a token's log-probability by the logits that it has left, whatever the temperature. */
export function logprobOf(
  logits: Float32Array,
  token: number,
  sampling: Sampling,
  shortlist: Shortlist = plainShortlist,
): number {
  const count = shortlist(logits, { ...sampling, temperature: 1, top_k: 0 });
  const weights = scratch.weights.subarray(0, count);
  const best = at(scratch.tokens, weights.indexOf(1));
  return at(logits, token) - at(logits, best) - Math.log(totalFrom(weights, 0));
}

/** The shortlist by our kernels. With top-k, it leaves out most other tokens too. */
export function kernelShortlist(name: InstructionSet): Shortlist | undefined {
  const library = kernelLibrary();
  if (!library) return undefined;
  const set: unknown = library.func('void *stagecoach_find_set(const char *name)')(name);
  const list = library.func(
    'size_t stagecoach_shortlist(void *set, void *logits, size_t count, size_t topK, ' +
      'float temperature, float leastLogRatio, void *tokens, void *weights)',
  );
  return (logits, { temperature, top_k: topK }) => {
    const settings = [temperature === 0 ? 1 : topK, temperature, NEGLIGIBLE_LOG_RATIO];
    return list(set, logits, logits.length, ...settings, scratch.tokens, scratch.weights) as number;
  };
}

/** The settings for the token that follows an accepted draft token. */
export function samplingAfter(sampling: Sampling, { token, penalty, draw }: DraftToken): Sampling {
  const { seen, bias, repetition_penalty: repetitionPenalty, transcript } = sampling;
  return {
    ...sampling,
    seen: repetitionPenalty === 1 || seen.includes(token) ? seen : [...seen, token],
    bias: penalty === 0 ? bias : [...bias, [token, penalty]],
    draw,
    ...(transcript && { transcript: { ...transcript, written: [...transcript.written, token] } }),
  };
}

function penalise(logits: Float32Array, { seen, repetition_penalty, bias }: Sampling): void {
  for (const token of seen) {
    const logit = logits[token] ?? 0;
    logits[token] = logit > 0 ? logit / repetition_penalty : logit * repetition_penalty;
  }
  for (const [token, amount] of bias) logits[token] = (logits[token] ?? 0) + amount;
}

function forbid(logits: Float32Array, mask: Uint8Array): void {
  for (let token = 0; token < logits.length; token++) {
    if (!((mask[token >> 3] ?? 0) & (1 << (token & 7)))) logits[token] = -Infinity;
  }
}

function plainShortlist(logits: Float32Array, { temperature }: Sampling): number {
  const { tokens, weights } = scratch;
  let best = -Infinity;
  for (let token = 0; token < logits.length; token++) {
    const logit = logits[token] ?? -Infinity;
    if (logit > best) best = logit;
  }
  if (best === -Infinity) return 0;
  if (temperature === 0) {
    tokens[0] = logits.indexOf(best);
    return 1;
  }
  let count = 0;
  for (let token = 0; token < logits.length; token++) {
    const logit = logits[token] ?? -Infinity;
    const logRatio = logit === best ? 0 : (logit - best) / temperature;
    if (!(logRatio > NEGLIGIBLE_LOG_RATIO)) continue;
    tokens[count] = token;
    weights[count++] = Math.exp(logRatio);
  }
  return count;
}

function leastWeightKept(weights: Float64Array, { top_k, top_p, min_p }: Sampling): number {
  let least = top_k > 0 && top_k < weights.length ? cutOff(weights, top_k, 'count') : 0;
  if (top_p < 1) least = cutOff(weights, top_p * totalFrom(weights, least), 'weight');
  return Math.max(least, min_p);
}

/** The smallest weight that top-k or top-p keeps: the largest weights, down to it, reach `amount`. By quickselect. */
function cutOff(weights: Float64Array, amount: number, of: 'count' | 'weight'): number {
  const { spare } = scratch;
  let open = weights;
  let missing = amount;
  for (;;) {
    const pivot = open[open.length >> 1] ?? 0;
    let [above, tied] = [0, 0];
    for (let index = 0; index < open.length; index++) {
      const weight = open[index] ?? 0;
      if (weight > pivot) above += of === 'count' ? 1 : weight;
      else if (weight === pivot) tied += of === 'count' ? 1 : weight;
    }
    const isHigher = above > 0 && above >= missing;
    if (!isHigher && (missing -= above + tied) <= 0) return pivot;
    let count = 0;
    for (let index = 0; index < open.length; index++) {
      const weight = open[index] ?? 0;
      if (isHigher ? weight > pivot : weight < pivot) spare[count++] = weight;
    }
    // Rounding can leave a little missing after the last weight.
    if (count === 0) return pivot;
    open = spare.subarray(0, count);
  }
}

function totalFrom(weights: Float64Array, least: number): number {
  let total = 0;
  for (let index = 0; index < weights.length; index++) {
    const weight = weights[index] ?? 0;
    if (weight >= least) total += weight;
  }
  return total;
}
