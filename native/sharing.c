// Shares tasks out among threads. Each thread works through a range of its own from the front, so
// that it reads memory as one stream. Then it takes from the backs of the others' ranges, so that a
// slow or busy core holds nobody up.
#include <stdatomic.h>

#include "kernels.h"

enum { MOST_RANGES = 64 };

static const uint64_t FROM_FRONT = 1, FROM_BACK = (uint64_t)1 << 32;

typedef struct {
  /** In the low half, the tasks that were asked for at the front. In the high half, at the back. */
  _Alignas(128) _Atomic uint64_t taken;
} Range;

typedef struct {
  Task *task;
  const void *job;
  size_t count, range_count;
  /** How many ranges have found an owner. */
  _Alignas(128) _Atomic size_t owned;
  Range ranges[MOST_RANGES];
} Sharing;

static void drain(Sharing *sharing, size_t range, uint64_t side) {
  size_t start = sharing->count * range / sharing->range_count;
  size_t end = sharing->count * (range + 1) / sharing->range_count;
  for (;;) {
    uint64_t taken =
        atomic_fetch_add_explicit(&sharing->ranges[range].taken, side, memory_order_relaxed);
    size_t front = start + (uint32_t)taken, back = taken >> 32;
    if (front + back >= end) return;
    size_t index = side == FROM_FRONT ? front : end - 1 - back;
    bool is_last = front + back + 1 == end;
    sharing->task(sharing->job, index,
                  is_last              ? index
                  : side == FROM_FRONT ? index + 1
                                       : index - 1);
  }
}

static void work(void *data, size_t thread) {
  Sharing *sharing = data;
  size_t ranges = sharing->range_count;
  // There may be fewer threads than ranges, and a thread may come late.
  for (size_t own;
       (own = atomic_fetch_add_explicit(&sharing->owned, 1, memory_order_relaxed)) < ranges;)
    drain(sharing, own, FROM_FRONT);
  for (size_t other = 0; other < ranges; other++)
    drain(sharing, (thread + other) % ranges, FROM_BACK);
}

void share_out(const Threads *threads, size_t count, Task *task, const void *job) {
  size_t ranges = least(least(threads->count, count), MOST_RANGES);
  if (ranges <= 1) {
    for (size_t index = 0; index < count; index++) task(job, index, least(index + 1, count - 1));
    return;
  }
  Sharing sharing;
  sharing.task = task;
  sharing.job = job;
  sharing.count = count;
  sharing.range_count = ranges;
  atomic_init(&sharing.owned, 0);
  for (size_t range = 0; range < ranges; range++) atomic_init(&sharing.ranges[range].taken, 0);
  threads->run(threads, ranges, work, &sharing);
}
