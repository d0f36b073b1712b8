// What happens to a row before and after a matrix product.
#pragma once

#include "weights.h"

/** What an RMS norm multiplies a row by. */
INLINE float norm_factor(const float *row, size_t width, float epsilon) {
  Floats16 squares = 0;
  for (size_t at = 0; at < width; at += 16) {
    Floats16 values = load_some(row + at, width - at);
    squares = FMA(values, values, squares);
  }
  return 1.0f / __builtin_sqrtf(sum_of(squares) / (float)width + epsilon);
}

static void normalize(const float *row, const float *weight, size_t width, float epsilon,
                      float *out) {
  float factor = norm_factor(row, width, epsilon);
  for (size_t at = 0; at < width; at += 16) {
    size_t left = width - at;
    store_some(out + at, left, load_some(row + at, left) * factor * load_some(weight + at, left));
  }
}

INLINE Floats16 rounded_to_half(Floats16 values) {
  Floats16 rounded = CONVERT(CONVERT(values, Halves16), Floats16);
  return __builtin_elementwise_abs(values) <= 65504.0f ? rounded : values;
}

static void round_values(const float *values, size_t count, float *out) {
  for (size_t at = 0; at < count; at += 16)
    store_some(out + at, count - at, rounded_to_half(load_some(values + at, count - at)));
}

/** Four bytes of weights are unpacked into their lowest levels first, then the next, and so on. */
INLINE Bytes16 in_order_of(size_t bits, Bytes16 x) {
  if (bits == 4) return SHUFFLE(x, x, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
  if (bits == 2) return SHUFFLE(x, x, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  return x;
}

/** Rounds a group so that its largest value becomes ±127. A NaN or an infinity spoils its scale. */
INLINE RoundedGroup round_group(const float *values, size_t size, size_t bits, int32_t zero,
                                int8_t *levels) {
  // As integers, the bits of positive floats have the same order, and NaN is the largest.
  Ints16 largest = 0;
  for (size_t at = 0; at < size; at += 16)
    largest = __builtin_elementwise_max(largest, LOAD(Ints16, values + at) & INT32_MAX);
  float most = __builtin_bit_cast(float, __builtin_reduce_max(largest));
  float inverse = most < 0x1p-100f ? 0 : 127.0f / most;
  Ints16 sums = 0;
  for (size_t at = 0; at < size; at += 16) {
    Bytes16 rounded = CONVERT((Ints16)(LOAD(Floats16, values + at) * inverse + ROUNDER), Bytes16);
    sums += CONVERT(rounded, Ints16);
    STORE(levels + at, in_order_of(bits, rounded));
  }
  int32_t sum = __builtin_reduce_add(sums);
  return (RoundedGroup){most / 127.0f, (float)sum, -zero * sum};
}

static void prepare_row(const Linear *linear, const Activations *activations, size_t row) {
  size_t depth = linear->depth, size = linear->group_size;
  const float *input = linear->input + row * depth, *weight = linear->norm_weight;
  if (!has_levels(linear->format)) {
    float *out = activations->floats + row * depth;
    if (weight)
      normalize(input, weight, depth, linear->epsilon, out);
    else
      COPY(out, input, depth * sizeof(float));
    return;
  }
  float factor = weight ? norm_factor(input, depth, linear->epsilon) : 1;
  const Format format = linear->format;
  const size_t bits = is_tiled(format) ? LAYOUTS[format].levels.low_bits : bits_of(format);
  const int32_t zero = zero_of(format);
  RoundedGroup *group = activations->groups + row;
  for (size_t start = 0; start < depth; start += size, group += linear->rows) {
    _Alignas(64) float copy[MOST_GROUP];
    bool needs_copy = weight || start + size > depth;
    for (size_t at = start; needs_copy && at < start + size; at += 16) {
      Floats16 values = at < depth ? load_some(input + at, depth - at) : (Floats16)0.0f;
      if (weight && at < depth) values = values * factor * load_some(weight + at, depth - at);
      STORE(copy + (at - start), values);
    }
    int8_t *chunk = activations->levels + (start / CHUNK * linear->rows + row) * CHUNK;
    *group =
        round_group(needs_copy ? copy : input + start, size, bits, zero, chunk + start % CHUNK);
  }
}

/** The GELU's `(1 + tanh(u)) / 2` is `sigmoid(2u)`. Its factors are 2 sqrt(2 / pi), and 0.044715 of
 * that. */
INLINE Floats16 activated(Activation activation, Floats16 x) {
  return x * sigmoid(activation == GATE_GELU ? x * (x * x * 7.13548163e-2f + 1.59576912f) : x);
}

INLINE Floats16 gated(const Linear *linear, Floats16 gate, Floats16 values) {
  if (linear->activation != GATE_CLAMPED) return values * activated(linear->activation, gate);
  Floats16 limit = linear->limit;
  gate = gate > limit ? limit : gate;
  values = values > limit ? limit : values < -limit ? -limit : values;
  return (values + 1.0f) * (gate * sigmoid(gate * linear->alpha));
}

static void finish(const Product *product, const Sums *sums, const Sums *gate_sums) {
  const Linear *linear = product->linear;
  const float *bias = linear->weights.bias, *gate_bias = linear->gate.bias;
  for (size_t row = 0; row < product->rows; row++) {
    for (size_t at = 0; at < product->columns.count; at += 16) {
      size_t column = product->columns.first + at, left = product->columns.count - at;
      size_t place = (product->first_row + row) * linear->columns + column;
      Floats16 values = load_some(sums[row] + at, left);
      if (bias) values += load_some(bias + column, left);
      if (gate_sums) {
        Floats16 gate = load_some(gate_sums[row] + at, left);
        if (gate_bias) gate += load_some(gate_bias + column, left);
        values = gated(linear, gate, values);
      }
      if (linear->residual) values += load_some(linear->residual + place, left);
      store_some(linear->output + place, left, linear->rounds ? rounded_to_half(values) : values);
    }
  }
}
