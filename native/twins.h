// The kernels' plain twins: what they compute, one number at a time. The tests compare the two.
// Without a gate, `plain_linear` gives the very same bits. Whatever has an exponential is close.
#pragma once

#include <math.h>
#include <stdlib.h>

#include "experts.h"

/** A dot product, summed in sixteen lanes that are then folded in halves. */
static inline float plain_dot(const float *a, const float *b, size_t count) {
  float lanes[16] = {0};
  for (size_t at = 0; at < count; at++) lanes[at % 16] = fmaf(a[at], b[at], lanes[at % 16]);
  for (size_t half = 8; half > 0; half /= 2)
    for (size_t lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
  return lanes[0];
}

static inline void plain_norm(const float *row, const float *weight, size_t width, float epsilon,
                              float *out) {
  float factor = 1 / sqrtf(plain_dot(row, row, width) / (float)width + epsilon);
  for (size_t at = 0; at < width; at++) out[at] = row[at] * factor * weight[at];
}

static inline float plain_round(float value) {
  return fabsf(value) <= 65504 ? (float)(_Float16)value : value;
}

static inline int plain_level(const uint8_t *packed, size_t index, size_t bits) {
  return packed[index * bits / 8] >> (index * bits % 8) & ((1 << bits) - 1);
}

/** What a column's weights in one group share. A weight is `scale * (level - zero) + offset`. */
typedef struct {
  float scale, offset;
  int zero;
  uint8_t levels[MOST_GROUP];
} PlainGroup;

static inline PlainGroup plain_group(const Linear *linear, const Matrix *matrix, size_t column,
                                     size_t index) {
  size_t bits = bits_of(linear->format), groups = groups_of(linear), size = linear->group_size;
  PlainGroup group = {.scale = matrix->scales[column * groups + index], .zero = 1 << (bits - 1)};
  float zero = (float)group.zero;
  if (matrix->zero_points)
    zero =
        (float)plain_level(matrix->zero_points + column * zero_point_bytes_of(linear), index, bits);
  else if (matrix->float_zero_points)
    zero = matrix->float_zero_points[column * groups + index];
  group.offset = ((float)group.zero - zero) * group.scale;
  const uint8_t *levels = matrix->levels + column * level_bytes_of(linear);
  for (size_t at = 0; at < size; at++)
    group.levels[at] = (uint8_t)plain_level(levels, index * size + at, bits);
  return group;
}

/** One of the `count` numbers that a column of a tile has in some lines. */
static inline int plain_number(Packing packing, const uint8_t *lines, size_t count, size_t lane,
                               size_t index) {
  size_t low = packing.low_bits, high = packing.high_bits, in_word = 32 / low, in_byte = 8 / low;
  const uint8_t *words = lines + 4 * lane;
  int number = plain_level(words + index / in_word * LINE_BYTES, index % in_word, low);
  if (high == 0) return number;
  size_t step = index / in_word * in_byte + index % in_byte, byte = index % in_word / in_byte;
  words += (count / in_word + step * high / 8) * LINE_BYTES;
  return number | plain_level(words + byte, step % (8 / high), high) << low;
}

static inline const uint8_t *plain_block(const Linear *linear, const Matrix *matrix, size_t column,
                                         size_t at) {
  Layout layout = LAYOUTS[linear->format];
  size_t block = (column / TILE_COLUMNS * linear->depth + at) / layout.weights;
  return matrix->levels + block * block_bytes(layout);
}

static inline float plain_scale(Format format, const uint8_t *scales, size_t lane) {
  if (LAYOUTS[format].has_exponents) return scales[lane] ? (float)ldexp(1, scales[lane] - 128) : 0;
  uint16_t bits = (uint16_t)(scales[2 * lane] | scales[2 * lane + 1] << 8);
  return format == BFLOAT_16 ? __builtin_bit_cast(float, (uint32_t)bits << 16)
                             : (float)__builtin_bit_cast(_Float16, bits);
}

static inline PlainGroup plain_tiled_group(const Linear *linear, const Matrix *matrix,
                                           size_t column, size_t index) {
  Layout layout = LAYOUTS[linear->format];
  size_t lane = column % TILE_COLUMNS, own = index % groups_in(layout), size = layout.group_size;
  const uint8_t *block = plain_block(linear, matrix, column, index * size);
  PlainGroup group = {plain_scale(linear->format, block, lane), 0, layout.levels.zero, {0}};
  if (layout.has_offsets)
    group.offset = plain_scale(linear->format, block + offsets_start(layout), lane);
  if (layout.has_zero_points)
    group.offset =
        (float)-(block[offsets_start(layout) + lane / 2] >> lane % 2 * 4 & 15) * group.scale;
  if (layout.factors.low_bits > 0) {
    const uint8_t *lines = block + factors_start(layout);
    size_t count = factors_in(layout);
    group.scale *=
        (float)(plain_number(layout.factors, lines, count, lane, own) - layout.factors.zero);
    if (layout.has_offsets)
      group.offset *= (float)plain_number(layout.factors, lines, count, lane, count / 2 + own);
  }
  const uint8_t *lines = block + levels_start(layout);
  for (size_t at = 0; at < size; at++) {
    int number = plain_number(layout.levels, lines, layout.weights, lane, own * size + at);
    group.levels[at] = layout.table ? layout.table[number] : (uint8_t)number;
  }
  return group;
}

/** One row of `x` times one column of a matrix. */
static inline float plain_product(const Linear *linear, const Matrix *matrix, const float *x,
                                  size_t column) {
  if (linear->format == FLOAT_32)
    return plain_dot(x, (const float *)matrix->levels + column * linear->depth, linear->depth);
  float total = 0;
  if (!has_levels(linear->format)) {
    for (size_t at = 0; at < linear->depth; at++) {
      const uint8_t *block = plain_block(linear, matrix, column, at);
      total = fmaf(plain_scale(linear->format, block, column % TILE_COLUMNS), x[at], total);
    }
    return total;
  }
  for (size_t index = 0; index < groups_of(linear); index++) {
    PlainGroup group =
        (is_tiled(linear->format) ? plain_tiled_group : plain_group)(linear, matrix, column, index);
    size_t start = index * linear->group_size;
    size_t end = least(start + linear->group_size, linear->depth);
    float most = 0;
    for (size_t at = start; at < end; at++) {
      if (!isfinite(x[at])) return NAN;
      most = fmaxf(most, fabsf(x[at]));
    }
    float inverse = most < 0x1p-100f ? 0 : 127 / most;
    int dot = 0, sum = 0;
    for (size_t at = start; at < end; at++) {
      int rounded = (int)rintf(x[at] * inverse);
      dot += rounded * (group.levels[at - start] - group.zero);
      sum += rounded;
    }
    total = fmaf(fmaf((float)dot, group.scale, group.offset * (float)sum), most / 127, total);
  }
  return total;
}

/** One rank's value at a place of a line. */
static inline float plain_rank(const PairLine line, size_t place, size_t rank) {
  return __builtin_bit_cast(float, line[place % 16] >> (rank % 2 * 16) << 16);
}

/** A sum, with what an update adds to it. */
static inline float plain_update(const Update *update, const float *x, size_t depth, size_t column,
                                 float sum) {
  float *down = malloc(depth * sizeof(float));
  for (size_t rank = 0; rank < update->rank; rank++) {
    for (size_t at = 0; at < depth; at++)
      down[at] = plain_rank(update->down[rank / 2 * divide_up(depth, 16) + at / 16], at, rank);
    size_t line = (column / 16 - update->first_tile) * (update->rank / 2) + rank / 2;
    sum = fmaf(plain_dot(x, down, depth), plain_rank(update->up[line], column, rank), sum);
  }
  free(down);
  return sum;
}

static inline float plain_biased(const Linear *linear, const Matrix *matrix, const float *x,
                                 size_t row, size_t column) {
  float product = plain_product(linear, matrix, x, column);
  for (size_t index = 0; index < linear->update_count; index++) {
    const Update *update = &linear->updates[index];
    if (update->is_of_gate == (matrix == &linear->gate) && row - update->first_row < update->rows &&
        column / 16 - update->first_tile < update->tiles)
      product = plain_update(update, x, linear->depth, column, product);
  }
  return matrix->bias ? product + matrix->bias[column] : product;
}

static inline float plain_activated(Activation activation, double x) {
  if (activation == GATE_SILU) return (float)(x / (1 + exp(-x)));
  // This is x (1 + tanh u) / 2, in a form that loses no digits far below 0.
  double u = sqrt(2 / acos(-1)) * (x + 0.044715 * x * x * x);
  return (float)(x / (1 + exp(-2 * u)));
}

static inline float plain_gated(const Linear *linear, float gate, float value) {
  if (linear->activation != GATE_CLAMPED) return value * plain_activated(linear->activation, gate);
  float limit = linear->limit;
  if (gate > limit) gate = limit;
  if (fabsf(value) > limit) value = copysignf(limit, value);
  return (value + 1) * (float)(gate / (1 + exp(-(double)linear->alpha * gate)));
}

static inline void plain_linear(const Linear *linear) {
  float *normed = malloc(linear->depth * sizeof(float));
  for (size_t row = 0; row < linear->rows; row++) {
    const float *x = linear->input + row * linear->depth;
    if (linear->norm_weight) {
      plain_norm(x, linear->norm_weight, linear->depth, linear->epsilon, normed);
      x = normed;
    }
    for (size_t column = 0; column < linear->columns; column++) {
      size_t place = row * linear->columns + column;
      float value = plain_biased(linear, &linear->weights, x, row, column);
      if (linear->gate.levels) {
        float gate = plain_biased(linear, &linear->gate, x, row, column);
        value = plain_gated(linear, gate, value);
      }
      if (linear->residual) value += linear->residual[place];
      linear->output[place] = linear->rounds ? plain_round(value) : value;
    }
  }
  free(normed);
}

/** How many of a row's experts come before one: by their logits, and then by their numbers. */
static inline size_t plain_place(const float *logits, size_t count, size_t expert) {
  size_t rank = 0;
  for (size_t other = 0; other < count; other++)
    rank += logits[other] > logits[expert] || (logits[other] == logits[expert] && other < expert);
  return rank;
}

static inline void plain_experts(const Experts *experts) {
  const Linear *first = &experts->up;
  size_t count = experts->count, width = experts->down.columns;
  float *x = malloc((first->depth + first->columns) * sizeof(float)), *inner = x + first->depth;
  for (size_t row = 0; row < experts->rows; row++) {
    const float *logits = experts->logits + row * count, *input = first->input + row * first->depth;
    float *output = experts->down.output + row * width;
    for (size_t at = 0; at < first->depth; at++) x[at] = input[at];
    if (first->norm_weight) plain_norm(input, first->norm_weight, first->depth, first->epsilon, x);
    double best = -INFINITY, total = 0;
    for (size_t expert = 0; expert < count; expert++) best = fmax(best, logits[expert]);
    for (size_t expert = 0; expert < count; expert++) {
      if (!experts->renormalizes || plain_place(logits, count, expert) < experts->chosen)
        total += exp(logits[expert] - best);
    }
    for (size_t at = 0; at < width; at++) output[at] = 0;
    for (size_t expert = 0; expert < count; expert++) {
      if (plain_place(logits, count, expert) >= experts->chosen) continue;
      Linear gate = of_expert(&experts->gate, expert), up = of_expert(first, expert);
      Linear down = of_expert(&experts->down, expert);
      float share = (float)(exp(logits[expert] - best) / total);
      if (experts->scales) share *= experts->scales[expert];
      for (size_t at = 0; at < up.columns; at++)
        inner[at] = plain_gated(&up, plain_biased(&gate, &gate.weights, x, 0, at),
                                plain_biased(&up, &up.weights, x, 0, at));
      for (size_t at = 0; at < width; at++)
        output[at] += share * plain_biased(&down, &down.weights, inner, 0, at);
    }
    for (size_t at = 0; at < width; at++) {
      if (experts->down.residual) output[at] += experts->down.residual[row * width + at];
      if (experts->down.rounds) output[at] = plain_round(output[at]);
    }
  }
  free(x);
}

/** One value of a query or a key, rotated. */
static inline float plain_rotated(const Attention *attention, const float *head, size_t position,
                                  size_t at) {
  size_t pairs = attention->cosines ? attention->pairs : 0;
  if (at >= 2 * pairs) return head[at];
  size_t pair = attention->is_interleaved ? at / 2 : at % pairs;
  size_t other = attention->is_interleaved ? at ^ 1 : (at + pairs) % (2 * pairs);
  float turned = head[other] * attention->sines[position * pairs + pair];
  return head[at] * attention->cosines[position * pairs + pair] + (other > at ? -turned : turned);
}

static inline _Float16 *plain_key(const Head *head, size_t position, size_t at) {
  return page_at(head, position) + at * PAGE_TOKENS + position % PAGE_TOKENS;
}

static inline _Float16 *plain_value(const Head *head, size_t position, size_t at) {
  size_t padded = padded_size_of(head->attention);
  return page_at(head, position) + (PAGE_TOKENS + position % PAGE_TOKENS) * padded + at;
}

static inline _Float16 plain_half(float value) {
  return (_Float16)(value > 65504 ? 65504 : value < -65504 ? -65504 : value);
}

static inline void plain_attend(const Head *head, size_t token, size_t position,
                                size_t query_head) {
  const Attention *attention = head->attention;
  size_t size = attention->head_size, start = window_start(attention, position);
  const float *query = attention->queries + token * attention->query_stride + query_head * size;
  size_t end = seen_end(attention, head->row, position);
  double *scores = malloc(end * sizeof(double)), cap = attention->cap;
  double sink = attention->sinks ? attention->sinks[query_head] : -INFINITY, highest = sink;
  for (size_t seen = start; seen < end; seen++) {
    double score = 0;
    for (size_t at = 0; at < size; at++)
      score += (double)plain_rotated(attention, query, position, at) * *plain_key(head, seen, at);
    score *= attention->scale;
    scores[seen] = cap > 0 ? cap * tanh(score / cap) : score;
    highest = fmax(highest, scores[seen]);
  }
  double total = exp(sink - highest);
  for (size_t seen = start; seen < end; seen++) total += scores[seen] = exp(scores[seen] - highest);
  for (size_t at = 0; at < size; at++) {
    double sum = 0;
    for (size_t seen = start; seen < end; seen++)
      sum += scores[seen] * *plain_value(head, seen, at);
    attention->output[(token * attention->query_heads + query_head) * size + at] =
        (float)(sum / total);
  }
  free(scores);
}

static inline void plain_attention(const Attention *attention) {
  size_t size = attention->head_size, sharing = attention->query_heads / attention->key_heads;
  for (size_t sequence = 0, token = 0; sequence < attention->sequences; sequence++) {
    Head head = {.attention = attention,
                 .row = attention->table + sequence * attention->table_width};
    for (size_t step = 0; step < stored_count(attention, head.row); step++) {
      size_t position = (size_t)head.row[TABLE_POSITION] + step;
      for (head.index = 0; head.index < attention->key_heads; head.index++) {
        size_t source = (token + step) * attention->key_stride + head.index * size;
        for (size_t at = 0; at < size; at++) {
          float key = plain_rotated(attention, attention->keys + source, position, at);
          *plain_key(&head, position, at) = plain_half(key);
          *plain_value(&head, position, at) = plain_half(attention->values[source + at]);
        }
      }
    }
    for (size_t step = 0; step < (size_t)head.row[TABLE_LENGTH]; step++, token++) {
      for (size_t own = 0; own < attention->query_heads; own++) {
        head.index = own / sharing;
        plain_attend(&head, token, (size_t)head.row[TABLE_POSITION] + step, own);
      }
    }
  }
}

static inline void plain_convolution(const Convolution *convolution) {
  const Recurrence *recurrence = &convolution->recurrence;
  size_t channels = convolution->channels, taps = convolution->taps, token = 0;
  for (const Transition *own = recurrence->table; own < recurrence->table + recurrence->sequences;
       own++) {
    const float *from = recurrence->states + own->from * convolution_floats(convolution);
    float *to = recurrence->states + own->to * convolution_floats(convolution);
    for (size_t channel = 0; channel < channels; channel++) {
      float latest[MOST_TAPS];
      for (size_t tap = 0; tap < taps - 1; tap++) latest[tap] = from[tap * channels + channel];
      for (size_t step = token; step < token + (size_t)own->tokens; step++) {
        latest[taps - 1] = convolution->input[step * channels + channel];
        float sum = convolution->bias ? convolution->bias[channel] : 0;
        for (size_t tap = 0; tap < taps; tap++)
          sum = fmaf(latest[tap], convolution->weights[tap * channels + channel], sum);
        convolution->output[step * channels + channel] =
            convolution->has_silu ? sum / (1 + expf(-sum)) : sum;
        for (size_t tap = 0; tap < taps - 1; tap++) latest[tap] = latest[tap + 1];
      }
      for (size_t tap = 0; tap < taps - 1; tap++) to[tap * channels + channel] = latest[tap];
    }
    token += (size_t)own->tokens;
  }
}

/** Takes one token into the column of a head's matrix that gives one value, and reads that value.
 */
static inline float plain_recall(const DeltaRule *rule, double *column, size_t token, size_t head,
                                 size_t value) {
  const float *query = head_of(rule, rule->queries, rule->query_heads, token, head);
  const float *key = head_of(rule, rule->keys, rule->key_heads, token, head);
  size_t own = token * rule->heads + head, size = rule->key_size;
  double error = rule->values[own * rule->value_size + value], read = 0;
  for (size_t at = 0; at < size; at++) {
    column[at] *= exp(rule->decays[rule->fades_each_key ? own * size + at : own]);
    error -= key[at] * column[at];
  }
  for (size_t at = 0; at < size; at++) {
    column[at] += key[at] * error * rule->betas[rule->shares_beta ? token : own];
    read += query[at] * column[at];
  }
  return (float)(read * rule->scale);
}

static inline void plain_delta_rule(const DeltaRule *rule) {
  const Recurrence *recurrence = &rule->recurrence;
  size_t size = rule->key_size, width = rule->heads * rule->value_size, token = 0;
  for (const Transition *own = recurrence->table; own < recurrence->table + recurrence->sequences;
       own++) {
    for (size_t index = 0; index < width; index++) {
      size_t head = index / rule->value_size, value = index % rule->value_size;
      size_t strip = value / STRIP * STRIP, stride = least(STRIP, rule->value_size - strip);
      float *first = recurrence->states + (head * rule->value_size + strip) * size + value % STRIP;
      double column[MOST_HEAD_SIZE];
      for (size_t at = 0; at < size; at++)
        column[at] = first[own->from * delta_rule_floats(rule) + at * stride];
      for (size_t step = token; step < token + (size_t)own->tokens; step++)
        rule->output[step * width + index] = plain_recall(rule, column, step, head, value);
      for (size_t at = 0; at < size; at++)
        first[own->to * delta_rule_floats(rule) + at * stride] = (float)column[at];
    }
    token += (size_t)own->tokens;
  }
}

/** This lists the likeliest k and their ties alone. The kernel may list more. */
static inline size_t plain_shortlist(const Shortlist *list) {
  float best = -INFINITY;
  for (size_t token = 0; token < list->count; token++) best = fmaxf(best, list->logits[token]);
  size_t kept = 0;
  for (size_t token = 0; best > -INFINITY && token < list->count; token++) {
    float logit = list->logits[token];
    double log_ratio = logit == best ? 0 : ((double)logit - best) / list->temperature;
    size_t better = 0;
    for (size_t other = 0; other < list->count; other++) better += list->logits[other] > logit;
    if (!(log_ratio > list->least_log_ratio) || (list->top_k > 0 && better >= list->top_k))
      continue;
    list->tokens[kept] = (int32_t)token;
    list->weights[kept++] = exp(log_ratio);
  }
  return kept;
}
