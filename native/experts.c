// Routes rows to their experts, sorts them by expert, and divides the products into tasks.
//
// The experts are taken in their order, in waves of a few hundred rows, so that what passes between
// the products stays in the cache. One token is one wave, and the threads then meet only twice.
#include "experts.h"

#include <stdlib.h>

enum {
  /** A wave has this many rows for each thread, within these limits. */
  THREAD_ROWS = 64,
  LEAST_WAVE = PANEL_ROWS,
  MOST_WAVE = 4 * PANEL_ROWS,
  /** Working on fewer values than this takes less time than calling another thread. */
  TASK_VALUES = 32768,
};

/** One row's use of one expert. */
typedef struct {
  uint32_t row, expert;
  float share;
} Pick;

/** Some of a wave's picks that have the same expert. They are the rows of its products. */
typedef struct {
  size_t expert, first, rows;
} Group;

/** The input of one of the three products: `row_bytes` for each pick of the wave, group by group.
 */
typedef struct {
  uint8_t *memory;
  size_t row_bytes;
  /** For gate and up: all rows, which are rounded only once. */
  Activations all;
} Operand;

typedef struct {
  const InstructionSet *set;
  const Threads *threads;
  const Experts *experts;
  /** `[rows][chosen]`. */
  Pick *picks;
  /** Whether gate and up round their input alike, and so share it. */
  bool is_alike;
  Operand gate, up, down;
  /** The wave. */
  const Pick *wave;
  size_t wave_rows, group_count;
  Group *groups;
  /** For each of its picks, what the down product reads, and what it writes. */
  float *gated, *results;
} Job;

// Work that is light, and so is shared out only when there is much of it

typedef void Work(const Job *job, size_t first, size_t end);

typedef struct {
  const Job *job;
  Work *work;
  size_t count, size;
} Slices;

static void do_slice(const void *data, size_t index, size_t next) {
  (void)next;
  const Slices *slices = data;
  slices->work(slices->job, index * slices->size, least((index + 1) * slices->size, slices->count));
}

static void in_slices(const Job *job, Work *work, size_t count, size_t values_of_each) {
  Slices slices = {job, work, count, divide_up(TASK_VALUES, values_of_each)};
  share_out(job->threads, divide_up(count, slices.size), do_slice, &slices);
}

// Routing

/** e to a power of at most 0. The systems' own functions differ in their last bits. */
static float decay(float exponent) {
  if (!(exponent <= 0)) return __builtin_nanf("");
  if (exponent < -80) return 0;
  int64_t twos = (int64_t)(exponent * 1.4426950408889634 - 0.5);
  double rest = exponent - (double)twos * 0.6931471805599453, series = 1;
#pragma clang loop unroll(full)
  for (int term = 8; term > 0; term--) series = 1 + series * rest * (1.0 / term);
  return (float)(series * __builtin_bit_cast(double, (uint64_t)(twos + 1023) << 52));
}

static void route(const Experts *experts, size_t row, Pick *picks) {
  const float *logits = experts->logits + row * experts->count;
  size_t chosen = experts->chosen;
  for (size_t expert = 0; expert < experts->count; expert++) {
    size_t place = least(expert, chosen);
    for (; place > 0 && logits[expert] > picks[place - 1].share; place--)
      if (place < chosen) picks[place] = picks[place - 1];
    if (place < chosen) picks[place] = (Pick){(uint32_t)row, (uint32_t)expert, logits[expert]};
  }
  float best = picks[0].share, total = 0;
  for (size_t at = 0; at < (experts->renormalizes ? chosen : experts->count); at++)
    total += decay((experts->renormalizes ? picks[at].share : logits[at]) - best);
  for (Pick *pick = picks; pick < picks + chosen; pick++) {
    pick->share = decay(pick->share - best) / total;
    if (experts->scales) pick->share *= experts->scales[pick->expert];
  }
}

/** A product of all rows with the layer's input. */
static Linear with_input(const Experts *experts, const Linear *product) {
  Linear linear = *product;
  linear.rows = experts->rows;
  linear.input = experts->up.input;
  linear.norm_weight = experts->up.norm_weight;
  linear.epsilon = experts->up.epsilon;
  return linear;
}

static void start_rows(const Job *job, size_t first, size_t end) {
  const Experts *experts = job->experts;
  Linear gate = with_input(experts, &experts->gate), up = with_input(experts, &experts->up);
  size_t width = experts->down.columns;
  for (size_t row = first; row < end; row++) {
    route(experts, row, job->picks + row * experts->chosen);
    job->set->prepare_row(&up, &job->up.all, row);
    if (!job->is_alike) job->set->prepare_row(&gate, &job->gate.all, row);
    __builtin_memset(experts->down.output + row * width, 0, width * sizeof(float));
  }
}

/** Afterwards `ends` says where each expert's picks end. */
static void sort_by_expert(const Job *job, Pick *sorted, size_t *ends) {
  const Experts *experts = job->experts;
  size_t count = experts->rows * experts->chosen;
  __builtin_memset(ends, 0, (experts->count + 1) * sizeof *ends);
  for (size_t at = 0; at < count; at++) ends[job->picks[at].expert + 1]++;
  for (size_t expert = 0; expert < experts->count; expert++) ends[expert + 1] += ends[expert];
  for (size_t at = 0; at < count; at++) sorted[ends[job->picks[at].expert]++] = job->picks[at];
}

// A wave

static Linear linear_of(const Linear *first, const Group *group) {
  Linear linear = of_expert(first, group->expert);
  linear.rows = group->rows;
  return linear;
}

static Activations own_input(const Operand *operand, const Linear *linear, const Group *group) {
  return activations_in(linear, operand->memory + group->first * operand->row_bytes);
}

/** An expert that all rows chose reads them where they are. So one token copies nothing. */
static bool has_all_rows(const Job *job, const Group *group) {
  return group->rows == job->experts->rows;
}

static void gather_rows(const Job *job, const Operand *operand, const Linear *first,
                        const Group *group) {
  Linear linear = linear_of(first, group);
  const Activations own = own_input(operand, &linear, group), all = operand->all;
  const size_t rows = group->rows, all_rows = job->experts->rows, depth = linear.depth;
  const size_t chunks = divide_up(depth, CHUNK), groups = groups_of(&linear);
  for (size_t row = 0; row < rows; row++) {
    size_t from = job->wave[group->first + row].row;
    if (!has_levels(linear.format)) {
      __builtin_memcpy(own.floats + row * depth, all.floats + from * depth, depth * sizeof(float));
      continue;
    }
    for (size_t chunk = 0; chunk < chunks; chunk++)
      __builtin_memcpy(own.levels + (chunk * rows + row) * CHUNK,
                       all.levels + (chunk * all_rows + from) * CHUNK, CHUNK);
    for (size_t at = 0; at < groups; at++)
      own.groups[at * rows + row] = all.groups[at * all_rows + from];
  }
}

static void gather(const Job *job, size_t first, size_t end) {
  for (const Group *group = job->groups + first; group < job->groups + end; group++) {
    if (has_all_rows(job, group)) continue;
    gather_rows(job, &job->up, &job->experts->up, group);
    if (!job->is_alike) gather_rows(job, &job->gate, &job->experts->gate, group);
  }
}

/** One task's columns of one expert's product. */
typedef struct {
  const Group *group;
  Linear linear;
  size_t first, count;
} Panel;

static size_t panels_of(const Linear *linear) {
  return divide_up(linear->columns, PANEL_COLUMNS);
}

static Panel panel_at(const Job *job, const Linear *first, size_t index) {
  const Group *group = job->groups + index / panels_of(first);
  size_t column = index % panels_of(first) * PANEL_COLUMNS;
  return (Panel){group, linear_of(first, group), column,
                 least(PANEL_COLUMNS, first->columns - column)};
}

static Product product_of(const Panel *own, const Activations *input, const Panel *next) {
  return (Product){
      .linear = &own->linear,
      .activations = input,
      .rows = own->linear.rows,
      .columns = {&own->linear.weights, own->first, own->count},
      .next = {&next->linear.weights, next->first, next->count},
  };
}

static Activations input_of(const Job *job, const Operand *operand, const Panel *panel) {
  return has_all_rows(job, panel->group) ? operand->all
                                         : own_input(operand, &panel->linear, panel->group);
}

static void multiply_up(const void *data, size_t index, size_t next) {
  const Job *job = data;
  const Experts *experts = job->experts;
  _Alignas(64) Sums sums[PANEL_ROWS], gate_sums[PANEL_ROWS];
  Panel gate = panel_at(job, &experts->gate, index), up = panel_at(job, &experts->up, index);
  Panel later = panel_at(job, &experts->gate, next);
  Activations input = input_of(job, &job->gate, &gate);
  Product product = product_of(&gate, &input, &up);
  job->set->multiply(&product, gate_sums);
  input = input_of(job, &job->up, &up);
  product = product_of(&up, &input, &later);
  job->set->multiply(&product, sums);
  up.linear.gate = gate.linear.weights;
  up.linear.output = job->gated + up.group->first * up.linear.columns;
  job->set->finish(&product, sums, gate_sums);
}

static void round_gated(const Job *job, size_t first, size_t end) {
  for (const Group *group = job->groups + first; group < job->groups + end; group++) {
    Linear down = linear_of(&job->experts->down, group);
    Activations own = own_input(&job->down, &down, group);
    down.input = job->gated + group->first * down.depth;
    for (size_t row = 0; row < group->rows; row++) job->set->prepare_row(&down, &own, row);
  }
}

static void multiply_down(const void *data, size_t index, size_t next) {
  const Job *job = data;
  _Alignas(64) Sums sums[PANEL_ROWS];
  Panel down = panel_at(job, &job->experts->down, index);
  Panel later = panel_at(job, &job->experts->down, next);
  Activations input = own_input(&job->down, &down.linear, down.group);
  Product product = product_of(&down, &input, &later);
  job->set->multiply(&product, sums);
  down.linear.output = job->results + down.group->first * down.linear.columns;
  down.linear.residual = NULL;
  down.linear.rounds = false;
  job->set->finish(&product, sums, NULL);
}

/** A row adds its experts up in their order, however they fall into waves. */
static void add_results(const Job *job, size_t first_panel, size_t end_panel) {
  size_t width = job->experts->down.columns, end = least(end_panel * PANEL_COLUMNS, width);
  for (size_t at = 0; at < job->wave_rows; at++) {
    Pick pick = job->wave[at];
    float *restrict sums = job->experts->down.output + pick.row * width;
    const float *restrict result = job->results + at * width;
    for (size_t column = first_panel * PANEL_COLUMNS; column < end; column++)
      sums[column] += pick.share * result[column];
  }
}

static void run_wave(const Job *job) {
  const Linear *up = &job->experts->up, *down = &job->experts->down;
  size_t groups = job->group_count, group_rows = divide_up(job->wave_rows, groups);
  in_slices(job, gather, groups, group_rows * up->depth);
  share_out(job->threads, groups * panels_of(up), multiply_up, job);
  in_slices(job, round_gated, groups, group_rows * down->depth);
  share_out(job->threads, groups * panels_of(down), multiply_down, job);
  in_slices(job, add_results, panels_of(down), job->wave_rows * PANEL_COLUMNS / 4);
}

/** Makes the next wave of the picks from `start` on. An expert is cut only at a panel's size. */
static void fill_wave(Job *job, const Pick *sorted, const size_t *ends, size_t start, size_t room) {
  size_t count = job->experts->rows * job->experts->chosen;
  job->wave = sorted + start;
  job->wave_rows = job->group_count = 0;
  for (size_t at = start; at < count; at = start + job->wave_rows) {
    size_t expert = sorted[at].expert, rows = least(ends[expert] - at, PANEL_ROWS);
    if (job->wave_rows + rows > room) return;
    job->groups[job->group_count++] = (Group){expert, job->wave_rows, rows};
    job->wave_rows += rows;
  }
}

static void finish_rows(const Job *job, size_t first, size_t end) {
  const Linear *down = &job->experts->down;
  size_t start = first * down->columns, count = (end - first) * down->columns;
  float *output = down->output + start;
  for (size_t at = 0; down->residual && at < count; at++) output[at] += down->residual[start + at];
  if (down->rounds) job->set->round(output, count, output);
}

// Memory

/** Hands out parts of one allocation. Without `memory`, it only adds their sizes up. */
typedef struct {
  uintptr_t memory;
  size_t bytes;
} Arena;

static void *take(Arena *arena, size_t bytes) {
  uintptr_t start = arena->memory + arena->bytes;
  arena->bytes += divide_up(bytes, 64) * 64;
  return (void *)start;
}

static Operand take_operand(Arena *arena, const Linear *product, size_t room, size_t all_rows) {
  Linear all = *product;
  all.rows = all_rows;
  size_t row_bytes = activation_bytes_of(product);
  uint8_t *own = take(arena, room * row_bytes), *shared = take(arena, all_rows * row_bytes);
  return (Operand){own, row_bytes, arena->memory ? activations_in(&all, shared) : (Activations){}};
}

static void lay_out(Job *job, Arena *arena, size_t room, Pick **sorted, size_t **ends) {
  const Experts *experts = job->experts;
  size_t rows = experts->rows, pick_bytes = rows * experts->chosen * sizeof(Pick);
  job->picks = take(arena, pick_bytes);
  *sorted = take(arena, pick_bytes);
  *ends = take(arena, (experts->count + 1) * sizeof(size_t));
  job->groups = take(arena, room * sizeof(Group));
  job->up = take_operand(arena, &experts->up, room, rows);
  job->gate = job->is_alike ? job->up : take_operand(arena, &experts->gate, room, rows);
  job->down = take_operand(arena, &experts->down, room, 0);
  job->gated = take(arena, room * experts->up.columns * sizeof(float));
  job->results = take(arena, room * experts->down.columns * sizeof(float));
}

bool run_experts(const InstructionSet *set, const Threads *threads, const Experts *experts) {
  size_t count = experts->rows * experts->chosen, *ends;
  if (count == 0) return true;
  size_t wanted = least(THREAD_ROWS * threads->count, MOST_WAVE);
  size_t room = least(wanted < LEAST_WAVE ? LEAST_WAVE : wanted, count);
  Job job = {
      .set = set,
      .threads = threads,
      .experts = experts,
      .is_alike = experts->gate.format == experts->up.format &&
                  experts->gate.group_size == experts->up.group_size,
  };
  Pick *sorted;
  Arena arena = {0};
  lay_out(&job, &arena, room, &sorted, &ends);
  void *memory = malloc(arena.bytes + 64);
  if (!memory) return false;
  arena = (Arena){divide_up((uintptr_t)memory, 64) * 64, 0};
  lay_out(&job, &arena, room, &sorted, &ends);

  in_slices(&job, start_rows, experts->rows, 4 * experts->up.depth);
  sort_by_expert(&job, sorted, ends);
  for (size_t start = 0; start < count; start += job.wave_rows) {
    fill_wave(&job, sorted, ends, start, room);
    run_wave(&job);
  }
  in_slices(&job, finish_rows, experts->rows, experts->down.columns);
  free(memory);
  return true;
}
