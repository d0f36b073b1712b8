// What the worker's sampler calls, outside any graph.
#include "kernels.h"

/** `set` is from `stagecoach_find_set`. The rest is as in `Shortlist`. */
EXPORT size_t stagecoach_shortlist(const InstructionSet *set, const float *logits, size_t count,
                                   size_t top_k, float temperature, float least_log_ratio,
                                   int32_t *tokens, double *weights) {
  return set->shortlist(
      &(Shortlist){logits, count, top_k, temperature, least_log_ratio, tokens, weights});
}
