// Vector types, and the arithmetic on them that needs no particular instruction.
//
// A file in sets/ defines LANES, includes this file, defines its own primitives, and includes
// set.h.
#pragma once

#include "../kernels.h"

#define VECTOR(count) __attribute__((ext_vector_type(count)))
#define UNROLL _Pragma("clang loop unroll(full)")
#define FMA __builtin_elementwise_fma
#define CONVERT __builtin_convertvector
#define SHUFFLE __builtin_shufflevector
#define COPY __builtin_memcpy

/** One register. */
typedef float Floats VECTOR(LANES);
typedef int32_t Ints VECTOR(LANES);
typedef uint32_t Words VECTOR(LANES);
typedef _Float16 Halves VECTOR(LANES);

/** Sixteen lanes on every set, for work whose order of sums would otherwise depend on the set. */
typedef float Floats16 VECTOR(16);
typedef int32_t Ints16 VECTOR(16);
typedef _Float16 Halves16 VECTOR(16);
typedef int8_t Bytes16 VECTOR(16);

// No function here is left after inlining, so it doesn't matter how wide vectors would be passed.
#pragma clang diagnostic ignored "-Wpsabi"

/** Loads and stores that need no alignment. */
#define LOAD(Type, address) \
  ({ \
    Type loaded_; \
    COPY(&loaded_, address, sizeof loaded_); \
    loaded_; \
  })
#define STORE(address, value) \
  ({ \
    __auto_type stored_ = value; \
    COPY(address, &stored_, sizeof stored_); \
  })

/** Into the L1 cache: into the L2 alone, decoding was a fifth slower. An address outside any array
 * does no harm, so it is a number. */
INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch((const void *)address);
}

/**
 * Prefetches one line of each page of memory, so that the processor looks all their addresses up at
 * once and early. That made decoding a twentieth faster.
 */
INLINE void prefetch_pages(uintptr_t start, size_t bytes) {
  for (size_t at = 0; at < bytes; at += 4096) prefetch(start + at);
}

/** Reads up to 16 floats. The other lanes are 0. */
INLINE Floats16 load_some(const float *values, size_t count) {
  if (__builtin_expect(count >= 16, true)) return LOAD(Floats16, values);
  float some[16] = {0};
  COPY(some, values, count * sizeof(float));
  return LOAD(Floats16, some);
}

INLINE void store_some(float *values, size_t count, Floats16 vector) {
  if (__builtin_expect(count >= 16, true)) {
    STORE(values, vector);
    return;
  }
  float some[16];
  STORE(some, vector);
  COPY(values, some, count * sizeof(float));
}

/** Adds the upper half to the lower, until one lane is left. */
INLINE float sum_of(Floats16 vector) {
  __auto_type eight = vector.lo + vector.hi;
  __auto_type four = eight.lo + eight.hi;
  __auto_type two = four.lo + four.hi;
  return two.x + two.y;
}

#define LARGER(a, b) ((a) > (b) ? (a) : (b))

INLINE float largest_of(Floats16 vector) {
  __auto_type eight = LARGER(vector.lo, vector.hi);
  __auto_type four = LARGER(eight.lo, eight.hi);
  __auto_type two = LARGER(four.lo, four.hi);
  return LARGER(two.x, two.y);
}

/** Adding this rounds a small float to a whole number, which the sum's low bits then hold. */
static const float ROUNDER = 0x1.8p23f;
static const float LOG2_E = 1.44269504f;

/** 2 to a power of at most 128. Below -64 it gives 0, since Intel's cores are slow on subnormals.
 */
INLINE Floats16 power_of_two(Floats16 exponent) {
  Floats16 rounded = exponent + ROUNDER;
  Floats16 rest = exponent - (rounded - ROUNDER);
  // Taylor's series of e^(rest ln 2), whose error at a rest of a half is 1.2e-7.
  Floats16 series = FMA(rest, (Floats16)1.54035304e-4f, (Floats16)1.33335581e-3f);
  series = FMA(series, rest, (Floats16)9.61812911e-3f);
  series = FMA(series, rest, (Floats16)5.55041087e-2f);
  series = FMA(series, rest, (Floats16)2.40226507e-1f);
  series = FMA(series, rest, (Floats16)6.93147181e-1f);
  series = FMA(series, rest, (Floats16)1.0f);
  typedef uint32_t Words16 VECTOR(16);
  Floats16 whole = (Floats16)(((Words16)rounded + 127) << 23);
  return exponent < -64.0f ? (Floats16)0.0f : series * whole;
}

INLINE Floats16 sigmoid(Floats16 x) {
  Floats16 exponent = x * -LOG2_E;
  // 2 to the 128 is infinity, so far below 0 the result is 0, and stays so times any number.
  return 1.0f / (1.0f + power_of_two(exponent > 100.0f ? (Floats16)128.0f : exponent));
}
