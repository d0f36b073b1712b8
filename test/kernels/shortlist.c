// The tokens that sampling draws from.
#include "../../native/twins.h"
#include "check.h"

static float *draw_logits(size_t count) {
  enum { TIES, MASKED, ALL_MASKED, SPOILT, HUGE_VALUES, KINDS = 8 };
  size_t kind = draw(0, KINDS - 1);
  float *logits = draw_floats(count, kind == HUGE_VALUES ? 3e38f : 10);
  for (size_t at = 0; at < count; at++) {
    if (kind == TIES) logits[at] = (float)draw(0, 3) - 5;
    if (kind == ALL_MASKED || (kind == MASKED && !one_in(20))) logits[at] = -INFINITY;
    if (kind == SPOILT && one_in(30)) logits[at] = one_in(8) ? INFINITY : NAN;
  }
  return logits;
}

/** Each token's weight, or -1 if it is not listed. Without a set, it runs the twin. */
static float *weigh(const InstructionSet *set, Shortlist list) {
  list.tokens = allocate(list.count * sizeof *list.tokens);
  list.weights = allocate(list.count * sizeof *list.weights);
  size_t length = set ? set->shortlist(&list) : plain_shortlist(&list);
  float *weights = allocate(list.count * sizeof(float));
  for (size_t token = 0; token < list.count; token++) weights[token] = -1;
  for (size_t at = 0; at < length; at++) {
    if (set && at > 0 && list.tokens[at] <= list.tokens[at - 1])
      fail(set->name, "lists tokens out of order", at, list.tokens[at], list.tokens[at - 1] + 1);
    weights[list.tokens[at]] = (float)list.weights[at];
  }
  return weights;
}

void check_shortlist(size_t number) {
  size_t count = draw(1, one_in(2) ? 35 : 300);
  Shortlist list = {
      .logits = draw_logits(count),
      .count = count,
      .top_k = one_in(2) ? 0 : draw(1, one_in(2) ? 5 : count + 2),
      .temperature = one_in(8) ? 1e-6f : (float)draw(1, 20) / 10,
      .least_log_ratio = -(float)draw(1, 40),
  };
  DESCRIBE("Shortlist %zu: %zu logits, top %zu, temperature %g, down to e^%g.", number, count,
           list.top_k, list.temperature, list.least_log_ratio);
  // A token right at the limit may go either way, and so may one that is not among the top k.
  Shortlist narrow = list, wide = list;
  narrow.least_log_ratio += 1e-4f;
  wide.least_log_ratio -= 1e-4f;
  wide.top_k = 0;
  const float *needed = weigh(NULL, narrow), *allowed = weigh(NULL, wide);
  const float *first = weigh(sets[0], list);
  for (size_t token = 0; token < count; token++) {
    float wanted = first[token] < 0 ? needed[token] : allowed[token];
    expect_close(sets[0], token, first[token], wanted, 2e-5f * fabsf(wanted));
  }
  add_to_digest(first, count);
  for (const InstructionSet **set = sets + 1; *set; set++)
    expect_same(*set, "differs from the first set", weigh(*set, list), first, count);
}
