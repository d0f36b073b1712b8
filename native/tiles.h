// The formats of weights, and how those of GGUF files and of int4 are stored: in tiles.
//
// A tile is 16 columns of a product, which are 16 rows of the file's matrix. It has one block after
// another, and a block has the same numbers as the file's 16 blocks, in about as many bytes:
//
//   16 scales, 16 offsets or zero points if the format has any, the groups' factors if it has any,
//   the levels
//
// Factors and levels lie in lines, which have a 32-bit word of each column. So a line is a vector
// with a column in each lane, and a product reads memory strictly in order and transposes nothing.
//
// weight = scale * the group's factor * level + offset * the group's second factor
//
// src/main/models/weights/tiles.ts has the same table. WebAssembly includes this file too.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

#define INLINE static inline __attribute__((always_inline))

/** The formats with levels. Each is passed to a macro, to compile some code for each. */
#define BLOCK_FORMATS(X) \
  X(Q4_0) \
  X(Q4_1) \
  X(Q5_0) \
  X(Q5_1) \
  X(Q8_0) \
  X(Q2_K) \
  X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) X(IQ4_NL) X(IQ4_XS) X(MXFP4) X(INT4_128) X(INT4_64) X(INT6_64)

#define LISTED(name) name,
/** The first three are the layouts of ONNX Runtime's MatMulNBits. All after FLOAT_32 are in tiles.
 */
typedef enum {
  BITS_2,
  BITS_4,
  BITS_8,
  FLOAT_32,
  FLOAT_16,
  BFLOAT_16,
  BLOCK_FORMATS(LISTED) FORMAT_COUNT
} Format;

enum { TILE_COLUMNS = 16, LINE_BYTES = 4 * TILE_COLUMNS, MOST_BLOCK = 256 };

/**
 * How whole numbers are packed. A column's low bits fill its words from the lowest bit up, as in
 * MatMulNBits. A step is four numbers that have the same place in the four bytes of one such word.
 * The words with the high bits follow. Each of their bytes serves that byte of several steps.
 */
typedef struct {
  size_t low_bits, high_bits;
  /** What is stored for 0. */
  int zero;
} Packing;

typedef struct {
  /** The weights of a block, and of each of its groups. */
  size_t weights, group_size;
  Packing levels;
  /** Without bits, each factor is 1. The scale's factors come first, and then the offset's. */
  Packing factors;
  bool has_offsets;
  /** Whether a block has a level of its own for 0. Those of a tile have four bits each. */
  bool has_zero_points;
  /** Whether a scale is one byte that stands for `2 ^ (byte - 128)`, and not a float16. */
  bool has_exponents;
  /** Or null. The packed numbers are then places in this table, which has the stored levels. */
  const uint8_t *table;
} Layout;

static const uint8_t IQ4_TABLE[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                      129, 141, 153, 166, 181, 197, 217, 241};
/** Twice the values of a float with two bits of exponent and one of mantissa, plus 12. */
static const uint8_t FP4_TABLE[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

/** A block of floats is one weight, which has the place of the scale. */
static const Layout LAYOUTS[FORMAT_COUNT] = {
    [FLOAT_16] = {.weights = 1, .group_size = 1},
    [BFLOAT_16] = {.weights = 1, .group_size = 1},
    [Q4_0] = {32, 32, .levels = {4, 0, 8}},
    [Q4_1] = {32, 32, .levels = {4, 0, 0}, .has_offsets = true},
    [Q5_0] = {32, 32, .levels = {4, 1, 16}},
    [Q5_1] = {32, 32, .levels = {4, 1, 0}, .has_offsets = true},
    [Q8_0] = {32, 32, .levels = {8, 0, 128}},
    [Q2_K] = {256, 16, .levels = {2, 0, 0}, .factors = {4, 0, 0}, .has_offsets = true},
    [Q3_K] = {256, 16, .levels = {2, 1, 4}, .factors = {4, 2, 32}},
    [Q4_K] = {256, 32, .levels = {4, 0, 0}, .factors = {4, 2, 0}, .has_offsets = true},
    [Q5_K] = {256, 32, .levels = {4, 1, 0}, .factors = {4, 2, 0}, .has_offsets = true},
    [Q6_K] = {256, 16, .levels = {4, 2, 32}, .factors = {8, 0, 128}},
    [IQ4_NL] = {32, 32, .levels = {4, 0, 128}, .table = IQ4_TABLE},
    // The file's factors have 6 bits, but eight of those don't fill whole words.
    [IQ4_XS] = {256, 32, .levels = {4, 0, 128}, .factors = {8, 0, 32}, .table = IQ4_TABLE},
    [MXFP4] = {32, 32, .levels = {4, 0, 12}, .has_exponents = true, .table = FP4_TABLE},
    // Our own, which quantize.c makes.
    [INT4_128] = {128, 128, .levels = {4, 0, 0}, .has_zero_points = true},
    [INT4_64] = {64, 64, .levels = {4, 0, 0}, .has_zero_points = true},
    [INT6_64] = {64, 64, .levels = {4, 2, 32}},
};

INLINE bool is_tiled(Format format) {
  return format > FLOAT_32;
}
INLINE bool has_levels(Format format) {
  return format < FLOAT_32 || format > BFLOAT_16;
}

/** A zero point acts as the offset `-zero point * scale`. */
INLINE bool adds_offsets(Layout layout) {
  return layout.has_offsets || layout.has_zero_points;
}

INLINE size_t groups_in(Layout layout) {
  return layout.weights / layout.group_size;
}
INLINE size_t factors_in(Layout layout) {
  return groups_in(layout) * (layout.has_offsets ? 2 : 1);
}

INLINE size_t packed_bytes(Packing packing, size_t count) {
  return count * (packing.low_bits + packing.high_bits) / 32 * LINE_BYTES;
}

/** Where the parts of a tile's block start, and where it ends. */
INLINE size_t offsets_start(Layout layout) {
  return TILE_COLUMNS * (layout.has_exponents ? 1 : 2);
}
INLINE size_t factors_start(Layout layout) {
  if (layout.has_zero_points) return offsets_start(layout) + TILE_COLUMNS / 2;
  return offsets_start(layout) + (layout.has_offsets ? 2 * TILE_COLUMNS : 0);
}
INLINE size_t levels_start(Layout layout) {
  return factors_start(layout) + packed_bytes(layout.factors, factors_in(layout));
}
INLINE size_t block_bytes(Layout layout) {
  return levels_start(layout) + packed_bytes(layout.levels, layout.weights);
}

/** Where some bits of a step are: in which line, and how far up in each byte. */
typedef struct {
  size_t line, shift;
} Place;

INLINE Place low_place(Packing packing, size_t step) {
  return (Place){step * packing.low_bits / 8, step * packing.low_bits % 8};
}
INLINE Place high_place(Packing packing, size_t count, size_t step) {
  return (Place){count * packing.low_bits / 32 + step * packing.high_bits / 8,
                 step * packing.high_bits % 8};
}

/** The step that has a number, and the byte that it has there. */
INLINE size_t step_of(Packing packing, size_t index) {
  size_t parts = 8 / packing.low_bits;
  return index / (4 * parts) * parts + index % parts;
}
INLINE size_t byte_of(Packing packing, size_t index) {
  return index / (8 / packing.low_bits) % 4;
}

// native/repack.c. A source's rows are as in a GGUF file, or as quantize.c writes them.

/** Of one row's block. */
INLINE size_t source_bytes(Format format) {
  if (format >= INT4_128) return 2 + LAYOUTS[format].has_zero_points + LAYOUTS[format].weights;
  return block_bytes(LAYOUTS[format]) / TILE_COLUMNS - (format == IQ4_XS ? 2 : 0);
}

/** False if a weight would be NaN or infinite. Missing rows of the last tile become zeros. */
EXPORT bool stagecoach_tile(const uint8_t *source, Format format, uint32_t rows, uint32_t width,
                            uint8_t *tiles);
/** For the formats with blocks of levels. False as above. */
EXPORT bool stagecoach_dequantize(const uint8_t *source, Format format, uint32_t rows,
                                  uint32_t width, float *out);
/**
 * For MatMulNBits: each group's scale, levels of 4 bits if they fit or else of 8 about 128, and in
 * `others` each group's offset as a float, or each row's packed zero points.
 */
EXPORT void stagecoach_untile(const uint8_t *tiles, Format format, uint32_t rows, uint32_t width,
                              float *scales, uint8_t *levels, void *others);
/** The weights of one row of the file's matrix. */
EXPORT void read_tiled_row(const uint8_t *tiles, Format format, size_t row, size_t width,
                           float *out);
