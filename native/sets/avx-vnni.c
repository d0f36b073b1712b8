#define SET avx_vnni_set
#define SET_NAME "avx-vnni"
#define HAS_SIGNED_BYTES false
#define HAS_NARROW_SUMS false

#include "avx-transpose.h"

INLINE Ints widen(Ints sums) {
  return sums;
}

INLINE Ints dot_bytes(Words levels, Ints x) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i){0}, (__m256i)levels, (__m256i)x);
}

INLINE Ints dot_nibbles(Words low, Ints x, Words high, Ints y) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)dot_bytes(low, x), (__m256i)high, (__m256i)y);
}

INLINE Ints dot(Ints sums, Words levels, size_t bits, const int8_t *x) {
  (void)bits;
  __m256i values = _mm256_set1_epi32(LOAD(int32_t, x));
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)levels, values);
}

#include "../simd/set.h"
