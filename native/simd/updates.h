// The two products of an adapter's update (low-rank.h), in float32.
#pragma once

#include "vectors.h"

typedef uint32_t Pairs16 VECTOR(16);

INLINE Floats16 even_ranks(Pairs16 pairs) {
  return (Floats16)(pairs << 16);
}

INLINE Floats16 odd_ranks(Pairs16 pairs) {
  return (Floats16)(pairs & 0xffff0000);
}

enum {
  /** As many sums as stay in registers. */
  DOWN_ROWS = LANES == 16 ? 4 : 2,
  DOWN_PAIRS = LANES == 16 ? 2 : 1,
  UP_ROWS = LANES == 16 ? 8 : 4,
  /** How far ahead `down` is prefetched for a single row, which memory bounds. */
  LINES_AHEAD = 16,
};

/** The dot products of some rows of `x` with some pairs of ranks. `rows` and `pairs` are constants.
 */
INLINE void down_tile(const float *x, size_t depth, size_t rows, const PairLine *down, size_t pairs,
                      float *inner, size_t rank) {
  size_t lines = divide_up(depth, 16);
  Floats16 sums[DOWN_ROWS][RANK_STEP] = {0};
  for (size_t line = 0; line < lines; line++) {
    UNROLL for (size_t pair = 0; pair < pairs; pair++) {
      const PairLine *own = down + pair * lines + line;
      if (rows == 1) prefetch((uintptr_t)own + LINES_AHEAD * sizeof *own);
      Pairs16 values = LOAD(Pairs16, own);
      UNROLL for (size_t row = 0; row < rows; row++) {
        Floats16 some = load_some(x + row * depth + 16 * line, depth - 16 * line);
        sums[row][2 * pair] = FMA(some, even_ranks(values), sums[row][2 * pair]);
        sums[row][2 * pair + 1] = FMA(some, odd_ranks(values), sums[row][2 * pair + 1]);
      }
    }
  }
  UNROLL for (size_t row = 0; row < rows; row++) {
    UNROLL for (size_t at = 0; at < 2 * pairs; at++) inner[row * rank + at] = sum_of(sums[row][at]);
  }
}

static void project_down(const Update *update, const float *x, size_t depth, size_t first,
                         size_t rows, size_t first_rank) {
  size_t lines = divide_up(depth, 16), rank = update->rank, row = 0;
  const PairLine *down = update->down + first_rank / 2 * lines;
  float *inner = update->inner + first * rank + first_rank;
  x += (update->first_row + first) * depth;
  for (; row + DOWN_ROWS <= rows; row += DOWN_ROWS) {
    for (size_t pair = 0; pair < RANK_STEP / 2; pair += DOWN_PAIRS)
      down_tile(x + row * depth, depth, DOWN_ROWS, down + pair * lines, DOWN_PAIRS,
                inner + row * rank + 2 * pair, rank);
  }
  for (; row < rows; row++)
    down_tile(x + row * depth, depth, 1, down, RANK_STEP / 2, inner + row * rank, rank);
}

/** Adds to 16 columns of some rows' sums, rank after rank. `rows` is a constant. */
INLINE void up_tile(const float *inner, size_t rank, size_t rows, const PairLine *up, Sums *out,
                    size_t column) {
  Floats16 sums[UP_ROWS];
  UNROLL for (size_t row = 0; row < rows; row++) sums[row] = LOAD(Floats16, out[row] + column);
  for (size_t at = 0; at < rank; at += 2) {
    Pairs16 values = LOAD(Pairs16, up + at / 2);
    UNROLL for (size_t row = 0; row < rows; row++) {
      const float *own = inner + row * rank + at;
      sums[row] = FMA((Floats16)own[0], even_ranks(values), sums[row]);
      sums[row] = FMA((Floats16)own[1], odd_ranks(values), sums[row]);
    }
  }
  UNROLL for (size_t row = 0; row < rows; row++) STORE(out[row] + column, sums[row]);
}

static void add_updates(const Product *product, Sums *sums) {
  const Linear *linear = product->linear;
  bool is_of_gate = product->columns.matrix == &linear->gate;
  size_t own_tile = product->columns.first / 16, tiles = divide_up(product->columns.count, 16);
  for (size_t index = 0; index < linear->update_count; index++) {
    const Update *update = &linear->updates[index];
    size_t rank = update->rank, first_tile = LARGER(own_tile, update->first_tile);
    size_t end_tile = least(own_tile + tiles, update->first_tile + update->tiles);
    size_t first_row = LARGER(product->first_row, update->first_row);
    size_t end_row = least(product->first_row + product->rows, update->first_row + update->rows);
    if (update->is_of_gate != is_of_gate || first_row >= end_row) continue;
    for (size_t tile = first_tile; tile < end_tile; tile++) {
      const PairLine *up = update->up + (tile - update->first_tile) * (rank / 2);
      // This thread's next task probably has the next columns.
      for (size_t pair = 0; pair < rank / 2; pair++)
        prefetch((uintptr_t)up + (tiles * (rank / 2) + pair) * sizeof *up);
      const float *inner = update->inner + (first_row - update->first_row) * rank;
      Sums *out = sums + (first_row - product->first_row);
      size_t rows = end_row - first_row, column = 16 * (tile - own_tile), row = 0;
      for (; row + UP_ROWS <= rows; row += UP_ROWS)
        up_tile(inner + row * rank, rank, UP_ROWS, up, out + row, column);
      for (; row < rows; row++) up_tile(inner + row * rank, rank, 1, up, out + row, column);
    }
  }
}
