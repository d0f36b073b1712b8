// The part of sampling that looks at the whole vocabulary.
#pragma once

#include "vectors.h"

/** NaN counts as minus infinity. */
INLINE float highest_in(const float *logits, size_t count) {
  Floats16 highests = -__builtin_inff();
  size_t at = 0;
  for (; at + 16 <= count; at += 16) highests = LARGER(LOAD(Floats16, logits + at), highests);
  float highest = largest_of(highests);
  for (; at < count; at++) highest = LARGER(logits[at], highest);
  return highest;
}

static size_t shortlist(const Shortlist *list) {
  // If the vocabulary is cut into k ranges, then k logits reach the lowest of the ranges' highest.
  size_t count = list->count, ranges = list->top_k > 0 && list->top_k < count ? list->top_k : 1;
  float best = -__builtin_inff(), lowest = __builtin_inff();
  for (size_t range = 0; range < ranges; range++) {
    size_t start = count * range / ranges, end = count * (range + 1) / ranges;
    float highest = highest_in(list->logits + start, end - start);
    best = LARGER(highest, best);
    lowest = highest < lowest ? highest : lowest;
  }
  if (best == -__builtin_inff()) return 0;
  if (ranges != list->top_k) lowest = -__builtin_inff();

  const float factor = LOG2_E / list->temperature, cut = list->least_log_ratio * LOG2_E;
  size_t kept = 0;
  for (size_t at = 0; at < count; at += 16) {
    Floats16 logits = load_some(list->logits + at, count - at);
    Floats16 exponents = logits == best ? (Floats16)0.0f : (logits - best) * factor;
    Ints16 is_kept = (logits >= lowest) & (exponents > cut);
    if (!__builtin_reduce_or(is_kept)) continue;
    float weights[16];
    int32_t flags[16];
    STORE(weights, power_of_two(exponents));
    STORE(flags, is_kept);
    for (size_t lane = 0; lane < least(16, count - at); lane++) {
      // Writing always, and counting only sometimes, leaves no branch to mispredict.
      list->tokens[kept] = (int32_t)(at + lane);
      list->weights[kept] = weights[lane];
      kept += flags[lane] & 1;
    }
  }
  return kept;
}
