import { StagecoachError } from '../errors.ts';
import type { Sampling } from './step.ts';

/** Tokens this far below the best weigh under 2e-9 each. Skipping them spares the sort. */
const NEGLIGIBLE_LOG_RATIO = -20;

interface Candidate {
  readonly token: number;
  readonly weight: number;
}

/**
 * Chooses a token, in transformers' order: penalties, mask, temperature, top-k, top-p, min-p.
 * Penalties and mask are applied to `logits` in place.
 */
export function sampleToken(logits: Float32Array, sampling: Sampling, mask?: Uint8Array): number {
  penalise(logits, sampling);
  if (mask) forbid(logits, mask);
  const best = bestToken(logits);
  if (sampling.temperature === 0) return best;
  const candidates = truncate(weigh(logits, best, sampling), sampling);
  let remaining = sampling.draw * totalWeight(candidates);
  for (const { token, weight } of candidates) {
    remaining -= weight;
    if (remaining < 0) return token;
  }
  return best;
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

function bestToken(logits: Float32Array): number {
  let best = -1;
  let bestLogit = -Infinity;
  for (let token = 0; token < logits.length; token++) {
    const logit = logits[token] ?? -Infinity;
    if (logit > bestLogit) {
      best = token;
      bestLogit = logit;
    }
  }
  if (best >= 0) return best;
  throw new StagecoachError(
    'runtime_error',
    'The model gave no finite logit.',
    'Its weights may be damaged, or overflow in float16; import another variant.',
  );
}

function weigh(logits: Float32Array, best: number, { temperature }: Sampling): Candidate[] {
  const bestLogit = logits[best] ?? 0;
  const candidates: Candidate[] = [];
  for (let token = 0; token < logits.length; token++) {
    const logRatio = ((logits[token] ?? -Infinity) - bestLogit) / temperature;
    if (logRatio > NEGLIGIBLE_LOG_RATIO) candidates.push({ token, weight: Math.exp(logRatio) });
  }
  return candidates;
}

function truncate(all: Candidate[], { top_k, top_p, min_p }: Sampling): Candidate[] {
  let kept = all;
  if (top_k > 0 || top_p < 1) {
    // A typed array sorts several times faster than objects do, so only the cut-off is found there.
    const weights = Float64Array.from(all, ({ weight }) => weight)
      .sort()
      .reverse()
      .subarray(0, top_k > 0 ? top_k : undefined);
    let remaining = top_p * weights.reduce((total, weight) => total + weight, 0);
    const least = weights.find((weight) => (remaining -= weight) <= 0) ?? weights.at(-1) ?? 0;
    kept = all.filter(({ weight }) => weight >= least);
  }
  return min_p > 0 ? kept.filter(({ weight }) => weight >= min_p) : kept;
}

function totalWeight(candidates: readonly Candidate[]): number {
  return candidates.reduce((total, { weight }) => total + weight, 0);
}
