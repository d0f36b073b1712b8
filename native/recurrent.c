// Divides the layers with recurrent state into tasks. Tokens follow each other, so a task takes all
// of one sequence's tokens, for some channels or for some values of one head.
#include "kernels.h"

enum { TASK_CHANNELS = 256 };

typedef struct {
  const InstructionSet *set;
  const Recurrence *recurrence;
  /** A Convolution or a DeltaRule. */
  const void *layer;
  size_t state_floats, tasks_of_sequence;
} Job;

static Stretch stretch_of(const Job *job, size_t index) {
  const Recurrence *recurrence = job->recurrence;
  const Transition *own = recurrence->table + index / job->tasks_of_sequence;
  size_t first_token = 0;
  for (const Transition *earlier = recurrence->table; earlier < own; earlier++)
    first_token += (size_t)earlier->tokens;
  return (Stretch){first_token, (size_t)own->tokens,
                   recurrence->states + (size_t)own->from * job->state_floats,
                   recurrence->states + (size_t)own->to * job->state_floats};
}

static void convolve(const void *data, size_t index, size_t next) {
  (void)next;
  const Job *job = data;
  const Convolution *convolution = job->layer;
  size_t first = index % job->tasks_of_sequence * TASK_CHANNELS;
  job->set->convolve(convolution, stretch_of(job, index), first,
                     least(TASK_CHANNELS, convolution->channels - first));
}

void run_convolution(const InstructionSet *set, const Threads *threads,
                     const Convolution *convolution) {
  Job job = {set, &convolution->recurrence, convolution, convolution_floats(convolution),
             divide_up(convolution->channels, TASK_CHANNELS)};
  share_out(threads, job.recurrence->sequences * job.tasks_of_sequence, convolve, &job);
}

static void recall(const void *data, size_t index, size_t next) {
  (void)next;
  const Job *job = data;
  const DeltaRule *rule = job->layer;
  size_t strips = divide_up(rule->value_size, STRIP), own = index % job->tasks_of_sequence;
  job->set->recall(rule, stretch_of(job, index), own / strips, own % strips * STRIP);
}

void run_delta_rule(const InstructionSet *set, const Threads *threads, const DeltaRule *rule) {
  Job job = {set, &rule->recurrence, rule, delta_rule_floats(rule),
             rule->heads * divide_up(rule->value_size, STRIP)};
  share_out(threads, job.recurrence->sequences * job.tasks_of_sequence, recall, &job);
}
