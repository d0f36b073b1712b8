#include <stdatomic.h>

#include "check.h"

typedef struct {
  size_t count;
  _Atomic int *times;
} Job;

static void count_task(const void *data, size_t index, size_t next) {
  const Job *job = data;
  if (next >= job->count) fail("share_out", "announces a missing task", index, next, index);
  job->times[index]++;
}

void check_sharing(size_t number) {
  // The long ones last until a second thread has started.
  size_t count = number % 2 ? number / 2 : draw(1, 100000);
  Threads threads = draw_threads();
  DESCRIBE("Case %zu: %zu tasks on %zu threads.", number, count, threads.count);
  Job job = {count, allocate(count * sizeof *job.times)};
  share_out(&threads, count, count_task, &job);
  for (size_t at = 0; at < count; at++)
    if (job.times[at] != 1) fail("share_out", "does not do each task once", at, job.times[at], 1);
}
