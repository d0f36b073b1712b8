// Matrix products, norms and rounding. The cases go through every format, group size and number of
// rows.
#include <string.h>

#include "../../native/twins.h"
#include "check.h"

/** Every size of a tile and of a remainder, and both sides of a panel's limit. */
static const size_t ROWS[] = {1,  2,  3,  4, 5,  6,  7,   8,   9,   10,
                              11, 12, 13, 1, 19, 40, 129, 256, 257, 520};

/** The twin is slow, so a case with more rows has a smaller matrix. */
enum { MOST_PRODUCTS = 200000, LEAST_WEIGHTS = 3000 };

/** Often a multiple of 16 or next to one, where the kernels change paths. */
static size_t draw_size(size_t most) {
  size_t size = draw(1, most);
  if (size < 16 || one_in(2)) return size;
  return size / 16 * 16 + (one_in(2) ? 0 : draw(0, 2) - 1);
}

static uint8_t *draw_levels(size_t columns, size_t column_bytes) {
  uint8_t *bytes = allocate(columns * column_bytes);
  for (size_t column = 0; column < columns; column++) {
    uint8_t *own = bytes + column * column_bytes;
    // The lowest or highest level throughout takes the sums to their limits.
    if (one_in(4))
      memset(own, one_in(2) ? 0 : 0xff, column_bytes);
    else
      for (size_t at = 0; at < column_bytes; at++) own[at] = (uint8_t)draw(0, 255);
  }
  return bytes;
}

/** Any levels and factors, with scales of the sizes that models have. */
static const uint8_t *draw_tiles(const Linear *linear) {
  Format format = linear->format;
  Layout layout = LAYOUTS[format];
  size_t bytes = block_bytes(layout), count = matrix_bytes_of(linear) / bytes;
  uint8_t *tiles = draw_levels(count, bytes);
  for (uint8_t *block = tiles; block < tiles + count * bytes; block += bytes) {
    for (size_t at = 0; layout.has_exponents && at < TILE_COLUMNS; at++)
      block[at] = one_in(20) ? 0 : (uint8_t)draw(115, 125);
    size_t end = layout.has_zero_points ? offsets_start(layout) : factors_start(layout);
    for (size_t at = 0; !layout.has_exponents && at < end; at += 2) {
      float scale = draw_float(has_levels(format) ? 0.002f : 0.1f);
      uint16_t bits = format == BFLOAT_16 ? (uint16_t)(__builtin_bit_cast(uint32_t, scale) >> 16)
                                          : __builtin_bit_cast(uint16_t, (_Float16)scale);
      memcpy(block + at, &bits, 2);
    }
  }
  return tiles;
}

Matrix draw_matrix(const Linear *linear) {
  size_t columns = linear->columns, groups = columns * groups_of(linear);
  Matrix matrix = {.bias = one_in(2) ? draw_floats(columns, 1) : NULL};
  if (linear->format == FLOAT_32) {
    matrix.levels = (const uint8_t *)draw_floats(columns * linear->depth, 0.1f);
    return matrix;
  }
  if (is_tiled(linear->format)) {
    matrix.levels = draw_tiles(linear);
    return matrix;
  }
  float levels = (float)(1 << bits_of(linear->format)),
        *scales = draw_floats(groups, 0.2f / levels);
  // A column's scales lie next to its neighbour's, which a NaN must not reach.
  if (one_in(4)) scales[draw(0, groups - 1)] = one_in(2) ? NAN : 0;
  matrix.scales = scales;
  matrix.levels = draw_levels(columns, level_bytes_of(linear));
  if (one_in(2))
    matrix.zero_points = draw_levels(columns, zero_point_bytes_of(linear));
  else if (one_in(2))
    matrix.float_zero_points = draw_floats(groups, levels);
  return matrix;
}

static void draw_row(float *row, size_t depth) {
  enum { ZEROS, SATURATING, HUGE_VALUES, TINY_VALUES, SUBNORMAL, UNEVEN, TIES, SPOILT, KINDS = 16 };
  size_t kind = draw(0, KINDS - 1);
  float constant = draw_float(3);
  for (size_t at = 0; at < depth; at++) {
    float value = draw_float(3);
    row[at] = kind == ZEROS         ? 0
              : kind == SATURATING  ? constant
              : kind == HUGE_VALUES ? value * 1e30f
              : kind == TINY_VALUES ? value * 0x1p-101f
              : kind == SUBNORMAL   ? value * 1e-41f
              : kind == UNEVEN      ? value * (float)(1 << draw(0, 30)) * 0x1p-20f
              : kind == TIES        ? (at % 16 ? (float)draw(0, 200) - 100.5f : 127)
                                    : value;
  }
  if (kind == SPOILT) row[draw(0, depth - 1)] = one_in(2) ? NAN : one_in(2) ? INFINITY : -INFINITY;
}

static Linear draw_linear(Format format, size_t group_size, size_t rows) {
  Linear linear = {
      .format = format,
      .group_size = group_size,
      .rows = rows,
      .epsilon = 1e-5f,
      .rounds = one_in(5),
  };
  size_t weights = LEAST_WEIGHTS + MOST_PRODUCTS / linear.rows;
  // The deepest have more groups than one reading of scales holds.
  linear.columns = draw_size(least(one_in(3) ? 12 : 150, weights / 20));
  linear.depth = draw_size(least(20 * linear.group_size + CHUNK, weights / linear.columns));
  if (is_tiled(format))
    linear.depth = divide_up(linear.depth, LAYOUTS[format].weights) * LAYOUTS[format].weights;
  float *input = allocate(linear.rows * linear.depth * sizeof(float));
  for (size_t row = 0; row < linear.rows; row++) draw_row(input + row * linear.depth, linear.depth);
  linear.input = input;
  linear.weights = draw_matrix(&linear);
  if (one_in(3)) linear.norm_weight = draw_floats(linear.depth, 2);
  if (one_in(4)) linear.gate = draw_matrix(&linear);
  linear.activation = one_in(2) ? GATE_SILU : GATE_GELU;
  if (one_in(3)) linear.residual = draw_floats(linear.rows * linear.columns, 1);
  return linear;
}

/** Runs the rows in batches of up to `most_rows`, each on threads of its own. */
static float *multiply(const InstructionSet *set, const Linear *linear, size_t most_rows) {
  float *output = allocate_output(linear->rows * linear->columns);
  for (size_t row = 0; row < linear->rows;) {
    Linear batch = *linear;
    batch.rows = least(most_rows, linear->rows - row);
    batch.input += row * linear->depth;
    if (batch.residual) batch.residual += row * linear->columns;
    batch.output = output + row * linear->columns;
    Threads threads = draw_threads();
    if (!run_linear(set, &threads, &batch)) fail(set->name, "has no memory", row, false, true);
    row += batch.rows;
  }
  return output;
}

/** Exactly the twin's numbers, but for a gate's exponential. */
static void expect_twin(const InstructionSet *set, const Linear *twin, const float *found) {
  for (size_t at = 0; at < twin->rows * twin->columns; at++) {
    float wanted = twin->output[at], added = twin->residual ? twin->residual[at] : 0;
    float margin = twin->gate.levels ? 1e-5f * (fabsf(wanted) + fabsf(added)) + 1e-18f : 0;
    // That can tip the rounding to float16.
    if (margin > 0 && twin->rounds) margin += 0x1p-10f * fabsf(wanted) + 0x1p-24f;
    expect_close(set, at, found[at], wanted, margin);
  }
}

static void check_norm(Linear linear) {
  size_t count = linear.rows * linear.depth;
  float *wanted = allocate_output(count);
  for (size_t at = 0; at < count; at += linear.depth)
    plain_norm(linear.input + at, linear.norm_weight, linear.depth, linear.epsilon, wanted + at);
  for (const InstructionSet **set = sets; *set; set++) {
    Threads threads = draw_threads();
    linear.output = allocate_output(count);
    run_norm(*set, &threads, &linear);
    expect_same(*set, "differs from the twin's norm", linear.output, wanted, count);
  }
}

void check_round(size_t number) {
  // Ties, and both ends of float16's range.
  static const float EDGES[] = {2049,   2051,  0x1p-25f, 0x3p-25f, 65504,
                                -65505, 65520, INFINITY, NAN};
  size_t count = number + 1;
  DESCRIBE("Rounding of %zu values.", count);
  float *values = draw_floats(count, 100), *wanted = allocate_output(count);
  for (size_t at = 0; at < count; at++) {
    if (one_in(2)) values[at] = EDGES[draw(0, COUNT(EDGES) - 1)];
    wanted[at] = plain_round(values[at]);
  }
  for (const InstructionSet **set = sets; *set; set++) {
    float *found = allocate_output(count);
    (*set)->round(values, count, found);
    expect_same(*set, "differs from the twin", found, wanted, count);
  }
}

static void check_product(size_t number, Linear linear) {
  DESCRIBE("Product %zu: %zu rows, depth %zu, %zu columns, format %d, groups of %zu%s%s.", number,
           linear.rows, linear.depth, linear.columns, linear.format, linear.group_size,
           linear.norm_weight ? ", norm" : "", linear.gate.levels ? ", gate" : "");
  size_t count = linear.rows * linear.columns;
  linear.output = allocate_output(count);
  plain_linear(&linear);
  const float *first = multiply(sets[0], &linear, linear.rows);
  expect_twin(sets[0], &linear, first);
  add_to_digest(first, count);
  for (const InstructionSet **set = sets; *set; set++) {
    if (set != sets)
      expect_same(*set, "differs from the first set", multiply(*set, &linear, linear.rows), first,
                  count);
    size_t most_rows = draw(1, divide_up(linear.rows, 2));
    expect_same(*set, "depends on the batch", multiply(*set, &linear, most_rows), first, count);
  }
  if (linear.norm_weight) check_norm(linear);
}

void check_linear(size_t number) {
  enum { FORMATS = FLOAT_32 + 1, SIZES = 5 };
  size_t rows = ROWS[number / FORMATS / SIZES % COUNT(ROWS)];
  check_product(number,
                draw_linear(number % FORMATS, LEAST_GROUP << (number / FORMATS % SIZES), rows));
}

void check_tiled_linear(size_t number) {
  enum { FORMATS = FORMAT_COUNT - FLOAT_16 };
  Format format = FLOAT_16 + number % FORMATS;
  size_t rows = ROWS[number / FORMATS % COUNT(ROWS)];
  check_product(number, draw_linear(format, group_size_of(format), rows));
}
