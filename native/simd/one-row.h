// The product of one row with 4-bit weights. Turning the weights would here take longer than the
// multiplications, so a set may multiply first, and turn the far fewer sums: `dot_runs`.
#pragma once

#include "few-rows.h"

#ifdef HAS_DOT_RUNS
static void multiply_one(const Product *product, Sums *out) {
  enum { RUNS = UNIT_WORDS / RUN_WORDS, UNIT_LEVELS = 2 * UNIT_BYTES };
  typedef int32_t Pair VECTOR(2 * UNIT_WORDS);
  const Linear *linear = product->linear;
  const Matrix *matrix = product->columns.matrix;
  const size_t groups = groups_of(linear), group_runs = linear->group_size / (8 * RUN_WORDS);
  const size_t all_rows = linear->rows;
  const bool with_offsets = has_offsets(matrix);
  const Array levels = array_of(linear, matrix->levels, groups * linear->group_size / 2);
  const int8_t *row = product->activations->levels + product->first_row * CHUNK;
  const RoundedGroup *x_groups = product->activations->groups + product->first_row;

  for (size_t tile = 0; tile < product->columns.count; tile += LANES) {
    size_t column = product->columns.first + tile, group = 0, runs_left = group_runs;
    uintptr_t ahead = look_past(product, tile, 4, groups, levels.stride);
    Scales scales[SCALE_GROUPS];
    Floats sums = 0;
    Ints dots = 0;
    for (size_t start = 0; group < groups; start += UNIT_LEVELS) {
      if (group % SCALE_GROUPS == 0 && runs_left == group_runs)
        unpack_scales(linear, matrix, 4, column, group, groups, scales);
      _Alignas(64) uint8_t copy[LANES * UNIT_BYTES];
      Unit unit = unit_at(levels, column, start / 2, copy);
      Pair x = LOAD(Pair, row + start / CHUNK * all_rows * CHUNK + start % CHUNK);
      Ints runs[RUNS];
      dot_runs(unit.bytes, unit.stride, x.even, x.odd, ahead, runs);
      ahead += LANES * UNIT_BYTES;
      UNROLL for (size_t run = 0; run < RUNS; run++) {
        dots += runs[run];
        if (group == groups || --runs_left > 0) continue;
        const RoundedGroup *own = &x_groups[group * all_rows];
        sums = add_group(sums, dots + own->start, &scales[group % SCALE_GROUPS], with_offsets, own);
        dots = 0;
        group++;
        runs_left = group_runs;
      }
    }
    STORE(out[0] + tile, sums);
  }
}
#endif
