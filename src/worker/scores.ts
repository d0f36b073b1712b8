import type { Score, Scoring } from '../shared/decoder/step.ts';
import { at } from '../shared/lists.ts';

/** Stands for a probability of 0, as in OpenAI's replies: JSON has no infinity. */
const LEAST_LOGPROB = -9999;

/** The log-probabilities, by the model's own logits, of `token` and of the others asked for. */
export function scoreToken(logits: Float32Array, token: number, scoring: Scoring): Score {
  const best = bestTokens(logits, Math.max(scoring.top, 1));
  const highest = logits[best[0] ?? 0] ?? 0;
  let total = 0;
  for (const logit of logits) total += Math.exp(logit - highest);
  const logTotal = highest + Math.log(total);
  const pair = (id: number): [number, number] => {
    const logprob = (logits[id] ?? -Infinity) - logTotal;
    return [id, logprob > LEAST_LOGPROB ? logprob : LEAST_LOGPROB];
  };
  return {
    token: pair(token),
    top: best.slice(0, scoring.top).map(pair),
    named: scoring.named.map(pair),
  };
}

/** The best first. Few tokens beat the least of those kept, so this is one pass and no sort. */
function bestTokens(logits: Float32Array, count: number): number[] {
  const best: number[] = [];
  let least = -Infinity;
  for (let token = 0; token < logits.length; token++) {
    const logit = logits[token] ?? -Infinity;
    if (!(logit > least)) continue;
    best.splice(best.findLastIndex((other) => at(logits, other) >= logit) + 1, 0, token);
    if (best.length > count) best.pop();
    if (best.length === count) least = at(logits, at(best, count - 1));
  }
  return best;
}
