// The import's conversion. A model's id is the hash of its weights, so the digest matters most
// here.
#include <math.h>

#include "check.h"

void stagecoach_measure(const void *source, int type, uint32_t rows, uint32_t columns,
                        float *shares, float *sums, float *peaks);
bool stagecoach_convert(const void *source, int type, uint32_t rows, uint32_t columns,
                        const float *column_factors, const float *row_factors,
                        const float *importance, uint32_t bits, uint32_t group_size, uint8_t *data,
                        float *scales, uint8_t *zero_points);
bool stagecoach_round(const void *source, int type, uint32_t rows, uint32_t columns,
                      const float *column_factors, const float *row_factors,
                      const float *importance, uint32_t bits, uint32_t group_size, uint8_t *blocks);

/** Rounds the weights to the type, and returns them as a checkpoint has them. */
static const void *as_source(float *weights, size_t count, int type) {
  if (type == FLOAT_32) return weights;
  uint16_t *halves = allocate(count * sizeof *halves);
  for (size_t at = 0; at < count; at++) {
    if (type == FLOAT_16) {
      halves[at] = __builtin_bit_cast(uint16_t, (_Float16)weights[at]);
      weights[at] = (_Float16)weights[at];
    } else {
      halves[at] = __builtin_bit_cast(uint32_t, weights[at]) >> 16;
      weights[at] = __builtin_bit_cast(float, (uint32_t)halves[at] << 16);
    }
  }
  return halves;
}

static float *draw_factors(size_t count) {
  float *factors = draw_floats(count, 0.5f);
  for (size_t at = 0; at < count; at++) factors[at] += 1;
  return factors;
}

static int level_at(const uint8_t *packed, size_t index, size_t bits) {
  return bits == 8 ? packed[index] : packed[index / 2] >> index % 2 * 4 & 15;
}

void check_quantize(size_t number) {
  static const size_t BITS[] = {4, 8, 32};
  static const float SIZES[] = {1, 0.02f, 6e4f, 1e-6f, 0};
  int type = FLOAT_32 + number % 3;
  size_t bits = BITS[number / 3 % 3], group_size = 16 << draw(0, 4);
  size_t rows = draw(1, 5), columns = draw(1, 700), groups = divide_up(columns, group_size);
  float size = SIZES[number / 9 % COUNT(SIZES)], *weights = draw_floats(rows * columns, size);
  const void *source = as_source(weights, rows * columns, type);
  DESCRIBE("Conversion %zu: %zu by %zu of type %d, to %zu bits in groups of %zu.", number, rows,
           columns, type, bits, group_size);

  float *measures[3];
  for (size_t at = 0; at < 3; at++) measures[at] = allocate(columns * sizeof(float));
  stagecoach_measure(source, type, rows, columns, measures[0], measures[1], measures[2]);
  for (size_t at = 0; at < 3; at++) add_to_digest(measures[at], columns);

  const float *across = draw_factors(columns), *down = draw_factors(rows);
  size_t row_bytes = (bits == 32 ? columns : groups * group_size) * bits / 8;
  uint8_t *data = allocate(rows * row_bytes), *zero_points = allocate(rows * divide_up(groups, 2));
  float *scales = allocate(rows * groups * sizeof(float));
  if (!stagecoach_convert(source, type, rows, columns, across, down, draw_factors(columns), bits,
                          group_size, data, scales, zero_points))
    fail("stagecoach_convert", "refuses finite weights", 0, false, true);
  for (size_t at = 0; at < rows * columns; at++) {
    size_t row = at / columns, column = at % columns, group = column / group_size;
    int zero = bits == 4 ? level_at(zero_points + row * divide_up(groups, 2), group, 4) : 128;
    float scale = scales[row * groups + group], wanted = weights[at] * across[column] / down[row];
    float found = bits == 32 ? ((const float *)data)[at]
                             : scale * (level_at(data + row * row_bytes, column, bits) - zero);
    // A group's extremes may be clipped. The factors make a weight three times as large at most.
    float step = 6 * size / (bits == 32 ? 1e6f : (float)(1 << bits));
    if (!(fabsf(found - wanted) <= 2 * step))
      fail("stagecoach_convert", "rounds too far", at, found, wanted);
    add_to_digest(&found, 1);
  }
  if (bits == 32 || columns < group_size) return;

  // The first row's whole groups, as blocks for tiles.
  bits = bits == 8 ? 6 : 4;
  columns -= columns % group_size;
  size_t start = bits == 4 ? 3 : 2, block_bytes = start + group_size;
  uint8_t *blocks = allocate(columns / group_size * block_bytes);
  if (!stagecoach_round(source, type, 1, columns, across, down, draw_factors(columns), bits,
                        group_size, blocks))
    fail("stagecoach_round", "refuses finite weights", 0, false, true);
  for (size_t at = 0; at < columns; at++) {
    const uint8_t *block = blocks + at / group_size * block_bytes;
    float scale = __builtin_bit_cast(_Float16, (uint16_t)(block[0] | block[1] << 8));
    float found = scale * (block[start + at % group_size] - (bits == 4 ? block[2] : 32));
    float wanted = weights[at] * across[at] / down[0];
    // The smallest scales are whole multiples of 2 ^ -24.
    if (!(fabsf(found - wanted) <= 12 * size / (float)(1 << bits) + 0x1p-20f))
      fail("stagecoach_round", "rounds too far", at, found, wanted);
    add_to_digest(&found, 1);
  }
}
