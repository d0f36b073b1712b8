#include <immintrin.h>

#define SET avx512_vnni_set
#define SET_NAME "avx512-vnni"
#define LANES 16
#define UNIT_WORDS 16
#define FEW_ROWS 8
#define TILE_ROWS 6
#define TILE_VECTORS 4
#define HAS_SIGNED_BYTES false
#define HAS_NARROW_SUMS false
#define HAS_DOT_RUNS

#include "../simd/vectors.h"

/** Quarter f of `out[q * step]` is quarter q of `in[f]`. */
INLINE void transpose_quarters(const __m512i in[4], Words *out, size_t step) {
  __m512i a = _mm512_shuffle_i32x4(in[0], in[1], 0x44),
          b = _mm512_shuffle_i32x4(in[0], in[1], 0xee);
  __m512i c = _mm512_shuffle_i32x4(in[2], in[3], 0x44),
          d = _mm512_shuffle_i32x4(in[2], in[3], 0xee);
  out[0] = (Words)_mm512_shuffle_i32x4(a, c, 0x88);
  out[step] = (Words)_mm512_shuffle_i32x4(a, c, 0xdd);
  out[2 * step] = (Words)_mm512_shuffle_i32x4(b, d, 0x88);
  out[3 * step] = (Words)_mm512_shuffle_i32x4(b, d, 0xdd);
}

/** Each column's cache line is loaded once: sixteen of them may all fall into one set of the L1. */
INLINE void transpose(const uint8_t *bytes, size_t stride, Words words[UNIT_WORDS]) {
  __m512i fours[4][4];
  UNROLL for (size_t four = 0; four < 4; four++) {
    __m512i in[4];
    UNROLL for (size_t lane = 0; lane < 4; lane++) in[lane] =
        LOAD(__m512i, bytes + (4 * four + lane) * stride);
    __m512i a = _mm512_unpacklo_epi32(in[0], in[1]), b = _mm512_unpackhi_epi32(in[0], in[1]);
    __m512i c = _mm512_unpacklo_epi32(in[2], in[3]), d = _mm512_unpackhi_epi32(in[2], in[3]);
    fours[0][four] = _mm512_unpacklo_epi64(a, c);
    fours[1][four] = _mm512_unpackhi_epi64(a, c);
    fours[2][four] = _mm512_unpacklo_epi64(b, d);
    fours[3][four] = _mm512_unpackhi_epi64(b, d);
  }
  // Quarter q of fours[w][f] now has word 4q + w of the columns from 4f on.
  UNROLL for (size_t word = 0; word < 4; word++) transpose_quarters(fours[word], words + word, 4);
}

/** Adds neighbouring lanes of both, whose values fit in 16 bits. Each quarter has a's sums, then
 * b's. */
INLINE __m512i add_pairs(__m512i a, __m512i b) {
  return _mm512_madd_epi16(_mm512_packs_epi32(a, b), _mm512_set1_epi16(1));
}

INLINE void dot_runs(const uint8_t *bytes, size_t stride, Ints lows, Ints highs, uintptr_t ahead,
                     Ints runs[4]) {
  __m512i fours[4];
  UNROLL for (size_t four = 0; four < 4; four++) {
    __m512i sums[4];
    UNROLL for (size_t lane = 0; lane < 4; lane++, bytes += stride, ahead += 64) {
      prefetch(ahead);
      Words word = LOAD(Words, bytes);
      __m512i low = _mm512_dpbusd_epi32((__m512i){0}, (__m512i)(word & 0x0f0f0f0f), (__m512i)lows);
      sums[lane] = _mm512_dpbusd_epi32(low, (__m512i)(word >> 4 & 0x0f0f0f0f), (__m512i)highs);
    }
    fours[four] = add_pairs(add_pairs(sums[0], sums[1]), add_pairs(sums[2], sums[3]));
  }
  transpose_quarters(fours, (Words *)runs, 1);
}

INLINE Ints widen(Ints sums) {
  return sums;
}

INLINE Ints dot(Ints sums, Words levels, size_t bits, const int8_t *x) {
  (void)bits;
  __m512i values = _mm512_set1_epi32(LOAD(int32_t, x));
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)levels, values);
}

#include "../simd/set.h"
