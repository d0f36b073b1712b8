#define SET avx_vnni_set
#define SET_NAME "avx-vnni"
#define HAS_SIGNED_BYTES false
#define HAS_NARROW_SUMS false

#include "avx-transpose.h"

INLINE Ints widen(Ints sums) {
  return sums;
}

INLINE __m256i dot_halves(__m256i low, __m256i lows, __m256i high, __m256i highs) {
  return _mm256_dpbusd_avx_epi32(_mm256_dpbusd_avx_epi32((__m256i){0}, low, lows), high, highs);
}

INLINE Ints dot(Ints sums, Words levels, size_t bits, const int8_t *x) {
  (void)bits;
  __m256i values = _mm256_set1_epi32(LOAD(int32_t, x));
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)levels, values);
}

#include "../simd/set.h"
