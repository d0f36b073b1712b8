// The table of weight formats. A new format needs a function that fills a panel. It may add one for
// few rows, which is faster there.
#pragma once

#include "few-rows.h"
#include "many-rows.h"
#include "one-row.h"
#include "tiled.h"

static void unpack_2_bits(const Product *product, size_t start, Panel *panel) {
  unpack_panel(product, 2, start, panel);
}

static void unpack_4_bits(const Product *product, size_t start, Panel *panel) {
  unpack_panel(product, 4, start, panel);
}

static void unpack_8_bits(const Product *product, size_t start, Panel *panel) {
  unpack_panel(product, 8, start, panel);
}

INLINE void few_of(const Product *product, size_t bits, Sums *out) {
#ifdef HAS_ONE_ROW
  if (product->linear->rows == 1) return multiply_one(product, bits, out);
#endif
  multiply_any_few(product, bits, out);
}

static void few_of_4_bits(const Product *product, Sums *out) {
  few_of(product, 4, out);
}

static void few_of_8_bits(const Product *product, Sums *out) {
  few_of(product, 8, out);
}

/** For the small matrices that a quantised model keeps exact. */
static void multiply_floats(const Product *product, Sums *out) {
  enum { ROWS = LANES / 4 };
  size_t depth = product->linear->depth;
  const float *matrix = (const float *)product->columns.matrix->levels;
  for (size_t first = 0; first < product->rows; first += ROWS) {
    for (size_t column = 0; column < product->columns.count; column++) {
      const float *weights = matrix + (product->columns.first + column) * depth;
      Floats16 sums[ROWS] = {0};
      for (size_t at = 0; at < depth; at += 16) {
        Floats16 some = load_some(weights + at, depth - at);
        UNROLL for (size_t row = 0; row < ROWS; row++) {
          size_t own = product->first_row + least(first + row, product->rows - 1);
          const float *x = product->activations->floats + own * depth;
          sums[row] = FMA(load_some(x + at, depth - at), some, sums[row]);
        }
      }
      UNROLL for (size_t row = 0; row < ROWS; row++)
          out[least(first + row, product->rows - 1)][column] = sum_of(sums[row]);
    }
  }
}

static void multiply_float16(const Product *product, Sums *out) {
  multiply_halves(product, FLOAT_16, out);
}

static void multiply_bfloat16(const Product *product, Sums *out) {
  multiply_halves(product, BFLOAT_16, out);
}

#define TILED_KERNELS(format) \
  static void unpack_##format(const Product *product, size_t start, Panel *panel) { \
    unpack_tiles(product, format, start, panel); \
  } \
  static void few_of_##format(const Product *product, Sums *out) { \
    multiply_any_tiles(product, format, out); \
  }
BLOCK_FORMATS(TILED_KERNELS)

#define TILED_ROW(format) [format] = {unpack_##format, few_of_##format, FEW_ROWS, 0},

static const struct {
  UnpackPanel *unpack;
  /** Multiplies without a panel: up to this many rows, in groups of at least this size. */
  void (*multiply)(const Product *product, Sums *out);
  size_t most_rows, least_group;
} FORMATS[FORMAT_COUNT] = {
    [BITS_2] = {unpack_2_bits, NULL, 0, 0},
    [BITS_4] = {unpack_4_bits, few_of_4_bits, FEW_ROWS, 8 * RUN_WORDS},
    [BITS_8] = {unpack_8_bits, few_of_8_bits, FEW_ROWS, 4 * RUN_WORDS},
    [FLOAT_32] = {NULL, multiply_floats, PANEL_ROWS, 0},
    [FLOAT_16] = {NULL, multiply_float16, PANEL_ROWS, 0},
    [BFLOAT_16] = {NULL, multiply_bfloat16, PANEL_ROWS, 0},
    BLOCK_FORMATS(TILED_ROW) //
};

static void multiply(const Product *product, Sums *out) {
  const Linear *linear = product->linear;
  __auto_type format = &FORMATS[linear->format];
  if (product->rows <= format->most_rows && linear->group_size >= format->least_group)
    format->multiply(product, out);
  else
    multiply_many(product, format->unpack, out);
}
