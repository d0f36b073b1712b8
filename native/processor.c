// Which instruction sets this processor runs.
#include <string.h>

#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>

extern const InstructionSet avx2_set, avx_vnni_set, avx512_vnni_set;

static bool has(unsigned word, unsigned bits) {
  return (word & bits) == bits;
}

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
#else
extern const InstructionSet neon_dot_set, neon_i8mm_set;

#ifdef _WIN32
#include <windows.h>

static bool has_dot_products(void) {
  return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE);
}

/** Only the latest Windows has a flag for them, but all copy ID_AA64ISAR1_EL1 into the registry. */
static bool has_matrix_products(void) {
  uint64_t features = 0;
  DWORD size = sizeof features;
  return RegGetValueA(HKEY_LOCAL_MACHINE, "HARDWARE\\DESCRIPTION\\System\\CentralProcessor\\0",
                      "CP 4031", RRF_RT_REG_QWORD, NULL, &features, &size) == ERROR_SUCCESS &&
         (features >> 52 & 0xf) != 0;
}
#else
#include <asm/hwcap.h>
#include <sys/auxv.h>

static bool has_dot_products(void) {
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}

static bool has_matrix_products(void) {
  return getauxval(AT_HWCAP2) & HWCAP2_I8MM;
}
#endif

static size_t list_sets(const InstructionSet *sets[]) {
  if (!has_dot_products()) return 0;
  sets[0] = &neon_dot_set;
  sets[1] = &neon_i8mm_set;
  return has_matrix_products() ? 2 : 1;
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
