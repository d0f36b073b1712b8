// Divides attention into tasks. A task is a tile of the queries that share one sequence's key head.
// The keys are never divided, since the order of their sums would then depend on the threads.
#include "kernels.h"

typedef struct {
  const InstructionSet *set;
  const Attention *attention;
  size_t tile_queries;
  /** Whether each head is one task, which then stores its keys and values itself. */
  bool is_whole;
} Job;

static size_t queries_of(const Head *head) {
  const Attention *attention = head->attention;
  return (size_t)head->row[TABLE_LENGTH] * (attention->query_heads / attention->key_heads);
}

static Head first_head(const Attention *attention) {
  return (Head){.attention = attention, .row = attention->table};
}

static void to_next_sequence(Head *head) {
  head->first_token += (size_t)head->row[TABLE_LENGTH];
  head->row += head->attention->table_width;
}

static void store(const void *data, size_t index, size_t next) {
  (void)next;
  const Job *job = data;
  Head head = first_head(job->attention);
  for (; index >= job->attention->key_heads; index -= job->attention->key_heads)
    to_next_sequence(&head);
  head.index = index;
  job->set->store_head(&head);
}

static void attend(const void *data, size_t index, size_t next) {
  (void)next;
  const Job *job = data;
  for (Head head = first_head(job->attention);; to_next_sequence(&head)) {
    size_t queries = queries_of(&head), tiles = divide_up(queries, job->tile_queries);
    if (index >= tiles * job->attention->key_heads) {
      index -= tiles * job->attention->key_heads;
      continue;
    }
    head.index = index / tiles;
    size_t first = index % tiles * job->tile_queries;
    if (job->is_whole) job->set->store_head(&head);
    job->set->attend(&head, first, least(job->tile_queries, queries - first));
    return;
  }
}

static size_t count_tasks(const Job *job) {
  size_t tiles = 0;
  Head head = first_head(job->attention);
  for (size_t left = job->attention->sequences; left > 0; left--, to_next_sequence(&head))
    tiles += divide_up(queries_of(&head), job->tile_queries);
  return tiles * job->attention->key_heads;
}

void run_attention(const InstructionSet *set, const Threads *threads, const Attention *attention) {
  Job job = {set, attention, least(TILE_QUERIES, TILE_FLOATS / padded_size_of(attention)), false};
  while (job.tile_queries > 1 && count_tasks(&job) < threads->count) job.tile_queries /= 2;
  size_t heads = attention->sequences * attention->key_heads, tasks = count_tasks(&job);
  job.is_whole = tasks == heads;
  if (!job.is_whole) share_out(threads, heads, store, &job);
  share_out(threads, tasks, attend, &job);
}
