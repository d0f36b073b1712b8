// Whisper's rules for the next token. They need all the logits, so they run where the head is.
import type { TranscriptRules } from '../shared/decoder/step.ts';

/** Rules tokens out in place. With timestamps, a transcript is a row of segments: a time, text, and a time. */
export function applyTranscriptRules(logits: Float32Array, rules: TranscriptRules): void {
  const { written, timestamps } = rules;
  const forbid = (start: number, end?: number): unknown => logits.fill(-Infinity, start, end);
  if (written.length === 0) for (const token of rules.not_first) forbid(token, token + 1);
  if (!timestamps) return;
  const { end, first, latest_start: latestStart } = timestamps;
  const isTime = (token: number): boolean => token >= first;
  const [last, beforeLast = first] = [written.at(-1), written.at(-2)];
  const hasClosed = last !== undefined && isTime(last) && !isTime(beforeLast);
  if (last === undefined) {
    forbid(0, first);
    forbid(latestStart + 1);
  } else if (hasClosed) forbid(0, end);
  else if (isTime(last)) forbid(first);
  // Time never goes back, and a segment has a length. The next may start where this one has closed.
  const latest = written.findLast(isTime);
  if (latest !== undefined) forbid(first, hasClosed ? latest : latest + 1);
  // The model spreads its belief that a segment ends over many neighbouring times.
  if (logSumExp(logits.subarray(first)) > highestOf(logits.subarray(0, first))) forbid(0, first);
}

function logSumExp(logits: Float32Array): number {
  const highest = highestOf(logits);
  const total = logits.reduce((sum, logit) => sum + Math.exp(logit - highest), 0);
  return highest === -Infinity ? highest : highest + Math.log(total);
}

function highestOf(logits: Float32Array): number {
  let highest = -Infinity;
  for (let token = 0; token < logits.length; token++) {
    const logit = logits[token] ?? -Infinity;
    if (logit > highest) highest = logit;
  }
  return highest;
}
