// Which instruction sets this processor runs.
#include <string.h>

#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>

extern const InstructionSet avx2_set, avx_vnni_set, avx512_vnni_set;

static bool has(unsigned word, unsigned bits) { return (word & bits) == bits; }

/** Fills in the sets that it runs, and returns their number. */
static size_t list_sets(const InstructionSet *sets[]) {
  enum { SAVES_AVX = 0x06, SAVES_AVX512 = 0xe6 };
  unsigned a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
    return 0;
  // The system must also save the wider registers when it switches threads.
  __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!has(saved, SAVES_AVX) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2))
    return 0;
  size_t count = 0;
  sets[count++] = &avx2_set;
  if (has(saved, SAVES_AVX512) && has(c, bit_AVX512VNNI) &&
      has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
    sets[count++] = &avx512_vnni_set;
  if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, bit_AVXVNNI))
    sets[count++] = &avx_vnni_set;
  return count;
}
#endif

const InstructionSet *stagecoach_find_set(const char *name) {
  const InstructionSet *sets[3];
  for (size_t count = list_sets(sets); count > 0; count--)
    if (strcmp(sets[count - 1]->name, name) == 0) return sets[count - 1];
  return NULL;
}

/** Runs dot products from the L1 cache, and returns how many multiply-adds those were. */
EXPORT double stagecoach_peak(const char *name, int64_t rounds) {
  const InstructionSet *set = stagecoach_find_set(name);
  return set ? set->peak(rounds) : 0;
}

EXPORT uint64_t stagecoach_read(const char *name, const void *bytes, size_t length) {
  const InstructionSet *set = stagecoach_find_set(name);
  return set ? set->read(bytes, length) : 0;
}
