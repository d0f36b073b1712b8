#define SET neon_dot_set
#define SET_NAME "neon-dot"

#include "neon.h"

/** One load gives a row's values for four steps, and `sdot` picks each step's from its lane. */
INLINE void dot_tile(Ints dots[TILE_ROWS][TILE_VECTORS], size_t rows, const Words *levels,
                     size_t bits, const int8_t *x, size_t steps, size_t run_steps) {
  (void)bits, (void)run_steps;
  const int8x16_t *panel = (const int8x16_t *)levels;
  Registers sums;
  split_tile(dots, rows, sums);
  _Pragma("clang loop unroll(disable)") do {
    int8x16_t values[TILE_ROWS];
    UNROLL for (size_t row = 0; row < rows; row++) values[row] = vld1q_s8(x + row * CHUNK);
    UNROLL for (size_t step = 0; step < 4; step++, panel += PANEL_REGISTERS) {
      UNROLL for (size_t at = 0; at < TILE_REGISTERS; at++) {
        int8x16_t weights = panel[at];
        UNROLL for (size_t row = 0; row < rows; row++) {
          int32x4_t own = vdupq_n_s32(((int32x4_t)values[row])[step]);
          sums[row][at] = vdotq_s32(sums[row][at], weights, (int8x16_t)own);
        }
        keep_order();
      }
    }
    x += 16;
  }
  while (steps -= 4);
  join_tile(sums, rows, dots);
}

#include "../simd/set.h"
