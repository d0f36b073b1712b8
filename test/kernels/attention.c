// Attention. A case is a few sequences from their first token on, run at once and then step by
// step.
#include <string.h>

#include "../../native/twins.h"
#include "check.h"

static const size_t HEAD_SIZES[] = {
    64, 1, 16, 2, 24, 128, 7, 80, 33, 256, 8, 96, 50, MOST_HEAD_SIZE, 4};

enum {
  MOST_SEQUENCES = 4,
  MOST_PAGES = 8,
  TABLE_WIDTH = TABLE_PAGES + MOST_PAGES,
  /** The twin is slow, so this bounds a sequence's length squared, times its queries' width. */
  MOST_PRODUCTS = 1 << 21,
};

typedef struct {
  size_t first_token, length;
  /** How far an output may lie from the twin's. */
  float margin;
  /** It has a NaN or an infinity, so its own outputs may be anything. */
  bool is_spoilt;
} Sequence;

typedef struct {
  /** Without inputs, table, cache and output. */
  Attention attention;
  Sequence sequences[MOST_SEQUENCES];
  size_t count, tokens, query_width, key_width;
  /** For each token: its queries, keys and values. */
  float *input;
} Case;

static size_t token_width(const Case *own) {
  return own->query_width + 2 * own->key_width;
}

static void draw_tokens(const Case *own, Sequence *sequence) {
  enum { ZEROS, SHARP, HUGE_VALUES, TINY_VALUES, SPOILT, KINDS = 9 };
  size_t kind = draw(0, KINDS - 1), width = token_width(own);
  // Sharp scores lie hundreds apart. Huge values are beyond float16, and tiny ones its subnormals.
  float query = kind == ZEROS ? 0 : kind == SHARP ? 300 : 3;
  float value = kind == HUGE_VALUES ? 1e5f : kind == TINY_VALUES ? 1e-6f : 1;
  float *input = own->input + sequence->first_token * width;
  for (size_t at = 0; at < sequence->length * width; at++) {
    size_t place = at % width;
    input[at] = draw_float(place < own->query_width         ? query
                           : place < width - own->key_width ? 2
                                                            : value);
  }
  sequence->margin = value * (kind == SHARP ? 3e-4f : 1e-5f);
  sequence->is_spoilt = kind == SPOILT;
  for (size_t left = 20; sequence->is_spoilt && left > 0; left--)
    input[draw(0, sequence->length * width - 1)] = left % 2 ? NAN : INFINITY;
}

static Case draw_case(size_t number) {
  Case own = {.count = draw(1, MOST_SEQUENCES)};
  Attention *attention = &own.attention;
  size_t size = attention->head_size = HEAD_SIZES[number % COUNT(HEAD_SIZES)];
  attention->key_heads = size > 128 ? 1 : draw(1, 3);
  attention->query_heads = attention->key_heads * draw(1, size > 64 ? 2 : size > 16 ? 4 : 8);
  attention->scale = 1 / sqrtf((float)size);
  attention->cap = one_in(3) ? (float)draw(1, 50) : 0;
  attention->window = one_in(2) ? 0 : one_in(3) ? draw(63, 65) : draw(1, one_in(2) ? 8 : 130);
  if (size > 1 && !one_in(5)) {
    attention->pairs = one_in(2) ? size / 2 : draw(1, size / 2);
    attention->is_interleaved = one_in(2);
  }
  if (one_in(3)) {
    float *sinks = draw_floats(attention->query_heads, 4);
    if (one_in(2)) sinks[0] = one_in(2) ? -INFINITY : 1000;
    attention->sinks = sinks;
  }
  own.query_width = attention->query_heads * size;
  own.key_width = attention->key_heads * size;

  size_t longest = least(sqrt(MOST_PRODUCTS / own.query_width), MOST_PAGES * PAGE_TOKENS);
  size_t long_one = draw(0, own.count - 1);
  for (size_t at = 0; at < own.count; at++) {
    size_t length = at == long_one ? longest : draw(1, one_in(2) ? 3 : longest / 2);
    own.sequences[at] = (Sequence){.first_token = own.tokens, .length = length};
    own.tokens += length;
  }
  if (attention->pairs > 0) {
    attention->cosines = draw_floats(longest * attention->pairs, 1);
    attention->sines = draw_floats(longest * attention->pairs, 1);
  }
  own.input = allocate(own.tokens * token_width(&own) * sizeof(float));
  for (size_t at = 0; at < own.count; at++) draw_tokens(&own, &own.sequences[at]);
  return own;
}

/** One way through a case. Without a set, it is the twin's. */
typedef struct {
  const InstructionSet *set;
  _Float16 *cache;
  int32_t pages[MOST_SEQUENCES][MOST_PAGES];
  size_t positions[MOST_SEQUENCES];
  /** For one step, and for all tokens. */
  float *step_input, *step_output, *output;
} Run;

/** Scatters the sequences' pages over a cache that is full of NaNs, as if from earlier sequences.
 */
static void draw_cache(const Case *own, Run *run) {
  int32_t *places[MOST_SEQUENCES * MOST_PAGES];
  size_t count = 0;
  for (size_t at = 0; at < own->count; at++) {
    for (size_t page = 0; page * PAGE_TOKENS < own->sequences[at].length; page++, count++) {
      places[count] = &run->pages[at][page];
      int32_t *other = places[draw(0, count)];
      *places[count] = *other;
      *other = (int32_t)count;
    }
  }
  size_t halves =
      count * own->attention.key_heads * 2 * PAGE_TOKENS * padded_size_of(&own->attention);
  run->cache = memset(allocate(2 * halves), 0xff, 2 * halves);
}

/** Packs the next `lengths` tokens of the sequences into one step. */
static void step(const Case *own, Run *run, const size_t *lengths) {
  Attention attention = own->attention;
  int32_t table[MOST_SEQUENCES][TABLE_WIDTH];
  size_t width = token_width(own), tokens = 0;
  for (size_t at = 0; at < own->count; at++) tokens += lengths[at];
  if (tokens == 0) return;
  // Both end where their memory does.
  float *input = run->step_input + (own->tokens - tokens) * width;
  float *output = attention.output = run->step_output + (own->tokens - tokens) * own->query_width;
  attention.queries = input;
  attention.keys = input + own->query_width;
  attention.values = attention.keys + own->key_width;
  attention.query_stride = attention.key_stride = width;
  attention.cache = run->cache;
  attention.table = table[0];
  attention.table_width = TABLE_WIDTH;
  for (size_t at = 0; at < own->count; input += lengths[at++] * width) {
    if (lengths[at] == 0) continue;
    size_t position = run->positions[at], token = own->sequences[at].first_token + position;
    memcpy(input, own->input + token * width, lengths[at] * width * sizeof(float));
    int32_t *row = table[attention.sequences++];
    row[TABLE_POSITION] = (int32_t)position;
    row[TABLE_LENGTH] = (int32_t)lengths[at];
    for (size_t page = 0; page < MOST_PAGES; page++) {
      bool is_needed = page >= window_start(&attention, position) / PAGE_TOKENS &&
                       page * PAGE_TOKENS < position + lengths[at];
      row[TABLE_PAGES + page] = is_needed ? run->pages[at][page] : INT32_MAX;
    }
  }
  Threads threads = draw_threads();
  if (run->set)
    run_attention(run->set, &threads, &attention);
  else
    plain_attention(&attention);
  for (size_t at = 0; at < own->count; output += lengths[at++] * own->query_width) {
    float *place =
        run->output + (own->sequences[at].first_token + run->positions[at]) * own->query_width;
    if (!own->sequences[at].is_spoilt)
      memcpy(place, output, lengths[at] * own->query_width * sizeof(float));
    run->positions[at] += lengths[at];
  }
}

/** Every token's output. Those of a spoilt sequence are left out. */
static float *attend(const InstructionSet *set, const Case *own, bool is_at_once) {
  Run run = {.set = set};
  draw_cache(own, &run);
  run.step_input = allocate(own->tokens * token_width(own) * sizeof(float));
  run.step_output = allocate_output(own->tokens * own->query_width);
  run.output = allocate_output(own->tokens * own->query_width);
  for (size_t done = 0; done < own->tokens;) {
    size_t lengths[MOST_SEQUENCES];
    for (size_t at = 0; at < own->count; done += lengths[at++]) {
      size_t length = is_at_once ? SIZE_MAX : draw(0, one_in(8) ? 70 : one_in(2) ? 7 : 1);
      lengths[at] = least(length, own->sequences[at].length - run.positions[at]);
    }
    step(own, &run, lengths);
  }
  return run.output;
}

static void expect_twin(const InstructionSet *set, const Case *own, const float *found) {
  const float *wanted = attend(NULL, own, true);
  for (size_t index = 0, at = 0; index < own->count; index++) {
    const Sequence *sequence = &own->sequences[index];
    for (size_t left = sequence->length * own->query_width; left > 0; left--, at++)
      expect_close(set, at, found[at], wanted[at], sequence->margin);
  }
}

void check_attention(size_t number) {
  const Case own = draw_case(number);
  const Attention *attention = &own.attention;
  DESCRIBE("Attention %zu: %zu tokens of %zu sequences, %zu and %zu heads of %zu, %zu%s pairs, "
           "window %zu, cap %g%s.",
           number, own.tokens, own.count, attention->query_heads, attention->key_heads,
           attention->head_size, attention->pairs, attention->is_interleaved ? " interleaved" : "",
           attention->window, attention->cap, attention->sinks ? ", sinks" : "");
  size_t count = own.tokens * own.query_width;
  const float *first = attend(sets[0], &own, true);
  expect_twin(sets[0], &own, first);
  add_to_digest(first, count);
  for (const InstructionSet **set = sets; *set; set++) {
    if (set != sets)
      expect_same(*set, "differs from the first set", attend(*set, &own, true), first, count);
    expect_same(*set, "depends on the steps", attend(*set, &own, false), first, count);
  }
  if (number % 4 != 3) return;
  // What a token sees then depends on where its step ends, so each sequence is one step.
  Case ahead = own;
  ahead.attention.sees_ahead = true;
  first = attend(sets[0], &ahead, true);
  expect_twin(sets[0], &ahead, first);
  for (const InstructionSet **set = sets + 1; *set; set++)
    expect_same(*set, "sees ahead otherwise", attend(*set, &ahead, true), first, count);
}

/** Each sequence's source is stored in a run of its own, and then all attend together. */
static float *attend_to_sources(const InstructionSet *set, Attention attention, int32_t *table,
                                const float *sources, size_t tokens) {
  size_t width = attention.query_stride, floats = attention.source_length * width;
  size_t bytes = attention.sequences * MOST_PAGES * attention.key_heads * 2 * PAGE_TOKENS *
                 padded_size_of(&attention) * sizeof(_Float16);
  attention.cache = memset(allocate(bytes), 0xff, bytes);
  attention.output = allocate_output(tokens * width);
  attention.table = table;
  for (size_t at = 0; at <= attention.sequences; at++) {
    Attention own = attention;
    if (at < attention.sequences) {
      own.sequences = 1;
      own.table += at * TABLE_WIDTH;
      own.keys = sources + 2 * at * floats;
      own.values = own.keys + floats;
    }
    Threads threads = draw_threads();
    if (set)
      run_attention(set, &threads, &own);
    else
      plain_attention(&own);
  }
  return attention.output;
}

void check_cross_attention(size_t number) {
  Attention attention = {.head_size = HEAD_SIZES[number % COUNT(HEAD_SIZES)]};
  attention.query_heads = attention.key_heads = attention.head_size > 128 ? 1 : draw(1, 3);
  attention.query_stride = attention.key_stride = attention.key_heads * attention.head_size;
  attention.scale = 1 / sqrtf((float)attention.head_size);
  attention.source_length = draw(1, 3 * PAGE_TOKENS);
  attention.sequences = draw(1, MOST_SEQUENCES);
  attention.table_width = TABLE_WIDTH;
  int32_t table[MOST_SEQUENCES][TABLE_WIDTH] = {0};
  size_t tokens = 0, width = attention.query_stride;
  for (size_t at = 0; at < attention.sequences; at++) {
    tokens += table[at][TABLE_LENGTH] = (int32_t)draw(1, one_in(2) ? 1 : 9);
    for (size_t page = 0; page < MOST_PAGES; page++)
      table[at][TABLE_PAGES + page] = (int32_t)(page * attention.sequences + at);
  }
  DESCRIBE("Cross-attention %zu: %zu tokens of %zu sequences to %zu positions, %zu heads of %zu.",
           number, tokens, attention.sequences, attention.source_length, attention.key_heads,
           attention.head_size);
  attention.queries = draw_floats(tokens * width, 3);
  const float *sources = draw_floats(2 * attention.sequences * attention.source_length * width, 1);
  const float *wanted = attend_to_sources(NULL, attention, table[0], sources, tokens);
  const float *first = attend_to_sources(sets[0], attention, table[0], sources, tokens);
  for (size_t at = 0; at < tokens * width; at++)
    expect_close(sets[0], at, first[at], wanted[at], 1e-5f);
  add_to_digest(first, tokens * width);
  for (const InstructionSet **set = sets + 1; *set; set++) {
    const float *found = attend_to_sources(*set, attention, table[0], sources, tokens);
    expect_same(*set, "differs from the first set", found, first, tokens * width);
  }
}
