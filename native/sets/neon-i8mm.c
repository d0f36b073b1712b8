// `smmla` multiplies two rows by two columns over eight values of the depth, which is twice the
// work of an `sdot`. Few rows are bound by memory, so they keep to `sdot`.
#define SET neon_i8mm_set
#define SET_NAME "neon-i8mm"
#define HAS_OWN_PANEL_ORDER

#include "neon.h"

/** Each register gets both steps of two columns: the lower two in the first step's place. */
INLINE void order_steps(Words steps[2]) {
  Words first = steps[0], second = steps[1];
  steps[0] = SHUFFLE(first, second, 0, 8, 1, 9, 4, 12, 5, 13);
  steps[1] = SHUFFLE(first, second, 2, 10, 3, 11, 6, 14, 7, 15);
}

/** Turns two rows of four columns into two squares of two by two, or back. */
INLINE void swap_squares(Registers sums, size_t rows) {
  UNROLL for (size_t row = 0; row < rows; row += 2) {
    UNROLL for (size_t at = 0; at < TILE_REGISTERS; at++) {
      int32x4_t first = sums[row][at], second = sums[row + 1][at];
      sums[row][at] = lows(first, second);
      sums[row + 1][at] = highs(first, second);
    }
  }
}

/** Eight values of each of two rows. */
INLINE int8x16_t load_pair(const int8_t *first, const int8_t *second) {
  int8x16_t both;
  __asm__("zip1 %0.2d, %1.2d, %2.2d" : "=w"(both) : "w"(vld1_s8(first)), "w"(vld1_s8(second)));
  return both;
}

INLINE void dot_tile(Ints dots[TILE_ROWS][TILE_VECTORS], size_t rows, const Words *levels,
                     size_t bits, const int8_t *x, size_t steps, size_t run_steps) {
  (void)bits, (void)run_steps;
  const int8x16_t *panel = (const int8x16_t *)levels;
  Registers sums = {0};
  split_tile(dots, rows, sums);
  swap_squares(sums, rows);
  _Pragma("clang loop unroll(disable)") do {
    UNROLL for (size_t half = 0; half < 2; half++, x += 8) {
      int8x16_t values[TILE_ROWS / 2];
      // An odd last row is paired with itself.
      UNROLL for (size_t row = 0; row < rows; row += 2) values[row / 2] =
          load_pair(x + row * CHUNK, x + least(row + 1, rows - 1) * CHUNK);
      UNROLL for (size_t step = 0; step < 2; step++, panel += PANEL_REGISTERS) {
        UNROLL for (size_t at = 0; at < TILE_REGISTERS; at++) {
          int8x16_t weights = panel[at];
          UNROLL for (size_t row = 0; row < rows; row += 2) sums[row + step][at] =
              vmmlaq_s32(sums[row + step][at], values[row / 2], weights);
          keep_order();
        }
      }
    }
  }
  while (steps -= 4);
  swap_squares(sums, rows);
  join_tile(sums, rows, dots);
}

#include "../simd/set.h"
