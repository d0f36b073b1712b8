// Products of one row or a few, as in decoding, batches and drafts. These are bound by memory, so
// each weight goes from its file through registers into all rows' sums, and is never stored.
#pragma once

#include "weights.h"

/** A group must have a whole number of these, and narrow sums are widened after each. */
enum { RUN_WORDS = 4 };
/** Prefetching runs this many columns ahead. Twice as many were slower. */
enum { AHEAD_COLUMNS = 16 };

INLINE void multiply_few(const Product *product, size_t bits, size_t rows, Sums *out) {
  const Linear *linear = product->linear;
  const Matrix *matrix = product->columns.matrix;
  const size_t parts = 8 / bits, groups = groups_of(linear);
  const size_t group_runs = linear->group_size / (4 * parts * RUN_WORDS);
  const size_t chunk_units = CHUNK / (UNIT_BYTES * parts), all_rows = linear->rows;
  const bool with_offsets = has_offsets(matrix), is_narrow = HAS_NARROW_SUMS && bits < 8;
  const Array levels = array_of(linear, matrix->levels, groups * linear->group_size / parts);

  for (size_t tile = 0; tile < product->columns.count; tile += LANES) {
    size_t column = product->columns.first + tile, group = 0, runs_left = group_runs;
    Columns later = columns_at(product, tile + AHEAD_COLUMNS, LANES);
    prefetch_scales(later, bits, groups);
    uintptr_t ahead = levels_of(later, levels.stride);
    const RoundedGroup *x_groups = product->activations->groups + product->first_row;
    Scales scales[SCALE_GROUPS];
    Floats sums[FEW_ROWS];
    // With one or two rows, each part has a sum of its own, so that dot products overlap.
    const size_t chains = rows <= 2 && !is_narrow ? 2 : 1;
    Ints dots[FEW_ROWS][2];
    UNROLL for (size_t row = 0; row < rows; row++) {
      sums[row] = 0;
      dots[row][0] = x_groups[row].start;
      dots[row][1] = 0;
    }
    for (size_t unit = 0; group < groups; unit++) {
      if (group % SCALE_GROUPS == 0 && runs_left == group_runs)
        unpack_scales(linear, matrix, bits, column, group, groups, scales);
      const int8_t *x = product->activations->levels +
                        (unit / chunk_units * all_rows + product->first_row) * CHUNK +
                        unit % chunk_units * UNIT_BYTES * parts;
      Words words[UNIT_WORDS];
      read_unit(levels, column, unit * UNIT_BYTES, words);
      UNROLL for (size_t run = 0; run < UNIT_WORDS; run += RUN_WORDS) {
        if (group == groups) continue;
        UNROLL for (size_t line = 0; line < LANES / 4; line++, ahead += 64) prefetch(ahead);
        Ints narrow[FEW_ROWS] = {0};
        UNROLL for (size_t step = 0; step < RUN_WORDS * parts; step++) {
          Words weights = part_of(words[run + step / parts], bits, step % parts);
          UNROLL for (size_t row = 0; row < rows; row++) {
            Ints *sum = is_narrow ? &narrow[row] : &dots[row][step % chains];
            *sum = dot(*sum, weights, bits, x + row * CHUNK + 4 * (run * parts + step));
          }
        }
        UNROLL for (size_t row = 0; row < rows; row++) {
          if (is_narrow) dots[row][0] += widen(narrow[row]);
        }
        if (--runs_left > 0) continue;
        const Scales *own = &scales[group++ % SCALE_GROUPS];
        const RoundedGroup *next = group < groups ? x_groups + all_rows : x_groups;
        UNROLL for (size_t row = 0; row < rows; row++) {
          Ints total = dots[row][0] + dots[row][1];
          sums[row] = add_group(sums[row], total, own, with_offsets, &x_groups[row]);
          dots[row][0] = next[row].start;
          dots[row][1] = 0;
        }
        x_groups = next;
        runs_left = group_runs;
      }
    }
    UNROLL for (size_t row = 0; row < rows; row++) STORE(out[row] + tile, sums[row]);
  }
}

/** Compiles the loops above for each number of rows. */
INLINE void multiply_any_few(const Product *product, size_t bits, Sums *out) {
  UNROLL for (size_t rows = 1; rows <= FEW_ROWS; rows++) {
    if (product->rows == rows) multiply_few(product, bits, rows, out);
  }
}
