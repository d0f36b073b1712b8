// Reads weights where they lie, in MatMulNBits' layout, and turns them so that each lane of a
// vector has one column. A dot product then needs no sum across lanes, and adds its groups in their
// order.
#pragma once

#include "vectors.h"

enum {
  /** `transpose` reads this many bytes of each of LANES columns. */
  UNIT_BYTES = 4 * UNIT_WORDS,
  /** Scales are unpacked for this many groups at once. No chunk has more. */
  SCALE_GROUPS = CHUNK / LEAST_GROUP,
};

/** One of a matrix's arrays. It has `stride` bytes for each column. */
typedef struct {
  const uint8_t *bytes;
  size_t stride, size;
} Array;

INLINE Array array_of(const Linear *linear, const void *bytes, size_t stride) {
  return (Array){bytes, stride, linear->columns * stride};
}

__attribute__((noinline, cold)) static void copy_unit(const uint8_t *bytes, size_t stride,
                                                      size_t size, size_t offset, uint8_t *copy) {
  __builtin_memset(copy, 0, LANES * UNIT_BYTES);
  for (size_t lane = 0; lane < LANES && offset < size; lane++, offset += stride)
    COPY(copy + lane * UNIT_BYTES, bytes + offset, least(UNIT_BYTES, size - offset));
}

/** UNIT_BYTES of each of some columns. */
typedef struct {
  const uint8_t *bytes;
  size_t stride;
} Unit;

/** The unit at `offset` bytes into each column. If it ends past the array, it is copied and padded.
 */
INLINE Unit unit_at(Array array, size_t column, size_t count, size_t offset,
                    uint8_t copy[LANES * UNIT_BYTES]) {
  offset += column * array.stride;
  if (__builtin_expect(offset + (count - 1) * array.stride + UNIT_BYTES <= array.size, true))
    return (Unit){array.bytes + offset, array.stride};
  copy_unit(array.bytes, array.stride, array.size, offset, copy);
  return (Unit){copy, UNIT_BYTES};
}

INLINE void read_unit(Array array, size_t column, size_t offset, Words words[UNIT_WORDS]) {
  _Alignas(64) uint8_t copy[LANES * UNIT_BYTES];
  Unit unit = unit_at(array, column, LANES, offset, copy);
  transpose(unit.bytes, unit.stride, words);
}

/** Four levels of each column, a byte each, as `dot` takes them. A word has `8 / bits` such parts.
 */
INLINE Words part_of(Words word, size_t bits, size_t part) {
  if (bits == 8) return HAS_SIGNED_BYTES ? word ^ 0x80808080 : word;
  return word >> (uint32_t)(part * bits) & 0x01010101u * ((1u << bits) - 1);
}

/** The level that dot products count from, as `dot` takes it. In MatMulNBits, it is the middle one.
 */
INLINE int32_t zero_of(Format format) {
  if (bits_of(format) == 8) return HAS_SIGNED_BYTES ? 0 : 128;
  return is_tiled(format) ? LAYOUTS[format].levels.zero : 1 << (bits_of(format) - 1);
}

/** A weight is `scale * (level - that level) + offset`. */
typedef struct {
  Floats scale, offset;
} Scales;

INLINE bool has_offsets(const Matrix *matrix) {
  return matrix->zero_points || matrix->float_zero_points;
}

/** Unpacks the scales of LANES columns, for SCALE_GROUPS groups from `first` on. */
INLINE void unpack_scales(const Linear *linear, const Matrix *matrix, size_t bits, size_t column,
                          size_t first, size_t groups, Scales *out) {
  float middle = (float)(1 << (bits - 1));
  for (size_t end = least(first + SCALE_GROUPS, groups); first < end;) {
    Words scales[UNIT_WORDS], zeros[UNIT_WORDS];
    read_unit(array_of(linear, matrix->scales, 4 * groups), column, 4 * first, scales);
    UNROLL for (size_t at = 0; at < UNIT_WORDS; at++) out[at].scale = (Floats)scales[at];
    if (matrix->zero_points) {
      Array packed = array_of(linear, matrix->zero_points, divide_up(groups * bits, 8));
      read_unit(packed, column, first * bits / 8, zeros);
      UNROLL for (size_t at = 0; at < UNIT_WORDS; at++) {
        Words zero = zeros[at * bits / 32] >> (uint32_t)(at * bits % 32) & ((1u << bits) - 1);
        out[at].offset = (middle - CONVERT((Ints)zero, Floats)) * out[at].scale;
      }
    } else if (matrix->float_zero_points) {
      read_unit(array_of(linear, matrix->float_zero_points, 4 * groups), column, 4 * first, zeros);
      UNROLL for (size_t at = 0; at < UNIT_WORDS; at++) out[at].offset =
          (middle - (Floats)zeros[at]) * out[at].scale;
    }
    first += UNIT_WORDS;
    out += UNIT_WORDS;
  }
}

/** Adds one group's dot products to their sums. Every path ends in this. */
INLINE Floats add_group(Floats sums, Ints dots, const Scales *weights, bool with_offsets,
                        const RoundedGroup *x) {
  Floats floats = CONVERT(dots, Floats);
  Floats product = with_offsets ? FMA(floats, weights->scale, weights->offset * x->sum)
                                : floats * weights->scale;
  return FMA(product, (Floats)x->scale, sums);
}

// Weights are prefetched in their order, a few lines at a time. Columns that are read side by side
// would otherwise look like many streams to memory, which is slower than one.

/** Some columns from `offset` on, counted from a product's first and on into the next product. */
INLINE Columns columns_at(const Product *product, size_t offset, size_t count) {
  Columns own = product->columns, next = product->next;
  return offset < own.count ? (Columns){own.matrix, own.first + offset, count}
                            : (Columns){next.matrix, next.first + offset - own.count, count};
}

INLINE uintptr_t levels_of(Columns columns, size_t level_bytes) {
  return (uintptr_t)columns.matrix->levels + columns.first * level_bytes;
}

INLINE void prefetch_columns(const void *bytes, size_t stride, Columns columns) {
  uintptr_t start = (uintptr_t)bytes + columns.first * stride;
  for (size_t at = 0; bytes && at < columns.count * stride; at += 64) prefetch(start + at);
}

/** The scales are few, so it asks for them at once. */
INLINE void prefetch_scales(Columns columns, size_t bits, size_t groups) {
  prefetch_columns(columns.matrix->scales, 4 * groups, columns);
  prefetch_columns(columns.matrix->zero_points, divide_up(groups * bits, 8), columns);
}
