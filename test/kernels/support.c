#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <windows.h>
#else
#include <pthread.h>
#include <sys/mman.h>
#endif

#include "check.h"

// Drawn input

static uint64_t state;

/** Steele, Lea and Flood's SplitMix64. */
static uint64_t draw_bits(void) {
  uint64_t bits = state += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

size_t draw(size_t first, size_t last) {
  return first + draw_bits() % (last - first + 1);
}

bool one_in(size_t count) {
  return draw(1, count) == 1;
}

float draw_float(float size) {
  return (float)(int32_t)draw_bits() * 0x1p-31f * size;
}

float *draw_floats(size_t count, float size) {
  float *values = allocate(count * sizeof(float));
  for (size_t at = 0; at < count; at++) values[at] = draw_float(size);
  return values;
}

// Memory

/** A whole number of pages on every system. */
enum { GUARD_BYTES = 1 << 16 };

static struct {
  uint8_t *start;
  size_t bytes;
} blocks[1000];
static size_t block_count;

/** Reserves a block, and opens all of it but a guard at each end. */
static uint8_t *map_block(size_t bytes) {
#ifdef _WIN32
  uint8_t *start = VirtualAlloc(NULL, bytes, MEM_RESERVE, PAGE_NOACCESS);
  VirtualAlloc(start + GUARD_BYTES, bytes - 2 * GUARD_BYTES, MEM_COMMIT, PAGE_READWRITE);
#else
  uint8_t *start = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(start + GUARD_BYTES, bytes - 2 * GUARD_BYTES, PROT_READ | PROT_WRITE);
#endif
  return start;
}

static void release_block(uint8_t *start, [[maybe_unused]] size_t bytes) {
#if __has_feature(address_sanitizer)
  free(start);
#elif defined(_WIN32)
  VirtualFree(start, 0, MEM_RELEASE);
#else
  munmap(start, bytes);
#endif
}

void *allocate(size_t bytes) {
  bool begins_at_guard = one_in(4);
  // AddressSanitizer guards both ends itself.
  if (__has_feature(address_sanitizer)) return blocks[block_count++].start = calloc(bytes, 1);
  size_t open = divide_up(bytes, GUARD_BYTES) * GUARD_BYTES, all = open + 2 * GUARD_BYTES;
  uint8_t *start = blocks[block_count].start = map_block(all);
  blocks[block_count++].bytes = all;
  return start + GUARD_BYTES + (begins_at_guard ? 0 : open - bytes);
}

float *allocate_output(size_t count) {
  float *values = allocate(count * sizeof(float));
  for (size_t at = 0; at < count; at++) values[at] = -12345.678f;
  return values;
}

void start_case(uint64_t seed) {
  for (; block_count > 0; block_count--)
    release_block(blocks[block_count - 1].start, blocks[block_count - 1].bytes);
  state = seed;
}

// Threads

typedef struct {
  void (*work)(void *, size_t);
  void *data;
  size_t count;
  _Atomic size_t next;
} Calls;

static void *make_calls(void *data) {
  Calls *calls = data;
  for (size_t index; (index = calls->next++) < calls->count;) calls->work(calls->data, index);
  return NULL;
}

static void run_side_by_side(const Threads *, size_t count, void (*work)(void *, size_t),
                             void *data) {
  Calls calls = {work, data, count, 0};
#ifdef _WIN32
  HANDLE other = CreateThread(NULL, 0, (LPTHREAD_START_ROUTINE)(void *)make_calls, &calls, 0, NULL);
  make_calls(&calls);
  WaitForSingleObject(other, INFINITE);
  CloseHandle(other);
#else
  pthread_t other;
  pthread_create(&other, NULL, make_calls, &calls);
  make_calls(&calls);
  pthread_join(other, NULL);
#endif
}

static void run_last_alone(const Threads *, size_t count, void (*work)(void *, size_t),
                           void *data) {
  work(data, count - 1);
}

Threads draw_threads(void) {
  size_t count = one_in(8) ? draw(5, 100) : draw(1, 4);
  return (Threads){count, one_in(4) ? run_side_by_side : run_last_alone, NULL};
}

// Results

char description[400];
uint64_t digest;

void fail(const char *who, const char *fault, size_t at, double found, double wanted) {
  char line[700];
  snprintf(line, sizeof line, "%s %s: number %zu is %.9g, not %.9g. %s", who, fault, at, found,
           wanted, description);
  puts(line);
  exit(1);
}

void expect_close(const InstructionSet *set, size_t at, float found, float twin, float margin) {
  if (__builtin_isfinite(twin) ? !(__builtin_fabsf(found - twin) <= margin)
                               : __builtin_isfinite(found))
    fail(set->name, "differs from the twin", at, found, twin);
}

void expect_same(const InstructionSet *set, const char *fault, const float *found,
                 const float *wanted, size_t count) {
  for (size_t at = 0; at < count; at++) {
    if (found[at] != wanted[at] && !(__builtin_isnan(found[at]) && __builtin_isnan(wanted[at])))
      fail(set->name, fault, at, found[at], wanted[at]);
  }
}

void add_to_digest(const float *values, size_t count) {
  for (size_t at = 0; at < count; at++) {
    // Adding 0 drops the sign of a zero.
    uint32_t bits =
        __builtin_isnan(values[at]) ? 1 : __builtin_bit_cast(uint32_t, values[at] + 0.0f);
    digest = (digest ^ bits) * 0x100000001b3;
    digest ^= digest >> 32;
  }
}
