// What the two sets with 256-bit registers share.
#pragma once

#include <immintrin.h>

#define LANES 8
#define UNIT_WORDS 8
#define FEW_ROWS 4
#define TILE_ROWS 6
#define TILE_VECTORS 2
#define HAS_DOT_RUNS

#include "../simd/vectors.h"

/** Loads fill a register's halves from two columns, so no shuffle has to cross between halves. */
INLINE void transpose(const uint8_t *bytes, size_t stride, Words words[UNIT_WORDS]) {
  UNROLL for (size_t word = 0; word < UNIT_WORDS; word += 4) {
    __m256i in[4];
    UNROLL for (size_t lane = 0; lane < 4; lane++) {
      const uint8_t *low = bytes + lane * stride + 4 * word;
      in[lane] = _mm256_set_m128i(LOAD(__m128i, low + 4 * stride), LOAD(__m128i, low));
    }
    __m256i a = _mm256_unpacklo_epi32(in[0], in[1]), b = _mm256_unpackhi_epi32(in[0], in[1]);
    __m256i c = _mm256_unpacklo_epi32(in[2], in[3]), d = _mm256_unpackhi_epi32(in[2], in[3]);
    words[word] = (Words)_mm256_unpacklo_epi64(a, c);
    words[word + 1] = (Words)_mm256_unpackhi_epi64(a, c);
    words[word + 2] = (Words)_mm256_unpacklo_epi64(b, d);
    words[word + 3] = (Words)_mm256_unpackhi_epi64(b, d);
  }
}

/** In each lane, four low levels times `lows` plus four high ones times `highs`. */
INLINE __m256i dot_halves(__m256i low, __m256i lows, __m256i high, __m256i highs);

/** Adds neighbouring lanes of both, whose values fit in 16 bits. Each half has a's sums, then b's.
 */
INLINE __m256i add_pairs(__m256i a, __m256i b) {
  return _mm256_madd_epi16(_mm256_packs_epi32(a, b), _mm256_set1_epi16(1));
}

INLINE void dot_runs(const uint8_t *bytes, size_t stride, Ints lows, Ints highs, uintptr_t ahead,
                     Ints runs[2]) {
  __m256i fours[2];
  UNROLL for (size_t four = 0; four < 2; four++) {
    __m256i sums[4];
    UNROLL for (size_t lane = 0; lane < 4; lane++, bytes += stride, ahead += 32) {
      if (lane % 2 == 0) prefetch(ahead);
      Words word = LOAD(Words, bytes), low = word & 0x0f0f0f0f, high = word >> 4 & 0x0f0f0f0f;
      sums[lane] = dot_halves((__m256i)low, (__m256i)lows, (__m256i)high, (__m256i)highs);
    }
    fours[four] = add_pairs(add_pairs(sums[0], sums[1]), add_pairs(sums[2], sums[3]));
  }
  runs[0] = (Ints)_mm256_permute2x128_si256(fours[0], fours[1], 0x20);
  runs[1] = (Ints)_mm256_permute2x128_si256(fours[0], fours[1], 0x31);
}
