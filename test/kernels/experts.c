// Mixtures of experts: every format for each of the three products, and every way into a wave.
#include "../../native/twins.h"
#include "check.h"

/** One token, a batch, a prompt, and more rows than a wave or a panel holds. */
static const size_t ROWS[] = {1, 2, 3, 9, 40, 1, 300};

/** The first of `count` matrices that follow each other. */
static Linear draw_stack(Format format, size_t depth, size_t columns, size_t count) {
  Linear linear = {.format = format, .depth = depth, .columns = columns};
  linear.group_size = format < FLOAT_32 ? LEAST_GROUP << draw(0, 4) : group_size_of(format);
  Linear all = linear;
  all.columns =
      count * (is_tiled(format) ? divide_up(columns, TILE_COLUMNS) * TILE_COLUMNS : columns);
  linear.weights = draw_matrix(&all);
  if (linear.weights.bias) linear.weights.bias = draw_floats(count * columns, 1);
  return linear;
}

/** A depth that both formats can have. */
static size_t draw_depth(Format first, Format second, size_t most) {
  size_t block = 1;
  if (LAYOUTS[first].weights > block) block = LAYOUTS[first].weights;
  if (LAYOUTS[second].weights > block) block = LAYOUTS[second].weights;
  return block * draw(1, divide_up(most, block));
}

static Experts draw_experts(size_t number) {
  size_t rows = ROWS[number % COUNT(ROWS)], count = draw(1, rows > 100 ? 3 : 9);
  // The twin is slow, so the most rows get formats with small blocks.
  size_t last = rows > 100 ? Q8_0 : FORMAT_COUNT - 1, most = rows > 9 ? 40 : 300;
  Format up = number / COUNT(ROWS) % (last + 1), down = draw(0, last);
  Format gate = one_in(2) ? up : draw(0, last);
  size_t width = draw_depth(gate, up, most), inner = draw_depth(down, down, most / 2);
  Experts experts = {
      .rows = rows,
      .count = count,
      .chosen = draw(1, least(count, rows > 9 ? 2 : 4)),
      .renormalizes = one_in(2),
      .scales = one_in(2) ? draw_floats(count, 2) : NULL,
      .gate = draw_stack(gate, width, inner, count),
      .up = draw_stack(up, width, inner, count),
      .down = draw_stack(down, inner, draw(1, 2 * most / 3), count),
  };
  float *logits = draw_floats(rows * count, one_in(4) ? 100 : 3);
  // Whole numbers make ties, and a router may have failed altogether.
  for (size_t at = 0, ties = one_in(3); ties && at < rows * count; at++)
    logits[at] = rintf(logits[at]);
  if (one_in(4)) logits[draw(0, rows * count - 1)] = one_in(2) ? INFINITY : -INFINITY;
  experts.logits = logits;
  experts.up.input = draw_floats(rows * width, 3);
  experts.up.norm_weight = one_in(2) ? draw_floats(width, 2) : NULL;
  experts.up.epsilon = 1e-5f;
  experts.up.activation = draw(0, ACTIVATION_COUNT - 1);
  experts.up.alpha = 1.702f;
  experts.up.limit = 0.5f;
  experts.down.residual = one_in(2) ? draw_floats(rows * experts.down.columns, 1) : NULL;
  experts.down.rounds = one_in(4);
  return experts;
}

/** Runs the rows in batches of up to `most_rows`, each on threads of its own. */
static float *mix(const InstructionSet *set, const Experts *experts, size_t most_rows) {
  size_t width = experts->down.columns;
  float *output = allocate_output(experts->rows * width);
  for (size_t row = 0; row < experts->rows; row += most_rows) {
    Experts batch = *experts;
    batch.rows = least(most_rows, experts->rows - row);
    batch.logits += row * experts->count;
    batch.up.input += row * experts->up.depth;
    if (batch.down.residual) batch.down.residual += row * width;
    batch.down.output = output + row * width;
    Threads threads = draw_threads();
    if (!run_experts(set, &threads, &batch)) fail(set->name, "has no memory", row, false, true);
  }
  return output;
}

/** The gate's exponential can tip one value's rounding to int8, which moves its whole row a little.
 */
static void expect_twin(const Linear *twin, size_t rows, const float *found) {
  for (size_t start = 0; start < rows * twin->columns; start += twin->columns) {
    float largest = 0;
    for (size_t at = start; at < start + twin->columns; at++)
      if (isfinite(twin->output[at])) largest = fmaxf(largest, fabsf(twin->output[at]));
    for (size_t at = start; at < start + twin->columns; at++)
      expect_close(sets[0], at, found[at], twin->output[at], 0.01f * largest + 1e-4f);
  }
}

void check_experts(size_t number) {
  Experts experts = draw_experts(number);
  DESCRIBE("Experts %zu: %zu rows, %zu of %zu, formats %d, %d and %d, sizes %zu, %zu and %zu.",
           number, experts.rows, experts.chosen, experts.count, experts.gate.format,
           experts.up.format, experts.down.format, experts.up.depth, experts.down.depth,
           experts.down.columns);
  size_t count = experts.rows * experts.down.columns;
  experts.down.output = allocate_output(count);
  plain_experts(&experts);
  const float *first = mix(sets[0], &experts, experts.rows);
  expect_twin(&experts.down, experts.rows, first);
  add_to_digest(first, count);
  for (const InstructionSet **set = sets; *set; set++) {
    if (set != sets)
      expect_same(*set, "differs from the first set", mix(*set, &experts, experts.rows), first,
                  count);
    size_t most_rows = draw(1, divide_up(experts.rows, 2));
    expect_same(*set, "depends on the batch", mix(*set, &experts, most_rows), first, count);
  }
  // Whatever the router gives, only experts that exist are read.
  ((float *)experts.logits)[draw(0, experts.rows * experts.count - 1)] = NAN;
  mix(sets[0], &experts, experts.rows);
}
