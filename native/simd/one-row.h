// The product of one row. It is bound by memory, which is fastest when it is read nearly in order:
// with sixteen columns side by side, it was a sixth slower. So this reads four columns at a time,
// multiplies their weights as they lie, and turns only the far fewer sums.
#pragma once

#include "few-rows.h"

#ifdef HAS_ONE_ROW
enum {
  FOURS = LANES / 4,
  /** Levels are prefetched this far ahead. Half as far and twice as far were slower. */
  NEAR_COLUMNS = 8,
  /** The sums of this many units wait for the last four columns. */
  SPAN_UNITS = 128,
};

/** Lane i of the register's quarter r is column i's dot product over the unit's run r. */
INLINE Ints dot_four(Array levels, size_t bits, size_t column, size_t unit, const int8_t *x,
                     uintptr_t ahead) {
  typedef int32_t Pair VECTOR(2 * LANES);
  _Alignas(64) uint8_t copy[LANES * UNIT_BYTES];
  Unit own = unit_at(levels, column, 4, unit * UNIT_BYTES, copy);
  x += unit * UNIT_BYTES * 8 / bits;
  ahead += unit * 4 * UNIT_BYTES;
  Ints sums[4];
  UNROLL for (size_t lane = 0; lane < 4; lane++) {
    if (lane * UNIT_BYTES % 64 == 0) prefetch(ahead + lane * UNIT_BYTES);
    Words word = LOAD(Words, own.bytes + lane * own.stride);
    sums[lane] = bits == 8 ? dot_bytes(part_of(word, 8, 0), LOAD(Ints, x))
                           : dot_nibbles(part_of(word, 4, 0), LOAD(Pair, x).even,
                                         part_of(word, 4, 1), LOAD(Pair, x).odd);
  }
  return add_pairs(add_pairs(sums[0], sums[1], bits), add_pairs(sums[2], sums[3], bits), bits);
}

INLINE void multiply_one(const Product *product, size_t bits, Sums *out) {
  const Linear *linear = product->linear;
  const Matrix *matrix = product->columns.matrix;
  const size_t groups = groups_of(linear), group_runs = linear->group_size * bits / 32 / RUN_WORDS;
  const bool with_offsets = has_offsets(matrix);
  const Array levels = array_of(linear, matrix->levels, groups * linear->group_size * bits / 8);
  const size_t units = divide_up(levels.stride, UNIT_BYTES);
  const int8_t *x = product->activations->levels;

  for (size_t tile = 0; tile < product->columns.count; tile += LANES) {
    size_t column = product->columns.first + tile, group = 0, runs_left = group_runs;
    Scales scales[SCALE_GROUPS];
    Floats sums = 0;
    Ints dots = 0, waiting[SPAN_UNITS][FOURS - 1];
    for (size_t first = 0; first < units; first += SPAN_UNITS) {
      size_t end = least(first + SPAN_UNITS, units);
      uintptr_t ahead;
      for (size_t four = 0;; four++) {
        size_t own = tile + 4 * four;
        Columns far = columns_at(product, own + AHEAD_COLUMNS, 4);
        prefetch_scales(far, bits, groups);
        prefetch_pages(levels_of(far, levels.stride), 4 * levels.stride);
        ahead = levels_of(columns_at(product, own + NEAR_COLUMNS, 4), levels.stride);
        if (four == FOURS - 1) break;
        for (size_t unit = first; unit < end; unit++)
          waiting[unit - first][four] = dot_four(levels, bits, column + 4 * four, unit, x, ahead);
      }
      for (size_t unit = first; unit < end; unit++) {
        if (group % SCALE_GROUPS == 0 && runs_left == group_runs)
          unpack_scales(linear, matrix, bits, column, group, groups, scales);
        Ints fours[FOURS], runs[FOURS];
        UNROLL for (size_t four = 0; four < FOURS - 1; four++) fours[four] =
            waiting[unit - first][four];
        fours[FOURS - 1] = dot_four(levels, bits, column + LANES - 4, unit, x, ahead);
        transpose_quarters(fours, runs, 1);
        UNROLL for (size_t run = 0; run < FOURS; run++) {
          dots += runs[run];
          if (group == groups || --runs_left > 0) continue;
          const RoundedGroup *own = &product->activations->groups[group];
          sums =
              add_group(sums, dots + own->start, &scales[group % SCALE_GROUPS], with_offsets, own);
          dots = 0;
          group++;
          runs_left = group_runs;
        }
      }
    }
    STORE(out[0] + tile, sums);
  }
}
#endif
