// kernel32.dll as an emulated x64 program sees it on an Arm PC.
#include <stdint.h>

int IsWow64Process2(intptr_t process, uint16_t *own, uint16_t *native) {
  if (process != -1) return 0;
  *own = 0;
  *native = 0xaa64;
  return 1;
}
