#define SET avx2_set
#define SET_NAME "avx2"
#define HAS_SIGNED_BYTES true
#define HAS_NARROW_SUMS true

#include "avx-transpose.h"

INLINE Ints widen(Ints sums) {
  return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

/** Two products of 255 and 127 would overflow 16 bits. Two of 128 and 127 don't. */
INLINE Ints dot_bytes(Words levels, Ints x) {
  __m256i signed_x = _mm256_sign_epi8((__m256i)x, (__m256i)levels);
  return widen((Ints)_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)levels), signed_x));
}

INLINE Ints add_narrow(Ints sums, Words levels, Ints x) {
  return (Ints)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)levels, (__m256i)x));
}

INLINE Ints dot_nibbles(Words low, Ints x, Words high, Ints y) {
  return widen(add_narrow(add_narrow(0, low, x), high, y));
}

INLINE Ints dot(Ints sums, Words levels, size_t bits, const int8_t *x) {
  Ints values = LOAD(int32_t, x);
  sums = bits < 8 ? add_narrow(sums, levels, values) : sums + dot_bytes(levels, values);
  // Or the compiler does all the multiplications first, and runs out of registers.
  __asm__("" : "+x"(sums));
  return sums;
}

#include "../simd/set.h"
