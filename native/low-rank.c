// Runs a Linear that has updates. It first multiplies by their `down` matrices, and each task of
// the product then adds the rest to its own sums.
#include <stdlib.h>

#include "kernels.h"

/** A task has this many rows and RANK_STEP ranks. The next ranks find the rows in the L2 cache. */
enum { TASK_ROWS = 16 };

typedef struct {
  const InstructionSet *set;
  const Linear *linear;
  const float *x;
} Job;

static size_t tasks_of(const Update *update) {
  return divide_up(update->rows, TASK_ROWS) * (update->rank / RANK_STEP);
}

static void project(const void *data, size_t index, size_t next) {
  (void)next;
  const Job *job = data;
  const Update *update = job->linear->updates;
  while (index >= tasks_of(update)) index -= tasks_of(update++);
  size_t steps = update->rank / RANK_STEP, first = index / steps * TASK_ROWS;
  job->set->project_down(update, job->x, job->linear->depth, first,
                         least(TASK_ROWS, update->rows - first), index % steps * RANK_STEP);
}

bool run_updated_linear(const InstructionSet *set, const Threads *threads, const Linear *linear) {
  size_t floats = linear->norm_weight ? linear->rows * linear->depth : 0, tasks = 0;
  size_t normed_floats = floats;
  Update *end = linear->updates + linear->update_count;
  for (Update *update = linear->updates; update < end; update++) {
    floats += update->rows * update->rank;
    tasks += tasks_of(update);
  }
  if (tasks == 0) return run_linear(set, threads, linear);
  float *memory = malloc(floats * sizeof(float)), *inner = memory + normed_floats;
  if (!memory) return false;
  for (Update *update = linear->updates; update < end; update++) {
    update->inner = inner;
    inner += update->rows * update->rank;
  }
  if (linear->norm_weight) {
    Linear norm = *linear;
    norm.output = memory;
    run_norm(set, threads, &norm);
  }
  Job job = {set, linear, linear->norm_weight ? memory : linear->input};
  share_out(threads, tasks, project, &job);
  bool has_run = run_linear(set, threads, linear);
  free(memory);
  return has_run;
}
