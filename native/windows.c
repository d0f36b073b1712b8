// What MinGW's start-up code would add to a DLL. Ours links to Windows' own libraries alone.
#ifdef _WIN32
#include <stdarg.h>
#include <stdio.h>

// There are no constructors to run, and no thread-local variables.
int _DllMainCRTStartup(void) {
  return 1;
}

// Windows grows a stack one page at a time, so a function with a large frame first calls one of
// these to touch each page in turn. The frame's size is in rax, or a sixteenth of it in x15.
#ifdef __x86_64__
__attribute__((naked)) void ___chkstk_ms(void) {
  __asm__("push %rcx\n"
          "xor %ecx, %ecx\n"
          "push %rax\n"
          "1: sub $4096, %rcx\n"
          "testb $0, 24(%rsp, %rcx)\n"
          "sub $4096, %rax\n"
          "ja 1b\n"
          "pop %rax\n"
          "pop %rcx\n"
          "ret");
}
#else
__attribute__((naked)) void __chkstk(void) {
  __asm__("mov x16, sp\n"
          "sub x17, x16, x15, lsl 4\n"
          "1: sub x16, x16, 4096\n"
          "ldr wzr, [x16]\n"
          "cmp x16, x17\n"
          "b.hi 1b\n"
          "ret");
}
#endif

// Windows exports the printf family only through this one function.
int vsnprintf(char *text, size_t size, const char *format, va_list values) {
  return __stdio_common_vsprintf(_CRT_INTERNAL_PRINTF_STANDARD_SNPRINTF_BEHAVIOR, text, size,
                                 format, NULL, values);
}

int snprintf(char *text, size_t size, const char *format, ...) {
  va_list values;
  va_start(values, format);
  int length = vsnprintf(text, size, format, values);
  va_end(values);
  return length;
}
#endif
