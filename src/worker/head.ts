import {
  HIDDEN_STATE,
  TOKEN_MASK,
  type DraftToken,
  type Sampling,
  type Score,
  type Scoring,
  type Step,
  type StepResult,
} from '../shared/decoder/step.ts';
import { at } from '../shared/lists.ts';
import { tensorOf, valuesOf } from '../shared/tensor-values.ts';
import { DTYPES, findTensor, type Tensor } from '../shared/tensor.ts';
import { logprobOf, sampleToken, samplingAfter, type Shortlist } from './sampler.ts';

/** Stands for a probability of 0, as in OpenAI's replies: JSON has no infinity. */
const LEAST_LOGPROB = -9999;

/** Most chunks of a prompt ask nothing of the head. */
export function needsHead({ sampling, scoring, logits, hidden_state: hidden }: Step): boolean {
  return [sampling, scoring, logits, hidden].some(Boolean);
}

/** How many of a step's last tokens need logits. */
export function logitRowsOf({ scoring, draft = [], length }: Step): number {
  return scoring?.targets.length ? length : 1 + draft.length;
}

/** Samples and scores, as the step asks, from the graph's outputs for one sequence. */
export function readHead(
  step: Step,
  produced: readonly Tensor[],
  logitsName: string,
  shortlist?: Shortlist,
): StepResult {
  const { sampling, scoring, draft } = step;
  const logits = findTensor(produced, logitsName);
  if (sampling && draft) return checkDraft(logits, sampling, draft, shortlist);
  const last = rowFromEnd(logits, 1);
  const mask = step.tensors.find(({ name }) => name === TOKEN_MASK)?.data;
  // Sampling changes its logits, so it gets a copy if they are read again.
  const token = sampling
    ? sampleToken(scoring || step.logits ? last.slice() : last, sampling, mask, shortlist)
    : null;
  if (token !== null && sampling?.transcript && !scoring) {
    const logprob = Math.max(logprobOf(last, token, sampling, shortlist), LEAST_LOGPROB);
    return { token, scores: [{ token: [token, logprob], top: [], named: [] }], tensors: [] };
  }
  const scores =
    scoring &&
    scoring.targets
      .map((target, row) => scoreToken(rowFromEnd(logits, step.length - row), target, scoring))
      .concat(token === null ? [] : [scoreToken(last, token, scoring)]);
  const hidden = produced.filter(({ name }) => step.hidden_state && name === HIDDEN_STATE);
  const tensors = [...(step.logits ? [logits] : []), ...hidden].map((tensor) => {
    const values = rowFromEnd(tensor, 1);
    return tensorOf(tensor.name, 'float32', [1, values.length], values);
  });
  return { token, scores, tensors };
}

/** Samples each token as a step of its own would, for as long as that gives the drafted one. */
function checkDraft(
  logits: Tensor,
  first: Sampling,
  draft: readonly DraftToken[],
  shortlist?: Shortlist,
): StepResult {
  let sampling = first;
  for (let accepted = 0; ; accepted++) {
    const row = rowFromEnd(logits, draft.length + 1 - accepted);
    const token = sampleToken(row, sampling, undefined, shortlist);
    const drafted = draft[accepted];
    if (token !== drafted?.token) return { token, earlier: firstOf(draft, accepted), tensors: [] };
    sampling = samplingAfter(sampling, drafted);
  }
}

export function firstOf(draft: readonly DraftToken[], count: number): number[] {
  return draft.slice(0, count).map(({ token }) => token);
}

/** The last row is row 1. */
function rowFromEnd({ dtype, shape, data }: Tensor, row: number): Float32Array {
  const rowBytes = at(shape, shape.length - 1) * DTYPES[dtype].bytes;
  const start = data.length - row * rowBytes;
  if (start < 0) throw new RangeError(`The head gave the logits of fewer than ${row} tokens`);
  const values = valuesOf({ dtype, data: data.subarray(start, start + rowBytes) });
  return values instanceof Float32Array ? values : Float32Array.from<unknown>(values, Number);
}

/** The log-probabilities, by the model's own logits, of `token` and of the others asked for. */
function scoreToken(logits: Float32Array, token: number, scoring: Scoring): Score {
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

/** The likeliest tokens, the best first. Few tokens beat the worst that is kept, so one pass is quicker than a sort. */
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
