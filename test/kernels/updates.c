// Products with adapters' updates, each of which covers some of the rows and some of the columns.
#include <string.h>

#include "../../native/twins.h"
#include "check.h"

static uint32_t draw_bfloat16(void) {
  return __builtin_bit_cast(uint32_t, draw_float(0.3f)) >> 16;
}

static PairLine *draw_lines(size_t count) {
  PairLine *lines = allocate(count * sizeof(PairLine));
  for (size_t line = 0; line < count; line++) {
    for (size_t at = 0; at < 16; at++) {
      lines[line][at] = draw_bfloat16();
      lines[line][at] |= draw_bfloat16() << 16;
    }
  }
  return lines;
}

static Update draw_update(const Linear *linear) {
  size_t tiles = divide_up(linear->columns, 16);
  Update update = {.is_of_gate = linear->gate.levels && one_in(2)};
  update.rank = RANK_STEP * draw(1, 3);
  update.first_row = one_in(2) ? 0 : draw(0, linear->rows - 1);
  update.rows = linear->rows - update.first_row;
  if (one_in(2)) update.rows = draw(1, update.rows);
  update.first_tile = one_in(2) ? 0 : draw(0, tiles - 1);
  update.tiles = draw(1, tiles - update.first_tile);
  update.down = draw_lines(update.rank / 2 * divide_up(linear->depth, 16));
  update.up = draw_lines(update.rank / 2 * update.tiles);
  return update;
}

static Matrix draw_base(const Linear *linear) {
  size_t bytes = matrix_bytes_of(linear);
  uint8_t *levels = allocate(bytes);
  for (size_t at = 0; at < bytes; at++) levels[at] = (uint8_t)draw(0, 255);
  Matrix matrix = {.levels = levels};
  matrix.scales = draw_floats(linear->columns * groups_of(linear), 0.01f);
  if (one_in(2)) matrix.bias = draw_floats(linear->columns, 1);
  return matrix;
}

/** Runs the rows in batches of up to `most_rows`, each with its own share of the updates. */
static float *multiply(const InstructionSet *set, const Linear *linear, size_t most_rows) {
  float *output = allocate_output(linear->rows * linear->columns);
  Update *updates = allocate(linear->update_count * sizeof(Update));
  for (size_t row = 0; row < linear->rows; row += most_rows) {
    Linear batch = *linear;
    batch.rows = least(most_rows, linear->rows - row);
    batch.input += row * linear->depth;
    batch.output = output + row * linear->columns;
    batch.updates = updates;
    batch.update_count = 0;
    for (size_t index = 0; index < linear->update_count; index++) {
      Update update = linear->updates[index];
      size_t start = update.first_row > row ? update.first_row : row;
      size_t end = least(update.first_row + update.rows, row + batch.rows);
      update.first_row = start - row;
      update.rows = end - start;
      if (start < end) updates[batch.update_count++] = update;
    }
    Threads threads = draw_threads();
    if (!run_updated_linear(set, &threads, &batch))
      fail(set->name, "has no memory", row, false, true);
  }
  return output;
}

void check_updates(size_t number) {
  static const size_t ROWS[] = {1, 2, 3, 4, 5, 8, 9, 17, 37, 270};
  Linear linear = {.format = BITS_4, .group_size = 32, .epsilon = 1e-5f};
  linear.rows = ROWS[number % COUNT(ROWS)];
  linear.depth = draw(1, linear.rows > 20 ? 40 : 150);
  linear.columns = draw(1, linear.rows > 100 ? 40 : 150);
  linear.input = draw_floats(linear.rows * linear.depth, 2);
  linear.weights = draw_base(&linear);
  if (one_in(2)) linear.norm_weight = draw_floats(linear.depth, 2);
  if (one_in(3)) linear.gate = draw_base(&linear);
  linear.update_count = draw(1, 3);
  linear.updates = allocate(linear.update_count * sizeof(Update));
  for (size_t at = 0; at < linear.update_count; at++) linear.updates[at] = draw_update(&linear);
  DESCRIBE("Updated product %zu: %zu rows, depth %zu, %zu columns, %zu updates.", number,
           linear.rows, linear.depth, linear.columns, linear.update_count);

  size_t count = linear.rows * linear.columns;
  linear.output = allocate_output(count);
  plain_linear(&linear);
  const float *first = multiply(sets[0], &linear, linear.rows);
  for (size_t at = 0; at < count; at++) {
    float wanted = linear.output[at];
    expect_close(sets[0], at, first[at], wanted,
                 linear.gate.levels ? 1e-5f * fabsf(wanted) + 1e-15f : 0);
  }
  add_to_digest(first, count);
  for (const InstructionSet **set = sets; *set; set++) {
    expect_same(*set, "differs from the first set", multiply(*set, &linear, linear.rows), first,
                count);
    size_t most_rows = draw(1, divide_up(linear.rows, 2));
    expect_same(*set, "depends on the batch", multiply(*set, &linear, most_rows), first, count);
  }
}
