// What the two sets with 256-bit registers share.
#pragma once

#include <immintrin.h>

#define LANES 8
#define UNIT_WORDS 8
#define FEW_ROWS 4
#define TILE_ROWS 6
#define TILE_VECTORS 2
#define HAS_ONE_ROW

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

INLINE void transpose_quarters(const Ints in[2], Ints *out, size_t step) {
  out[0] = (Ints)_mm256_permute2x128_si256((__m256i)in[0], (__m256i)in[1], 0x20);
  out[step] = (Ints)_mm256_permute2x128_si256((__m256i)in[0], (__m256i)in[1], 0x31);
}

INLINE Words look_up(Bytes16 table, Words places) {
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)places);
}

INLINE Ints add_pairs(Ints a, Ints b, size_t bits) {
  // The sums of 4-bit levels fit in 16 bits, which saves a shuffle.
  if (bits == 4)
    return (Ints)_mm256_madd_epi16(_mm256_packs_epi32((__m256i)a, (__m256i)b),
                                   _mm256_set1_epi16(1));
  return (Ints)_mm256_hadd_epi32((__m256i)a, (__m256i)b);
}
