// The short convolution and the delta rule. A case is a few sequences, run at once and step by
// step.
#include <string.h>

#include "../../native/twins.h"
#include "check.h"

enum { MOST_SEQUENCES = 3 };

typedef struct {
  /** One of the two, with all tokens' inputs. */
  Convolution *convolution;
  DeltaRule *rule;
  size_t sequences, lengths[MOST_SEQUENCES], tokens;
  /** The floats of one token's output, and of one state. */
  size_t width, state_floats;
  const float *first_states;
} Case;

static Case draw_sequences(void) {
  Case own = {.sequences = draw(1, MOST_SEQUENCES)};
  for (size_t at = 0; at < own.sequences; at++)
    own.tokens += own.lengths[at] = draw(1, one_in(2) ? 3 : 20);
  return own;
}

/** Now and then one is a NaN or an infinity. The twin says how far that may spread. */
static float *draw_inputs(size_t count) {
  float *values = draw_floats(count, 1);
  if (one_in(3)) values[draw(0, count - 1)] = one_in(2) ? NAN : INFINITY;
  return values;
}

/** Runs some sequences' tokens, from `token` on. Without a set, it runs the twin. */
static void step(const InstructionSet *set, const Case *own, Recurrence recurrence, size_t token,
                 float *output) {
  Threads threads = draw_threads();
  if (own->convolution) {
    Convolution convolution = *own->convolution;
    convolution.recurrence = recurrence;
    convolution.input += token * own->width;
    convolution.output = output + token * own->width;
    return set ? run_convolution(set, &threads, &convolution) : plain_convolution(&convolution);
  }
  DeltaRule rule = *own->rule;
  rule.recurrence = recurrence;
  rule.queries += token * rule.query_heads * rule.key_size;
  rule.keys += token * rule.key_heads * rule.key_size;
  rule.values += token * own->width;
  rule.decays += token * rule.heads * (rule.fades_each_key ? rule.key_size : 1);
  rule.betas += token * (rule.shares_beta ? 1 : rule.heads);
  rule.output = output + token * own->width;
  set ? run_delta_rule(set, &threads, &rule) : plain_delta_rule(&rule);
}

/** Every token's output, and then each sequence's last state. */
static float *recur(const InstructionSet *set, const Case *own, bool is_at_once) {
  size_t outputs = own->tokens * own->width, floats = own->state_floats;
  float *output = allocate_output(outputs), *states = allocate_output(2 * own->sequences * floats);
  // Each sequence has two states. A step writes the one that it reads, or the other.
  Transition table[MOST_SEQUENCES];
  for (size_t at = 0, token = 0; at < own->sequences; at++) {
    Transition *next = &table[at];
    next->to = 2 * at + draw(0, 1);
    memcpy(states + next->to * floats, own->first_states + at * floats, floats * sizeof(float));
    for (size_t left = own->lengths[at]; left > 0; left -= next->tokens, token += next->tokens) {
      *next =
          (Transition){is_at_once ? left : draw(1, least(left, 4)), next->to, 2 * at + draw(0, 1)};
      if (!is_at_once) step(set, own, (Recurrence){next, 1, states}, token, output);
    }
  }
  if (is_at_once) step(set, own, (Recurrence){table, own->sequences, states}, 0, output);
  float *all = allocate_output(outputs + own->sequences * floats);
  memcpy(all, output, outputs * sizeof(float));
  for (size_t at = 0; at < own->sequences; at++)
    memcpy(all + outputs + at * floats, states + table[at].to * floats, floats * sizeof(float));
  return all;
}

static void check_case(Case *own) {
  own->first_states = draw_floats(own->sequences * own->state_floats, 1);
  size_t count = own->tokens * own->width + own->sequences * own->state_floats;
  const float *wanted = recur(NULL, own, true), *first = recur(sets[0], own, true);
  for (size_t at = 0; at < count; at++)
    expect_close(sets[0], at, first[at], wanted[at], 5e-6f * (1 + fabsf(wanted[at])));
  add_to_digest(first, count);
  for (const InstructionSet **set = sets; *set; set++) {
    if (set != sets)
      expect_same(*set, "differs from the first set", recur(*set, own, true), first, count);
    expect_same(*set, "depends on the steps", recur(*set, own, false), first, count);
  }
}

void check_convolution(size_t number) {
  Case own = draw_sequences();
  size_t channels = draw(1, one_in(2) ? 40 : 600), taps = number % 10 ? draw(2, 5) : MOST_TAPS;
  own.convolution = &(Convolution){
      .channels = channels,
      .taps = taps,
      .input = draw_inputs(own.tokens * channels),
      .weights = draw_floats(taps * channels, one_in(4) ? 1e30f : 2),
      .bias = one_in(2) ? draw_floats(channels, 1) : NULL,
      .has_silu = one_in(2),
  };
  own.width = channels;
  own.state_floats = convolution_floats(own.convolution);
  DESCRIBE("Convolution %zu: %zu tokens of %zu sequences, %zu channels, %zu taps.", number,
           own.tokens, own.sequences, channels, taps);
  check_case(&own);
}

void check_delta_rule(size_t number) {
  Case own = draw_sequences();
  bool is_long = number % 10 == 0;
  size_t sharing = is_long ? 1 : draw(1, 2), heads = sharing * draw(1, 2);
  DeltaRule rule = {
      .heads = heads,
      .key_size = is_long ? MOST_HEAD_SIZE : draw(1, 40),
      .value_size = is_long     ? draw(1, 5)
                    : one_in(3) ? 16 * draw(1, 4)
                                : draw(1, 70),
      .query_heads = one_in(2) ? heads : heads / sharing,
      .key_heads = one_in(2) ? heads : heads / sharing,
      .fades_each_key = one_in(2),
      .shares_beta = one_in(3),
      .scale = 0.7f,
  };
  // Keys no longer than 1 keep the state from growing.
  float size = 1 / sqrtf((float)rule.key_size);
  rule.queries = draw_floats(own.tokens * rule.query_heads * rule.key_size, size);
  rule.keys = draw_floats(own.tokens * rule.key_heads * rule.key_size, size);
  rule.values = draw_inputs(own.tokens * heads * rule.value_size);
  size_t decay_count = own.tokens * heads * (rule.fades_each_key ? rule.key_size : 1);
  size_t beta_count = own.tokens * (rule.shares_beta ? 1 : heads);
  float *decays = draw_floats(decay_count, 1), *betas = draw_floats(beta_count, 1);
  for (size_t at = 0; at < decay_count; at++)
    decays[at] = one_in(20) ? (one_in(2) ? -INFINITY : -200) : one_in(10) ? 0 : -fabsf(decays[at]);
  for (size_t at = 0; at < beta_count; at++) betas[at] = fabsf(betas[at]);
  rule.decays = decays;
  rule.betas = betas;
  own.rule = &rule;
  own.width = heads * rule.value_size;
  own.state_floats = delta_rule_floats(&rule);
  DESCRIBE("Delta rule %zu: %zu tokens of %zu sequences, %zu heads of %zu by %zu.", number,
           own.tokens, own.sequences, heads, rule.key_size, rule.value_size);
  check_case(&own);
}
