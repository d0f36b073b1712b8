// Divides a matrix product into tasks.
#include <stdlib.h>

#include "kernels.h"

enum {
  /** With fewer tasks than this for each, some threads would wait long for the last one. */
  TASKS_OF_THREAD = 6,
  LEAST_COLUMNS = TILE_COLUMNS,
  /** Preparing fewer values than this takes less time than calling another thread. */
  TASK_VALUES = 8192,
  /** With fewer rows than this, unpacking a panel would take a large share of a task's time. */
  LEAST_PANEL_ROWS = 64,
};

typedef struct {
  const InstructionSet *set;
  const Linear *linear;
  Activations activations;
  /** The size of a task, and how many tasks lie side by side. */
  size_t rows, columns, across;
} Job;

static void prepare_rows(const void *data, size_t index, size_t next) {
  (void)next;
  const Job *job = data;
  size_t end = least((index + 1) * job->rows, job->linear->rows);
  for (size_t row = index * job->rows; row < end; row++)
    job->set->prepare_row(job->linear, &job->activations, row);
}

static void for_rows(const Threads *threads, Task *task, Job *job) {
  job->rows = divide_up(TASK_VALUES, job->linear->depth);
  share_out(threads, divide_up(job->linear->rows, job->rows), task, job);
}

static Columns columns_of(const Job *job, const Matrix *matrix, size_t index) {
  size_t first = index % job->across * job->columns;
  return (Columns){matrix, first, least(job->columns, job->linear->columns - first)};
}

static void multiply(const void *data, size_t index, size_t next) {
  const Job *job = data;
  const Linear *linear = job->linear;
  bool is_gated = linear->gate.levels;
  _Alignas(64) Sums sums[PANEL_ROWS], gate_sums[PANEL_ROWS];
  size_t first_row = index / job->across * job->rows;
  Product product = {
      .linear = linear,
      .activations = &job->activations,
      .first_row = first_row,
      .rows = least(job->rows, linear->rows - first_row),
  };
  Columns own = columns_of(job, &linear->weights, index);
  if (is_gated) {
    product.columns = columns_of(job, &linear->gate, index);
    product.next = own;
    job->set->multiply(&product, gate_sums);
    if (linear->update_count) job->set->add_updates(&product, gate_sums);
  }
  product.columns = own;
  product.next = columns_of(job, is_gated ? &linear->gate : &linear->weights, next);
  job->set->multiply(&product, sums);
  if (linear->update_count) job->set->add_updates(&product, sums);
  job->set->finish(&product, sums, is_gated ? gate_sums : NULL);
}

bool run_linear(const InstructionSet *set, const Threads *threads, const Linear *linear) {
  size_t rows = linear->rows;
  if (rows == 0) return true;
  void *memory = malloc(rows * activation_bytes_of(linear));
  if (!memory) return false;
  Job job = {
      .set = set,
      .linear = linear,
      .activations = activations_in(linear, memory),
  };
  for_rows(threads, prepare_rows, &job);

  // Large tasks are faster, but a narrow matrix has too few of them to keep many threads busy.
  size_t wanted = TASKS_OF_THREAD * threads->count, down = divide_up(rows, PANEL_ROWS);
  job.columns = PANEL_COLUMNS;
  while (rows <= set->few_rows && job.columns > LEAST_COLUMNS &&
         linear->columns < wanted * job.columns)
    job.columns /= 2;
  job.across = divide_up(linear->columns, job.columns);
  while (down * job.across < wanted && rows / (2 * down) >= LEAST_PANEL_ROWS) down *= 2;
  job.rows = divide_up(rows, down);
  share_out(threads, divide_up(rows, job.rows) * job.across, multiply, &job);
  free(memory);
  return true;
}

static void normalize_rows(const void *data, size_t index, size_t next) {
  (void)next;
  const Job *job = data;
  const Linear *linear = job->linear;
  size_t width = linear->depth, end = least((index + 1) * job->rows, linear->rows);
  for (size_t row = index * job->rows; row < end; row++)
    job->set->normalize(linear->input + row * width, linear->norm_weight, width, linear->epsilon,
                        linear->output + row * width);
}

/** Writes `x` itself to the output. */
void run_norm(const InstructionSet *set, const Threads *threads, const Linear *linear) {
  for_rows(threads, normalize_rows, &(Job){.set = set, .linear = linear});
}
