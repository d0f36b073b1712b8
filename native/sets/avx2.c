#define SET avx2_set
#define SET_NAME "avx2"
#define HAS_SIGNED_BYTES true
#define HAS_NARROW_SUMS true

#include "avx-transpose.h"

INLINE Ints widen(Ints sums) {
  return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

INLINE __m256i dot_halves(__m256i low, __m256i lows, __m256i high, __m256i highs) {
  return (__m256i)widen(
      (Ints)_mm256_add_epi16(_mm256_maddubs_epi16(low, lows), _mm256_maddubs_epi16(high, highs)));
}

INLINE Ints dot(Ints sums, Words levels, size_t bits, const int8_t *x) {
  __m256i weights = (__m256i)levels, values = _mm256_set1_epi32(LOAD(int32_t, x));
  if (bits < 8) {
    sums = (Ints)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16(weights, values));
  } else {
    // Two products of 255 and 127 would overflow 16 bits. Two of 128 and 127 don't.
    __m256i pairs =
        _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(values, weights));
    sums += widen((Ints)pairs);
  }
  // Or the compiler does all the multiplications first, and runs out of registers.
  __asm__("" : "+x"(sums));
  return sums;
}

#include "../simd/set.h"
