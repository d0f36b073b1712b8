// What the two sets of arm64 share.
#pragma once

#include <arm_neon.h>

// A vector is two registers, so that each value of a row that is loaded serves eight columns.
#define LANES 8
#define UNIT_WORDS 4
#define FEW_ROWS 4
// These take 24 of the 32 registers. The others hold six rows' values, and the weights.
#define TILE_ROWS 6
#define TILE_VECTORS 2
#define HAS_SIGNED_BYTES true
#define HAS_NARROW_SUMS false
#define HAS_DOT_RUNS
#define HAS_OWN_DOT_TILE

#include "../simd/vectors.h"

enum { PANEL_REGISTERS = PANEL_COLUMNS / 4, TILE_REGISTERS = TILE_VECTORS * 2 };

INLINE Ints join(int32x4_t low, int32x4_t high) {
  return SHUFFLE(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
}

/** The lower halves of two registers side by side, and the upper ones. */
INLINE int32x4_t lows(int32x4_t a, int32x4_t b) {
  // From a shuffle, the compiler makes a copy and an insertion.
  int32x4_t both;
  __asm__("zip1 %0.2d, %1.2d, %2.2d" : "=w"(both) : "w"(a), "w"(b));
  return both;
}
INLINE int32x4_t highs(int32x4_t a, int32x4_t b) {
  return SHUFFLE(a, b, 2, 3, 6, 7);
}

INLINE void transpose(const uint8_t *bytes, size_t stride, Words words[UNIT_WORDS]) {
  int32x4_t out[2][4];
  UNROLL for (size_t half = 0; half < 2; half++) {
    int32x4_t in[4];
    UNROLL for (size_t lane = 0; lane < 4; lane++) in[lane] =
        LOAD(int32x4_t, bytes + (4 * half + lane) * stride);
    int32x4_t a = vzip1q_s32(in[0], in[1]), b = vzip2q_s32(in[0], in[1]);
    int32x4_t c = vzip1q_s32(in[2], in[3]), d = vzip2q_s32(in[2], in[3]);
    out[half][0] = lows(a, c);
    out[half][1] = highs(a, c);
    out[half][2] = lows(b, d);
    out[half][3] = highs(b, d);
  }
  UNROLL for (size_t word = 0; word < UNIT_WORDS; word++) words[word] =
      (Words)join(out[0][word], out[1][word]);
}

INLINE Words look_up(Bytes16 table, Words places) {
  return (Words)join((int32x4_t)vqtbl1q_s8((int8x16_t)table, (uint8x16_t)places.lo),
                     (int32x4_t)vqtbl1q_s8((int8x16_t)table, (uint8x16_t)places.hi));
}

INLINE Ints widen(Ints sums) {
  return sums;
}

/** With the intrinsic, the compiler would first copy the four bytes into every lane. */
INLINE int32x4_t dot_four(int32x4_t sums, int8x16_t levels, const int8_t *x) {
  __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(levels), "w"(LOAD(float, x)));
  return sums;
}

INLINE Ints dot(Ints sums, Words levels, size_t bits, const int8_t *x) {
  (void)bits;
  return join(dot_four((int32x4_t)sums.lo, (int8x16_t)levels.lo, x),
              dot_four((int32x4_t)sums.hi, (int8x16_t)levels.hi, x));
}

INLINE void dot_runs(const uint8_t *bytes, size_t stride, int32x4_t low_x, int32x4_t high_x,
                     uintptr_t ahead, Ints runs[1]) {
  int32x4_t fours[2];
  UNROLL for (size_t four = 0; four < 2; four++) {
    prefetch(ahead + 64 * four);
    int32x4_t sums[4];
    UNROLL for (size_t lane = 0; lane < 4; lane++, bytes += stride) {
      uint8x16_t levels = vld1q_u8(bytes);
      sums[lane] = vdotq_s32(vdupq_n_s32(0), (int8x16_t)(levels & 15), (int8x16_t)low_x);
      sums[lane] = vdotq_s32(sums[lane], (int8x16_t)(levels >> 4), (int8x16_t)high_x);
    }
    fours[four] = vpaddq_s32(vpaddq_s32(sums[0], sums[1]), vpaddq_s32(sums[2], sums[3]));
  }
  runs[0] = join(fours[0], fours[1]);
}

/** A tile's dot products, one register at a time. */
typedef int32x4_t Registers[TILE_ROWS][TILE_REGISTERS];

INLINE void split_tile(Ints dots[TILE_ROWS][TILE_VECTORS], size_t rows, Registers out) {
  UNROLL for (size_t row = 0; row < rows; row++) {
    UNROLL for (size_t vector = 0; vector < TILE_VECTORS; vector++) {
      out[row][2 * vector] = (int32x4_t)dots[row][vector].lo;
      out[row][2 * vector + 1] = (int32x4_t)dots[row][vector].hi;
    }
  }
}

INLINE void join_tile(Registers sums, size_t rows, Ints dots[TILE_ROWS][TILE_VECTORS]) {
  UNROLL for (size_t row = 0; row < rows; row++) {
    UNROLL for (size_t vector = 0; vector < TILE_VECTORS; vector++) dots[row][vector] =
        join(sums[row][2 * vector], sums[row][2 * vector + 1]);
  }
}

/** Keeps the compiler from loading far ahead, for which there are no registers left. */
INLINE void keep_order(void) {
  __asm__ volatile("" : : : "memory");
}
