// Attention, one page of keys at a time, with a running softmax (Milakov and Gimelshein, 2018).
// Pages start at fixed positions, so a query's sums don't depend on the step that it came in.
#pragma once

#include "vectors.h"

/** Copies a query or a key, and rotates it for its position. */
INLINE void rotate(const Attention *attention, size_t position, const float *restrict head,
                   float *restrict out) {
  size_t pairs = attention->cosines ? attention->pairs : 0;
  for (size_t at = 2 * pairs; at < attention->head_size; at++) out[at] = head[at];
  if (pairs == 0) return;
  const float *cosines = attention->cosines + position * pairs;
  const float *sines = attention->sines + position * pairs;
  if (attention->is_interleaved) {
    for (size_t pair = 0; pair < pairs; pair++) {
      out[2 * pair] = head[2 * pair] * cosines[pair] - head[2 * pair + 1] * sines[pair];
      out[2 * pair + 1] = head[2 * pair + 1] * cosines[pair] + head[2 * pair] * sines[pair];
    }
    return;
  }
  for (size_t pair = 0; pair < pairs; pair += 16) {
    size_t left = pairs - pair;
    Floats16 first = load_some(head + pair, left), second = load_some(head + pairs + pair, left);
    Floats16 cosine = load_some(cosines + pair, left), sine = load_some(sines + pair, left);
    store_some(out + pair, left, first * cosine - second * sine);
    store_some(out + pairs + pair, left, second * cosine + first * sine);
  }
}

/** A value beyond float16's range becomes its largest, not infinity. */
INLINE Halves16 to_halves(Floats16 values) {
  values = values > 65504.0f ? (Floats16)65504.0f : values;
  return CONVERT(values < -65504.0f ? (Floats16)-65504.0f : values, Halves16);
}

static void store_head(const Head *head) {
  const Attention *attention = head->attention;
  size_t size = attention->head_size, padded = padded_size_of(attention);
  for (size_t token = 0; token < stored_count(attention, head->row); token++) {
    size_t position = (size_t)head->row[TABLE_POSITION] + token, place = position % PAGE_TOKENS;
    size_t source = (head->first_token + token) * attention->key_stride + head->index * size;
    _Float16 *keys = page_at(head, position), *values = keys + (PAGE_TOKENS + place) * padded;
    float key[MOST_HEAD_SIZE];
    rotate(attention, position, attention->keys + source, key);
    for (size_t at = 0; at < size; at += 16) {
      uint16_t halves[16];
      STORE(halves, to_halves(load_some(key + at, size - at)));
      UNROLL for (size_t lane = 0; lane < 16; lane++)
          STORE(keys + (at + lane) * PAGE_TOKENS + place, halves[lane]);
      STORE(values + at, to_halves(load_some(attention->values + source + at, size - at)));
    }
  }
}

/** `out = out * fade + left * right`, for a few queries. It makes scores, and then sums values. */
typedef struct {
  float *out;
  /** One factor for each query. Without them, `out` starts at 0. */
  const float *fades;
  const float *left;
  const _Float16 *right;
  size_t out_stride, left_stride, right_stride, depth, width;
  /** How many bytes lie between this page and the next. */
  uintptr_t ahead;
} PageProduct;

INLINE void multiply_part(const PageProduct *product, size_t rows, size_t first, size_t vectors) {
  Floats sums[TILE_ROWS][PAGE_TOKENS / LANES];
  UNROLL for (size_t row = 0; row < rows; row++) {
    const float *out = product->out + row * product->out_stride + first;
    UNROLL for (size_t vector = 0; vector < vectors; vector++) {
      sums[row][vector] = 0;
      if (product->fades)
        sums[row][vector] = LOAD(Floats, out + vector * LANES) * product->fades[row];
    }
  }
  for (size_t at = 0; at < product->depth; at++) {
    const _Float16 *right = product->right + at * product->right_stride + first;
    Floats widened[PAGE_TOKENS / LANES];
    UNROLL for (size_t vector = 0; vector < vectors; vector++) {
      if (vector * LANES % 32 == 0) prefetch((uintptr_t)(right + vector * LANES) + product->ahead);
      widened[vector] = CONVERT(LOAD(Halves, right + vector * LANES), Floats);
    }
    UNROLL for (size_t row = 0; row < rows; row++) {
      Floats left = product->left[row * product->left_stride + at];
      UNROLL for (size_t vector = 0; vector < vectors; vector++) sums[row][vector] =
          FMA(left, widened[vector], sums[row][vector]);
    }
  }
  UNROLL for (size_t row = 0; row < rows; row++) {
    UNROLL for (size_t vector = 0; vector < vectors; vector++)
        STORE(product->out + row * product->out_stride + first + vector * LANES, sums[row][vector]);
  }
}

__attribute__((noinline)) static void multiply_page(const PageProduct *given, size_t count) {
  const PageProduct product = *given;
  UNROLL for (size_t rows = 1; rows <= TILE_ROWS; rows++) {
    if (count != rows) continue;
    // Fewer queries take more vectors, so that enough sums overlap.
    const size_t wider = 4 * rows <= TILE_ROWS ? 4 : 2 * rows < TILE_ROWS ? 2 : 1;
    const size_t vectors = least(wider * TILE_VECTORS, PAGE_TOKENS / LANES);
    size_t first = 0;
    for (; first + vectors * LANES <= product.width; first += vectors * LANES)
      multiply_part(&product, rows, first, vectors);
    for (; first < product.width; first += 16) multiply_part(&product, rows, first, 16 / LANES);
  }
}

/** One query's softmax so far. Scores count in powers of two. */
typedef struct {
  /** The sum of its weights, each of which is 2 to the power of its score less the highest. */
  Floats16 total;
  float highest;
  /** The positions that it sees. */
  size_t start, end;
} Softmax;

/** Turns a page's scores into weights. Returns the factor by which the earlier weights fade. */
INLINE float weigh(Softmax *softmax, float scores[PAGE_TOKENS], size_t first, float cap) {
  enum { VECTORS = PAGE_TOKENS / 16 };
  const Ints16 lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  bool sees_all = softmax->start <= first && first + PAGE_TOKENS <= softmax->end;
  Floats16 own[VECTORS], highests = softmax->highest;
  UNROLL for (size_t vector = 0; vector < VECTORS; vector++) {
    own[vector] = LOAD(Floats16, scores + 16 * vector);
    if (cap > 0) own[vector] = (2.0f * sigmoid(own[vector]) - 1.0f) * (cap * LOG2_E);
    if (!sees_all) {
      Ints16 positions = lanes + (int32_t)(first + 16 * vector);
      Ints16 is_seen = (positions >= (int32_t)softmax->start) & (positions < (int32_t)softmax->end);
      own[vector] = is_seen ? own[vector] : (Floats16)-__builtin_inff();
    }
    highests = LARGER(own[vector], highests);
  }
  float highest = largest_of(highests), fade = 1;
  if (highest != softmax->highest) fade = power_of_two(softmax->highest - highest).x;
  Floats16 total = softmax->total * fade;
  UNROLL for (size_t vector = 0; vector < VECTORS; vector++) {
    Floats16 weights = power_of_two(own[vector] - highest);
    STORE(scores + 16 * vector, weights);
    total += weights;
  }
  softmax->total = total;
  softmax->highest = highest;
  return fade;
}

static void attend(const Head *head, size_t first_query, size_t count) {
  const Attention *attention = head->attention;
  const size_t size = attention->head_size, padded = padded_size_of(attention);
  const size_t sharing = attention->query_heads / attention->key_heads;
  // tanh(x) is 2 sigmoid(2x) - 1.
  const float scale = attention->scale * (attention->cap > 0 ? 2 / attention->cap : LOG2_E);
  _Alignas(64) float queries[TILE_FLOATS], sums[TILE_FLOATS];
  Softmax softmaxes[TILE_QUERIES];
  float *outputs[TILE_QUERIES];

  for (size_t index = 0; index < count; index++) {
    size_t step = (first_query + index) / sharing, token = head->first_token + step;
    size_t own = head->index * sharing + (first_query + index) % sharing;
    size_t position = (size_t)head->row[TABLE_POSITION] + step;
    float *query = queries + index * padded;
    rotate(attention, position, attention->queries + token * attention->query_stride + own * size,
           query);
    for (size_t at = 0; at < size; at += 16) {
      STORE(query + at, load_some(query + at, size - at) * scale);
      STORE(sums + index * padded + at, (Floats16)0.0f);
    }
    softmaxes[index] = (Softmax){0, -__FLT_MAX__, window_start(attention, position),
                                 seen_end(attention, head->row, position)};
    if (attention->sinks) {
      softmaxes[index].highest = LARGER(attention->sinks[own] * LOG2_E, -__FLT_MAX__);
      softmaxes[index].total.x = 1;
    }
    outputs[index] = attention->output + (token * attention->query_heads + own) * size;
  }

  const size_t start = softmaxes[0].start / PAGE_TOKENS * PAGE_TOKENS;
  const size_t end = softmaxes[count - 1].end;
  for (size_t first = start; first < end; first += PAGE_TOKENS) {
    const _Float16 *keys = page_at(head, first), *values = keys + PAGE_TOKENS * padded;
    // After the last page, this thread probably goes on with the next head.
    const _Float16 *next = first + PAGE_TOKENS < end
                               ? page_at(head, first + PAGE_TOKENS)
                               : page_at(head, start) + 2 * PAGE_TOKENS * padded;
    const uintptr_t ahead = (uintptr_t)next - (uintptr_t)keys;
    for (size_t index = 0; index < count; index += TILE_ROWS) {
      size_t rows = least(TILE_ROWS, count - index);
      Softmax *own = softmaxes + index;
      // The page's other tokens may be left from another sequence, so their values aren't read.
      size_t from = LARGER(own[0].start, first), to = least(own[rows - 1].end, first + PAGE_TOKENS);
      if (from >= to) continue;
      _Alignas(64) float scores[TILE_ROWS * PAGE_TOKENS];
      float fades[TILE_ROWS];
      multiply_page(&(PageProduct){scores, NULL, queries + index * padded, keys, PAGE_TOKENS,
                                   padded, PAGE_TOKENS, size, PAGE_TOKENS, ahead},
                    rows);
      for (size_t row = 0; row < rows; row++)
        fades[row] = weigh(own + row, scores + row * PAGE_TOKENS, first, attention->cap);
      multiply_page(&(PageProduct){sums + index * padded, fades, scores + (from - first),
                                   values + (from - first) * padded, padded, PAGE_TOKENS, padded,
                                   to - from, padded, ahead},
                    rows);
    }
  }

  for (size_t index = 0; index < count; index++) {
    float inverse = 1 / sum_of(softmaxes[index].total);
    for (size_t at = 0; at < size; at += 16)
      store_some(outputs[index] + at, size - at,
                 LOAD(Floats16, sums + index * padded + at) * inverse);
  }
}
