// The short convolution and the gated delta rule.
#pragma once

#include "vectors.h"

static void convolve(const Convolution *convolution, Stretch stretch, size_t first, size_t count) {
  const size_t channels = convolution->channels, kept = convolution->taps - 1, end = first + count;
  const float *input = convolution->input + stretch.first_token * channels;
  float *output = convolution->output + stretch.first_token * channels;
  // The state's rows come first, and then the tokens'.
  const float *rows[MOST_TAPS];
  for (size_t token = 0; token <= stretch.tokens; token++) {
    for (size_t tap = 0, row = token; tap <= kept; tap++, row++)
      rows[tap] = row < kept ? stretch.from + row * channels : input + (row - kept) * channels;
    for (size_t at = first; token < stretch.tokens && at < end; at += 16) {
      Floats16 sum =
          convolution->bias ? load_some(convolution->bias + at, end - at) : (Floats16)0.0f;
      for (size_t tap = 0; tap <= kept; tap++) {
        Floats16 weights = load_some(convolution->weights + tap * channels + at, end - at);
        sum = FMA(load_some(rows[tap] + at, end - at), weights, sum);
      }
      if (convolution->has_silu) sum *= sigmoid(sum);
      store_some(output + token * channels + at, end - at, sum);
    }
  }
  for (size_t row = 0; row < kept; row++)
    __builtin_memmove(stretch.to + row * channels + first, rows[row] + first,
                      count * sizeof(float));
}

/** e to the power of each value. */
INLINE void exponentiate(const float *values, size_t count, float *out) {
  for (size_t at = 0; at < count; at += 16) {
    Floats16 exponents = load_some(values + at, count - at) * LOG2_E;
    STORE(out + at, power_of_two(exponents > 100.0f ? (Floats16)100.0f : exponents));
  }
}

/**
 * One pass over the strip ends one token and begins the next: it adds the correction, reads with
 * the query, lets the state fade, and reads with the next key. Before the first token, the
 * correction is 0. After the last, nothing fades.
 */
INLINE void recall_strip(const DeltaRule *rule, Stretch stretch, size_t head, size_t first,
                         size_t width) {
  enum { HALVES = STRIP / 16 };
  const size_t size = rule->key_size, place = (head * rule->value_size + first) * size;
  const size_t fade_count = rule->fades_each_key ? size : 1, fade_step = rule->fades_each_key;
  const float *from = stretch.from + place;
  float *to = stretch.to + place;
  Floats16 corrections[HALVES] = {0};
  for (size_t step = 0; step <= stretch.tokens; step++, from = to) {
    size_t ending = stretch.first_token + step - (step > 0);
    size_t token = stretch.first_token + least(step, stretch.tokens - 1);
    const float *query = head_of(rule, rule->queries, rule->query_heads, ending, head);
    const float *key = head_of(rule, rule->keys, rule->key_heads, ending, head);
    const float *next_key = head_of(rule, rule->keys, rule->key_heads, token, head);
    float fades[MOST_HEAD_SIZE];
    exponentiate(rule->decays + (token * rule->heads + head) * fade_count, fade_count, fades);
    for (size_t at = 0; step == stretch.tokens && at < fade_count; at++) fades[at] = 1;

    Floats16 read[HALVES] = {0}, expected[HALVES] = {0};
    for (size_t at = 0; at < size; at++) {
      UNROLL for (size_t half = 0; half < HALVES; half++) {
        if (16 * half >= width) continue;
        size_t own = at * width + 16 * half, left = width - 16 * half;
        Floats16 state = FMA((Floats16)key[at], corrections[half], load_some(from + own, left));
        read[half] = FMA((Floats16)query[at], state, read[half]);
        state *= fades[at * fade_step];
        expected[half] = FMA((Floats16)next_key[at], state, expected[half]);
        store_some(to + own, left, state);
      }
    }

    float beta = rule->betas[rule->shares_beta ? token : token * rule->heads + head];
    UNROLL for (size_t half = 0; half < HALVES; half++) {
      if (16 * half >= width) continue;
      size_t own = head * rule->value_size + first + 16 * half, left = width - 16 * half;
      size_t stride = rule->heads * rule->value_size;
      if (step > 0)
        store_some(rule->output + ending * stride + own, left, read[half] * rule->scale);
      corrections[half] =
          (load_some(rule->values + token * stride + own, left) - expected[half]) * beta;
    }
  }
}

static void recall(const DeltaRule *rule, Stretch stretch, size_t head, size_t first) {
  size_t left = rule->value_size - first;
  if (left >= STRIP)
    recall_strip(rule, stretch, head, first, STRIP);
  else
    recall_strip(rule, stretch, head, first, left);
}
