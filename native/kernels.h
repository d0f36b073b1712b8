// What the kernels compute, and on what data. twins.h says the same in plain loops.
//
// Every instruction set and every path does the same arithmetic in the same order. So a row's
// result depends neither on the other rows, nor on the threads, nor on the processor.
#pragma once

#include "tiles.h"

INLINE size_t least(size_t a, size_t b) {
  return a < b ? a : b;
}
INLINE size_t divide_up(size_t a, size_t b) {
  return (a + b - 1) / b;
}

// Threads

typedef struct Threads {
  /** How many there are, at most. */
  size_t count;
  /** Calls `work` up to `count` times, side by side, and returns when all the calls have. */
  void (*run)(const struct Threads *threads, size_t count, void (*work)(void *, size_t),
              void *data);
  const void *context;
} Threads;

/** `next` is the task that this thread will probably do next, so that it can prefetch for it. */
typedef void Task(const void *job, size_t index, size_t next);

/** Does the tasks from 0 up to `count`, each once. */
EXPORT void share_out(const Threads *threads, size_t count, Task *task, const void *job);

// Matrix products

#include "low-rank.h"

/** Of a float, or of a level as products multiply it. */
INLINE size_t bits_of(Format format) {
  if (!has_levels(format)) return format == FLOAT_32 ? 32 : 16;
  if (!is_tiled(format)) return (size_t)2 << format;
  Packing levels = LAYOUTS[format].levels;
  return !LAYOUTS[format].table ? levels.low_bits + levels.high_bits : levels.zero == 128 ? 8 : 5;
}

/** A weight is `scale * (level - zero point)`. A group of a column shares those two. */
typedef struct {
  /** `[columns][groups][group_size]` levels, from each byte's low bits up. Or float32 weights;
      or tiles, which hold all but the bias. */
  const uint8_t *levels;
  /** `[columns][groups]`. */
  const float *scales;
  /** Packed like levels, with each column filled up to a whole byte. Or as floats. Without either,
      the zero point is the middle level. */
  const uint8_t *zero_points;
  const float *float_zero_points;
  /** `[columns]`, or null. */
  const float *bias;
} Matrix;

enum {
  /** A group's size is a power of two in this range. */
  LEAST_GROUP = 16,
  MOST_GROUP = 256,
  /** A product goes through the depth in chunks, so that a chunk's weights stay in the L1 cache. */
  CHUNK = MOST_GROUP,
  /** The most columns and rows of one task. */
  PANEL_COLUMNS = 64,
  PANEL_ROWS = 256,
};

/** What a gate's values go through. The GELU is the one with tanh. */
typedef enum { GATE_SILU, GATE_GELU, GATE_CLAMPED, ACTIVATION_COUNT } Activation;

/** `output = activation(x * gate) * (x * weights) + residual`, where `x` is the input's RMS norm.
 */
typedef struct {
  size_t rows, depth, columns;
  /** Both matrices have this format and group size. */
  Format format;
  size_t group_size;
  const float *input;
  /** `[depth]`. Without it, `x` is the input itself. */
  const float *norm_weight;
  float epsilon;
  Matrix weights;
  /** There is no gate if its `levels` are null. */
  Matrix gate;
  Activation activation;
  /** With GATE_CLAMPED, a gate `g` is cut off above `limit` and becomes `g * sigmoid(alpha * g)`.
     The other product is cut off at `limit` on both sides, and 1 is added to it. */
  float alpha, limit;
  /** `[rows][columns]`, or null. */
  const float *residual;
  /** Whether the output is then rounded to float16, but for the values that are too large for that.
   */
  bool rounds;
  float *output;
  /** What adapters add to the sums of either matrix, before its bias. */
  Update *updates;
  size_t update_count;
} Linear;

INLINE size_t groups_of(const Linear *linear) {
  return divide_up(linear->depth, linear->group_size);
}

/** Without tiles: the bytes of one column's levels, and of its packed zero points. */
INLINE size_t level_bytes_of(const Linear *linear) {
  size_t bits = bits_of(linear->format);
  return (bits == 32 ? linear->depth : groups_of(linear) * linear->group_size) * bits / 8;
}
INLINE size_t zero_point_bytes_of(const Linear *linear) {
  return divide_up(groups_of(linear) * bits_of(linear->format), 8);
}

/** The bytes that some columns have of a matrix's `levels`. A tile counts whole. */
INLINE size_t column_bytes_of(const Linear *linear, size_t columns) {
  const Layout *layout = &LAYOUTS[linear->format];
  if (!is_tiled(linear->format)) return columns * level_bytes_of(linear);
  return divide_up(columns, TILE_COLUMNS) * (linear->depth / layout->weights) *
         block_bytes(*layout);
}
INLINE size_t matrix_bytes_of(const Linear *linear) {
  return column_bytes_of(linear, linear->columns);
}

/** The `group_size` of a format that leaves no choice. Floats have no groups, so any will do. */
INLINE size_t group_size_of(Format format) {
  return has_levels(format) ? LAYOUTS[format].group_size : LEAST_GROUP;
}

/** One group of one row of `x`, rounded to int8. */
typedef struct {
  float scale;
  /** The sum of its levels. */
  float sum;
  /** Where its dot products start, to count the weights' levels from the middle one. */
  int32_t start;
} RoundedGroup;

/** `x`, as the products read it. */
typedef struct {
  /** `[chunks][rows][CHUNK]`, in the order in which the format's levels are unpacked. */
  int8_t *levels;
  /** `[groups][rows]`. */
  RoundedGroup *groups;
  /** `[rows][depth]`. With weights that are floats, this takes the place of the other two. */
  float *floats;
} Activations;

/** What one row takes of them. */
INLINE size_t activation_bytes_of(const Linear *linear) {
  if (!has_levels(linear->format)) return linear->depth * sizeof(float);
  return divide_up(linear->depth, CHUNK) * CHUNK + groups_of(linear) * sizeof(RoundedGroup);
}

/** `memory` has room for the product's rows. */
INLINE Activations activations_in(const Linear *linear, void *memory) {
  size_t level_bytes = has_levels(linear->format) ? divide_up(linear->depth, CHUNK) * CHUNK : 0;
  int8_t *levels = memory;
  return (Activations){levels, (RoundedGroup *)(levels + linear->rows * level_bytes), memory};
}

/** Some neighbouring columns of a matrix. With tiles, they start at a tile's first. */
typedef struct {
  const Matrix *matrix;
  size_t first, count;
} Columns;

/** One task's part of a product. */
typedef struct {
  const Linear *linear;
  const Activations *activations;
  size_t first_row, rows;
  Columns columns;
  /** The columns that this thread will multiply by next. */
  Columns next;
} Product;

typedef float Sums[PANEL_COLUMNS];

// Attention

enum { PAGE_TOKENS = 64, MOST_HEAD_SIZE = 512 };

/** The numbers at the start of each sequence's row of the page table. Its pages follow them. */
enum { TABLE_POSITION, TABLE_LENGTH, TABLE_PAGES };

/** Adds some tokens of some sequences to a cache, and has each attend to itself and those before.
 */
typedef struct {
  size_t query_heads, key_heads, head_size;
  /** For each token, its heads side by side. The sequences' tokens follow each other. */
  const float *queries, *keys, *values;
  size_t query_stride, key_stride;
  /** `[positions][pairs]`, or null for no rotation. */
  const float *cosines, *sines;
  size_t pairs;
  /** Whether a pair is two neighbours, or else two values that lie `pairs` apart. */
  bool is_interleaved;
  float scale;
  /** Above 0, a score becomes `cap * tanh(score / cap)`. */
  float cap;
  /** Above 0, a token sees only this many positions, its own included. */
  size_t window;
  /** Whether a token also sees those after it in its step, as a picture's do in some models. */
  bool sees_ahead;
  /** Above 0, this is cross-attention: each token sees just this many positions of its sequence,
      and the table's positions are 0. `keys` and `values` are null, or else have all those
      positions for the only sequence. */
  size_t source_length;
  /** For each query head, a score that takes part in the softmax and has no value. Or null. */
  const float *sinks;
  /** `[sequences][table_width]`: where the new tokens start, how many there are, and the page of
      every PAGE_TOKENS positions from 0 on. Pages before the window are not read. */
  const int32_t *table;
  size_t sequences, table_width;
  /** `[pages][key_heads]` times: keys as `[padded size][PAGE_TOKENS]`, then values as
      `[PAGE_TOKENS][padded size]`. So both products multiply a number by a whole vector. */
  _Float16 *cache;
  float *output;
} Attention;

INLINE size_t padded_size_of(const Attention *attention) {
  return divide_up(attention->head_size, 16) * 16;
}

/** The position after the last that a token sees. `row` is its sequence's in the page table. */
INLINE size_t seen_end(const Attention *attention, const int32_t *row, size_t position) {
  if (attention->source_length) return attention->source_length;
  if (!attention->sees_ahead) return position + 1;
  return (size_t)row[TABLE_POSITION] + (size_t)row[TABLE_LENGTH];
}

/** How many keys and values a sequence adds to the cache. */
INLINE size_t stored_count(const Attention *attention, const int32_t *row) {
  if (!attention->source_length) return (size_t)row[TABLE_LENGTH];
  return attention->keys ? attention->source_length : 0;
}

/** The first position that a token sees. */
INLINE size_t window_start(const Attention *attention, size_t position) {
  return attention->window && position >= attention->window ? position + 1 - attention->window : 0;
}

/** One key head of one sequence. Its queries are numbered by token first, and then by head. */
typedef struct {
  const Attention *attention;
  /** The sequence's row of the table, and the place of its first token among all. */
  const int32_t *row;
  size_t first_token;
  size_t index;
} Head;

/** The keys of the page that holds a position. Its values follow them. */
INLINE _Float16 *page_at(const Head *head, size_t position) {
  const Attention *attention = head->attention;
  size_t page = (size_t)head->row[TABLE_PAGES + position / PAGE_TOKENS];
  size_t halves = 2 * PAGE_TOKENS * padded_size_of(attention);
  return attention->cache + (page * attention->key_heads + head->index) * halves;
}

/** The most queries of one task, and the most floats that they may have together. */
enum { TILE_QUERIES = 96, TILE_FLOATS = 96 * 128 };

// Recurrent state

/** How many tokens a sequence adds, and the numbers of the states that it reads and writes. */
typedef struct {
  int32_t tokens, from, to;
} Transition;

/** The sequences' tokens follow each other in all inputs and outputs. */
typedef struct {
  const Transition *table;
  size_t sequences;
  float *states;
} Recurrence;

/** One sequence's tokens, with its state before and after them. */
typedef struct {
  size_t first_token, tokens;
  const float *from;
  float *to;
} Stretch;

enum { MOST_TAPS = 64 };

/** Mixes each channel with its own earlier values. A state is the last `taps - 1` rows of input. */
typedef struct {
  Recurrence recurrence;
  size_t channels, taps;
  const float *input;
  /** `[taps][channels]`, the oldest token's first; and `[channels]`, or null. */
  const float *weights, *bias;
  bool has_silu;
  float *output;
} Convolution;

INLINE size_t convolution_floats(const Convolution *convolution) {
  return (convolution->taps - 1) * convolution->channels;
}

/** A head's matrix lies in strips of this many values, each `[key_size][STRIP]`. The last may be
 * narrower. */
enum { STRIP = 32 };

/**
 * Linear attention by the gated delta rule. Each head has a matrix that maps keys to values. For
 * every token it fades by `exp(decay)`, is corrected by the share `beta` of its error on the
 * token's key and value, and is then read with the query.
 */
typedef struct {
  Recurrence recurrence;
  size_t heads, key_size, value_size;
  /** Each divides `heads`: neighbouring heads may share a query, or a key. */
  size_t query_heads, key_heads;
  const float *queries, *keys, *values, *decays, *betas;
  /** Whether a head has `key_size` decays and not one; and whether a token has one beta for all
   * heads. */
  bool fades_each_key, shares_beta;
  float scale;
  float *output;
} DeltaRule;

INLINE size_t delta_rule_floats(const DeltaRule *rule) {
  return rule->heads * rule->key_size * rule->value_size;
}

/** A head's query or key, among the `count` that each token has. */
INLINE const float *head_of(const DeltaRule *rule, const float *all, size_t count, size_t token,
                            size_t head) {
  return all + (token * count + head * count / rule->heads) * rule->key_size;
}

// Sampling

/**
 * Lists, in their order, the tokens that could be drawn, each with the weight
 * `exp((logit - best) / temperature)`. With `top_k`, the list has the likeliest k and a few more.
 */
typedef struct {
  const float *logits;
  size_t count, top_k;
  float temperature;
  /** A token needs more than e to this power as its weight. */
  float least_log_ratio;
  /** Both have room for `count`. */
  int32_t *tokens;
  double *weights;
} Shortlist;

// Instruction sets

typedef struct {
  const char *name;
  /** Up to this many rows, a product is bound by memory, and works straight from the weights. */
  size_t few_rows;
  void (*normalize)(const float *row, const float *weight, size_t width, float epsilon, float *out);
  /** As a Linear's `rounds`. */
  void (*round)(const float *values, size_t count, float *out);
  void (*prepare_row)(const Linear *linear, const Activations *activations, size_t row);
  void (*multiply)(const Product *product, Sums *sums);
  /** Adds biases, gate and residual to a product's sums, and writes the output. */
  void (*finish)(const Product *product, const Sums *sums, const Sums *gate_sums);
  /** Fills in RANK_STEP ranks of an update's `inner`, for some of its own rows. */
  void (*project_down)(const Update *update, const float *x, size_t depth, size_t first,
                       size_t rows, size_t first_rank);
  void (*add_updates)(const Product *product, Sums *sums);
  void (*store_head)(const Head *head);
  void (*attend)(const Head *head, size_t first_query, size_t queries);
  void (*convolve)(const Convolution *convolution, Stretch stretch, size_t first, size_t count);
  void (*recall)(const DeltaRule *rule, Stretch stretch, size_t head, size_t first_value);
  /** Returns the list's length, which is 0 if no logit is above minus infinity. */
  size_t (*shortlist)(const Shortlist *list);
  /** For the benchmark: the speed of the dot product alone, and that of memory alone. */
  double (*peak)(int64_t rounds);
  uint64_t (*read)(const uint8_t *bytes, size_t length);
} InstructionSet;

/** Null unless this processor runs the set. */
EXPORT const InstructionSet *stagecoach_find_set(const char *name);

// These are exported so that the tests check the very library that is shipped.

/** False if there is no memory for the activations. */
EXPORT bool run_linear(const InstructionSet *set, const Threads *threads, const Linear *linear);
/** The same, for one that has updates. */
EXPORT bool run_updated_linear(const InstructionSet *set, const Threads *threads,
                               const Linear *linear);
EXPORT void run_norm(const InstructionSet *set, const Threads *threads, const Linear *linear);
EXPORT void run_attention(const InstructionSet *set, const Threads *threads,
                          const Attention *attention);
EXPORT void run_convolution(const InstructionSet *set, const Threads *threads,
                            const Convolution *convolution);
EXPORT void run_delta_rule(const InstructionSet *set, const Threads *threads,
                           const DeltaRule *rule);
