/* What driver.c's main does, for ARM and RISC-V with no system and no library at all. qemu serves
   the files `request` and `answer` by semihosting. FLOATS is the size of both together. */
#include <stddef.h>

void drive(float *memory);

enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x18, SUCCESS = 0x20026 };

static size_t ask(size_t what, const void *arguments) {
#ifdef __riscv
  register size_t result __asm__("a0") = what;
  register const void *given __asm__("a1") = arguments;
  __asm__ volatile(".balign 16\n.option push\n.option norvc\n"
                   "slli zero, zero, 0x1f\nebreak\nsrai zero, zero, 7\n.option pop"
                   : "+r"(result) : "r"(given) : "memory");
#else
  register size_t result __asm__("r0") = what;
  register const void *given __asm__("r1") = arguments;
#if __ARM_ARCH_PROFILE == 'M'
  __asm__ volatile("bkpt 0xAB" : "+r"(result) : "r"(given) : "memory");
#else
  __asm__ volatile("svc 0x123456" : "+r"(result) : "r"(given) : "memory");
#endif
#endif
  return result;
}

static size_t ask_with(size_t what, size_t first, size_t second, size_t third) {
  volatile size_t arguments[3];
  arguments[0] = first, arguments[1] = second, arguments[2] = third;
  return ask(what, (const void *)(size_t)arguments);
}

/* The export must neither heed the caller's mode nor lose it. This one rounds upwards, and on ARM
   it flushes subnormals too. */
static __attribute__((noinline)) int serve(void) {
  static float memory[FLOATS];
  const size_t request = ask_with(OPEN, (size_t) "request", 1, 7);
  const size_t asked = sizeof memory - ask_with(READ, request, (size_t)memory, sizeof memory);
  volatile float one = 1, tiny = 1e-30f;
#ifdef __riscv
  __asm__ volatile("fsrm %0" : : "r"(3) : "memory");
#else
  __asm__ volatile("vmsr fpscr, %0" : : "r"(0x01400000) : "memory");
#endif
  drive(memory);
  const size_t answer = ask_with(OPEN, (size_t) "answer", 5, 6);
  ask_with(WRITE, answer, (size_t)memory + asked, sizeof memory - asked);
  return one + tiny > one;
}

void _start(void) {
#if __ARM_ARCH_PROFILE == 'M'
  *(volatile unsigned *)0xE000ED88 |= 0xFu << 20; /* switches the floating-point unit on */
  __asm__ volatile("dsb\nisb" : : : "memory");
#endif
  ask(EXIT, (const void *)(size_t)(serve() ? SUCCESS : 0));
}

#if __ARM_ARCH_PROFILE == 'M'
static void crash(void) { ask(EXIT, 0); }

/* The top of the stack, and the handlers for a reset and for faults. */
__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {
    (void (*)(void))0x20400000, _start, crash, crash};
#endif
