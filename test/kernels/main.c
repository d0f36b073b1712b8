// Checks every instruction set that this processor runs: `check SEED PERCENT` draws that share of
// the cases. It prints one line, which is JSON if all is well. This file and support.c run on any
// processor.
#include <stdlib.h>

#include "check.h"

static const char *const NAMES[] = {"avx512-vnni", "avx-vnni", "avx2", "neon-i8mm", "neon-dot"};

const InstructionSet *sets[COUNT(NAMES) + 1];

static const struct {
  void (*check)(size_t number);
  size_t cases;
} CHECKS[] = {
    {check_sharing, 50},         {check_linear, 400},     {check_round, 40},
    {check_attention, 60},       {check_convolution, 40}, {check_delta_rule, 60},
    {check_shortlist, 200},      {check_quantize, 90},    {check_tiled_linear, 300},
    {check_repack, 52},          {check_updates, 60},     {check_experts, 133},
    {check_cross_attention, 15},
};

static int check_all(int count, char **words) {
  if (count != 3) return 2;
  char names[100] = "", line[200];
  for (size_t at = 0, found = 0, length = 0; at < COUNT(NAMES); at++) {
    if (!(sets[found] = stagecoach_find_set(NAMES[at]))) continue;
    length += snprintf(names + length, sizeof names - length, "%s\"%s\"", found ? "," : "",
                       sets[found]->name);
    found++;
  }
  for (size_t kind = 0; sets[0] && kind < COUNT(CHECKS); kind++) {
    size_t cases = CHECKS[kind].cases;
    for (size_t done = 0; done < cases * atoi(words[2]) / 100; done++) {
      // Steps of a prime spread a small share over all kinds of case, and still reach each once.
      size_t number = done / cases * cases + done * 37 % cases;
      start_case((uint64_t)atoi(words[1]) << 32 | kind << 24 | number);
      CHECKS[kind].check(number);
    }
  }
  snprintf(line, sizeof line, "{\"sets\":[%s],\"digest\":\"%016llx\"}", names,
           (unsigned long long)digest);
  puts(line);
  return 0;
}

#ifdef _WIN32
#include <corecrt_startup.h>

// Like the library, this is linked without MinGW's start-up code.
void wWinMainCRTStartup(void) {
  _configure_narrow_argv(_crt_argv_unexpanded_arguments);
  exit(check_all(__argc, __argv));
}
#else
int main(int count, char **words) {
  return check_all(count, words);
}
#endif
