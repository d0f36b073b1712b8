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
#define HAS_ONE_ROW

#include "../simd/vectors.h"

INLINE void transpose_quarters(const Ints in[4], Ints *out, size_t step) {
  __m512i a = _mm512_shuffle_i32x4((__m512i)in[0], (__m512i)in[1], 0x44);
  __m512i b = _mm512_shuffle_i32x4((__m512i)in[0], (__m512i)in[1], 0xee);
  __m512i c = _mm512_shuffle_i32x4((__m512i)in[2], (__m512i)in[3], 0x44);
  __m512i d = _mm512_shuffle_i32x4((__m512i)in[2], (__m512i)in[3], 0xee);
  out[0] = (Ints)_mm512_shuffle_i32x4(a, c, 0x88);
  out[step] = (Ints)_mm512_shuffle_i32x4(a, c, 0xdd);
  out[2 * step] = (Ints)_mm512_shuffle_i32x4(b, d, 0x88);
  out[3 * step] = (Ints)_mm512_shuffle_i32x4(b, d, 0xdd);
}

/** Each column's cache line is loaded once: sixteen of them may all fall into one set of the L1. */
INLINE void transpose(const uint8_t *bytes, size_t stride, Words words[UNIT_WORDS]) {
  Ints fours[4][4];
  UNROLL for (size_t four = 0; four < 4; four++) {
    __m512i in[4];
    UNROLL for (size_t lane = 0; lane < 4; lane++) in[lane] =
        LOAD(__m512i, bytes + (4 * four + lane) * stride);
    __m512i a = _mm512_unpacklo_epi32(in[0], in[1]), b = _mm512_unpackhi_epi32(in[0], in[1]);
    __m512i c = _mm512_unpacklo_epi32(in[2], in[3]), d = _mm512_unpackhi_epi32(in[2], in[3]);
    fours[0][four] = (Ints)_mm512_unpacklo_epi64(a, c);
    fours[1][four] = (Ints)_mm512_unpackhi_epi64(a, c);
    fours[2][four] = (Ints)_mm512_unpacklo_epi64(b, d);
    fours[3][four] = (Ints)_mm512_unpackhi_epi64(b, d);
  }
  // Quarter q of fours[w][f] now has word 4q + w of the columns from 4f on.
  UNROLL for (size_t word = 0; word < 4; word++)
      transpose_quarters(fours[word], (Ints *)words + word, 4);
}

INLINE Words look_up(Bytes16 table, Words places) {
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)places);
}

INLINE Ints add_pairs(Ints a, Ints b, size_t bits) {
  // The sums of 4-bit levels fit in 16 bits, which saves a shuffle.
  if (bits == 4)
    return (Ints)_mm512_madd_epi16(_mm512_packs_epi32((__m512i)a, (__m512i)b),
                                   _mm512_set1_epi16(1));
  return (Ints)_mm512_shuffle_ps((__m512)a, (__m512)b, 0x88) +
         (Ints)_mm512_shuffle_ps((__m512)a, (__m512)b, 0xdd);
}

INLINE Ints dot_bytes(Words levels, Ints x) {
  return (Ints)_mm512_dpbusd_epi32((__m512i){0}, (__m512i)levels, (__m512i)x);
}

INLINE Ints dot_nibbles(Words low, Ints x, Words high, Ints y) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)dot_bytes(low, x), (__m512i)high, (__m512i)y);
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
