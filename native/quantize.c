// Converts a checkpoint's weights at import. src/main/models/weights/ calls it from several
// threads.
//
// A model's id is the hash of its weights, so every PC must compute the same bytes. So each sum has
// LANES partial sums that are added in one fixed order, however wide the processor's vectors are.
// Where the library doesn't run, this file and repack.c serve as WebAssembly, so they need no C
// library.
#include "tiles.h"

#ifdef __x86_64__
#pragma clang attribute push(__attribute__((target("avx2"))), apply_to = function)
#endif

enum { LANES = 8, MOST_GROUP = 256 };
typedef float Floats __attribute__((ext_vector_type(LANES)));
typedef int32_t Integers __attribute__((ext_vector_type(LANES)));
typedef uint32_t Words __attribute__((ext_vector_type(LANES)));
typedef uint16_t Halves __attribute__((ext_vector_type(LANES)));
typedef uint8_t Bytes __attribute__((ext_vector_type(LANES)));

// Vectors

/** These compile to one instruction on x64, which the builtins don't, as they treat NaN otherwise.
 */
INLINE Floats lower(Floats a, Floats b) {
  return a < b ? a : b;
}
INLINE Floats higher(Floats a, Floats b) {
  return a > b ? a : b;
}

/** The nearest whole number in a range. A tie goes to the even one. */
INLINE Floats round_within(Floats values, float lowest, float highest) {
  return __builtin_elementwise_roundeven(lower(higher(values, lowest), highest));
}

INLINE Floats add(Floats a, Floats b) {
  return a + b;
}

/** Combines each lane with the one four away, then two away, and then with its neighbour. */
INLINE float fold(Floats v, Floats (*combine)(Floats, Floats)) {
  v = combine(v, v.s45670123);
  v = combine(v, v.s23016745);
  return combine(v, v.s10325476)[0];
}

/** Copies `count` elements, or a whole vector's if there are more. */
INLINE void copy_lanes(void *to, const void *from, size_t count, size_t element_bytes) {
  if (__builtin_expect(count >= LANES, true))
    __builtin_memcpy(to, from, LANES * element_bytes);
  else
    __builtin_memcpy(to, from, count * element_bytes);
}

INLINE Floats load(const float *from, size_t count) {
  Floats values = 0;
  copy_lanes(&values, from, count, sizeof(float));
  return values;
}

INLINE void store(float *to, size_t count, Floats values) {
  copy_lanes(to, &values, count, sizeof(float));
}

// Reading

INLINE Floats widen_float16(Words bits) {
  Words magnitude = (bits & 0x7fff) << 13;
  // The factor moves the exponent from one bias to the other, and normalises the smallest numbers.
  Words finite = (Words)((Floats)magnitude * 0x1p112f);
  Words widened = magnitude >= 0x7c00 << 13 ? magnitude | 0x7f800000 : finite;
  return (Floats)(widened | (bits & 0x8000) << 16);
}

/** A vector of the source's weights, from `index` on. Those after the first `count` are zero. */
INLINE Floats widen(const void *source, Format type, size_t index, size_t count) {
  if (type == FLOAT_32) return load((const float *)source + index, count);
  Halves halves = 0;
  copy_lanes(&halves, (const uint16_t *)source + index, count, sizeof(uint16_t));
  Words bits = __builtin_convertvector(halves, Words);
  return type == BFLOAT_16 ? (Floats)(bits << 16) : widen_float16(bits);
}

/**
 * Adds some rows to three measures of each column: the sum of its weights' shares of their rows'
 * sums of squares, its own sum of squares, and its largest square.
 */
EXPORT void stagecoach_measure(const void *source, Format type, uint32_t rows, uint32_t columns,
                               float *shares, float *sums, float *peaks) {
  for (size_t row = 0; row < rows; row++) {
    Floats row_sum = 0;
    for (size_t column = 0; column < columns; column += LANES) {
      Floats weights = widen(source, type, row * columns + column, columns - column);
      row_sum += weights * weights;
    }
    float inverse = 1 / fold(row_sum, add);
    if (!(inverse > 0 && __builtin_isfinite(inverse))) continue;
    for (size_t column = 0; column < columns; column += LANES) {
      size_t count = columns - column;
      Floats weights = widen(source, type, row * columns + column, count);
      Floats squares = weights * weights;
      store(shares + column, count, load(shares + column, count) + squares * inverse);
      store(sums + column, count, load(sums + column, count) + squares);
      store(peaks + column, count, higher(load(peaks + column, count), squares));
    }
  }
}

// Rounding

/** Neighbouring weights of a row, which share a scale. */
typedef struct {
  Floats weights[MOST_GROUP / LANES];
  /** How much each weight's squared error counts. */
  Floats importance[MOST_GROUP / LANES];
  size_t vectors;
  /** The weights' range, which always includes zero. */
  float lowest, highest;
} Group;

/** A weight is stored as the level that brings `scale * (level - zero)` nearest to it. */
typedef struct {
  float scale, zero;
} Grid;

/** A range below this counts as none, since its scale would have no inverse. */
static const float LEAST_RANGE = 0x1p-100f;

/** The scale's sign puts the largest weight on the lowest level, which is one further from zero. */
INLINE Grid symmetric_grid(const Group *group, uint32_t bits) {
  float extreme = group->highest > -group->lowest ? group->highest : group->lowest;
  float middle = (float)(1 << (bits - 1));
  return (Grid){__builtin_fabsf(extreme) < LEAST_RANGE ? 0 : extreme / -middle, middle};
}

/**
 * By how many levels a group's range may overshoot the sixteen that there are. Clipping its
 * extremes gives all its other weights finer steps. Twenty candidates gave no better models than
 * these four.
 */
static const float OVERSHOOTS[] = {0, 0.5f, 1, 1.5f};

/** Rounds to each candidate grid, fits the scale to those levels by least squares, and takes the
 * best. */
INLINE Grid grid_for_nibbles(const Group *group) {
  Grid best = {0, 0};
  // Halved first, so that the largest floats don't overflow.
  float radius = group->highest / 2 - group->lowest / 2;
  float middle = group->highest / 2 + group->lowest / 2;
  if (radius < LEAST_RANGE) return best;
  float most_explained = 0;
  for (size_t candidate = 0; candidate < sizeof OVERSHOOTS / sizeof(float); candidate++) {
    float step = radius / ((15 + OVERSHOOTS[candidate]) / 2);
    float inverse = 1 / step;
    float zero = round_within(7.5f - middle * inverse, 0, 15)[0];
    Floats products = 0, squares = 0;
    for (size_t index = 0; index < group->vectors; index++) {
      Floats exact = group->weights[index] * inverse;
      Floats rounded = round_within(exact, -zero, 15 - zero);
      Floats weighted = rounded * group->importance[index];
      products += weighted * exact;
      squares += weighted * rounded;
    }
    float product = fold(products, add), fit = product / fold(squares, add);
    // The error that remains is the weights' own sum of squares, less this times the radius
    // squared.
    float share = 1 / (15 + OVERSHOOTS[candidate]);
    float explained = product * fit * share * share;
    if (explained > most_explained) {
      most_explained = explained;
      best = (Grid){fit * step, zero};
    }
  }
  return best;
}

INLINE Grid grid_for(const Group *group, uint32_t bits) {
  return bits == 4 ? grid_for_nibbles(group) : symmetric_grid(group, bits);
}

/** Each level takes a byte, or half of one. */
INLINE void write_levels(const Group *group, Grid grid, uint32_t bits, bool in_pairs,
                         uint8_t *levels) {
  float inverse = grid.scale == 0 ? 0 : 1 / grid.scale;
  float top = (float)((1 << bits) - 1);
  for (size_t index = 0; index < group->vectors; index++) {
    Floats rounded = round_within(group->weights[index] * inverse, -grid.zero, top - grid.zero);
    Bytes bytes =
        __builtin_convertvector(__builtin_convertvector(rounded + grid.zero, Integers), Bytes);
    if (in_pairs) {
      __auto_type pairs = bytes.even | bytes.odd << 4;
      __builtin_memcpy(levels + index * LANES / 2, &pairs, LANES / 2);
    } else {
      __builtin_memcpy(levels + index * LANES, &bytes, LANES);
    }
  }
}

/** Rows whose columns are each multiplied by a factor, and which are each divided by one. */
typedef struct {
  const void *weights;
  Format type;
  size_t columns;
  const float *column_factors, *row_factors, *importance;
} Source;

/** Zeros fill up a row's last group. Returns whether all its weights are finite. */
INLINE bool read_group(const Source *source, size_t row, size_t first, Group *group) {
  size_t count = __builtin_elementwise_min(source->columns - first, group->vectors * LANES);
  size_t start = row * source->columns + first, vector = 0;
  float row_factor = 1 / source->row_factors[row];
  Floats lowest = 0, highest = 0;
  Integers is_finite = -1;
  for (size_t done = 0; done < count; done += LANES, vector++) {
    Floats weights = widen(source->weights, source->type, start + done, count - done);
    weights = weights * load(source->column_factors + first + done, count - done) * row_factor;
    is_finite &= __builtin_elementwise_abs(weights) <= __FLT_MAX__;
    lowest = lower(lowest, weights);
    highest = higher(highest, weights);
    group->weights[vector] = weights;
    group->importance[vector] = load(source->importance + first + done, count - done);
  }
  for (; vector < group->vectors; vector++) group->weights[vector] = group->importance[vector] = 0;
  group->lowest = fold(lowest, lower);
  group->highest = fold(highest, higher);
  return __builtin_reduce_and(is_finite);
}

/**
 * Stores a source's rows: with 32 `bits` as floats in `data`, and with 8 or 4 in the layout of
 * MatMulNBits. Only 4 bits have zero points. Returns whether all the weights are finite.
 */
EXPORT bool stagecoach_convert(const void *weights, Format type, uint32_t rows, uint32_t columns,
                               const float *column_factors, const float *row_factors,
                               const float *importance, uint32_t bits, uint32_t group_size,
                               uint8_t *data, float *scales, uint8_t *zero_points) {
  const Source source = {weights, type, columns, column_factors, row_factors, importance};
  size_t groups = (columns + group_size - 1) / group_size;
  bool is_finite = true;
  Group group;
  group.vectors = group_size / LANES;
  for (size_t row = 0; row < rows; row++) {
    for (size_t index = 0, first = 0; index < groups; index++, first += group_size) {
      is_finite &= read_group(&source, row, first, &group);
      if (bits == 32) {
        size_t count = __builtin_elementwise_min(columns - first, (size_t)group_size);
        __builtin_memcpy(data + (row * columns + first) * sizeof(float), group.weights,
                         count * sizeof(float));
        continue;
      }
      Grid grid = grid_for(&group, bits);
      uint8_t *levels = data + (row * groups + index) * group_size * bits / 8;
      write_levels(&group, grid, bits, bits == 4, levels);
      scales[row * groups + index] = grid.scale;
      if (bits == 8) continue;
      uint8_t *pair = zero_points + row * ((groups + 1) / 2) + index / 2;
      *pair = (uint8_t)(index % 2 ? *pair | (int)grid.zero << 4 : (int)grid.zero);
    }
  }
  return is_finite;
}

/** The bits of the nearest float16, or of infinity. */
INLINE uint16_t narrow_to_float16(float value) {
  uint32_t bits = __builtin_bit_cast(uint32_t, value * 0x1p-112f);
  uint32_t magnitude = __builtin_elementwise_min(((bits & 0x7fffffff) + 0x1000) >> 13, 0x7c00u);
  return (uint16_t)(magnitude | (bits >> 16 & 0x8000));
}

/**
 * Rounds a source's rows, which are whole groups, to the blocks that repack.c makes tiles of. Each
 * has a float16 scale, with 4 `bits` a zero point, and then a byte for each level. Returns whether
 * all the weights and scales are finite.
 */
EXPORT bool stagecoach_round(const void *weights, Format type, uint32_t rows, uint32_t columns,
                             const float *column_factors, const float *row_factors,
                             const float *importance, uint32_t bits, uint32_t group_size,
                             uint8_t *blocks) {
  const Source source = {weights, type, columns, column_factors, row_factors, importance};
  bool is_finite = true;
  Group group;
  group.vectors = group_size / LANES;
  for (size_t row = 0; row < rows; row++) {
    for (size_t first = 0; first < columns; first += group_size, blocks += group_size) {
      is_finite &= read_group(&source, row, first, &group);
      Grid grid = grid_for(&group, bits);
      uint16_t scale = narrow_to_float16(grid.scale);
      grid.scale = widen_float16((Words)scale)[0];
      is_finite &= __builtin_isfinite(grid.scale);
      __builtin_memcpy(blocks, &scale, sizeof scale);
      blocks += sizeof scale;
      if (bits == 4) *blocks++ = (uint8_t)grid.zero;
      write_levels(&group, grid, bits, false, blocks);
    }
  }
  return is_finite;
}

#ifdef __x86_64__
#pragma clang attribute pop
#endif
