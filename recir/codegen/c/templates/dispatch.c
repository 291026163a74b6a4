/* The kernels once more, for a build that may not count on AVX2 and can still choose it. */
#ifdef RC_DISPATCH
#undef RC_IN_AVX2
#undef RC_TARGET
#define RC_IN_AVX2 1
#define RC_TARGET __attribute__((target("avx2,f16c")))

$kernels
#undef RC_IN_AVX2
#undef RC_TARGET
#define RC_IN_AVX2 0
#define RC_TARGET

/* The CPU is asked once, as the program or library is loaded, since a hypervisor takes microseconds
   to answer. A call that comes even earlier gets the same bits from SSE2. */
static int rc_has_avx2;

__attribute__((constructor)) static void rc_ask_cpu(void) {
  const unsigned needed = 7u << 27; /* OSXSAVE, AVX and F16C */
  unsigned leaves, a, b, c, d;
  __asm__("cpuid" : "=a"(leaves), "=b"(b), "=c"(c), "=d"(d) : "a"(0), "c"(0));
  __asm__("cpuid" : "=a"(a), "=b"(b), "=c"(c), "=d"(d) : "a"(1), "c"(0));
  if (leaves < 7 || (c & needed) != needed) return;
  __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
  if ((a & 6) != 6) return; /* the system does not save the registers */
  __asm__("cpuid" : "=a"(a), "=b"(b), "=c"(c), "=d"(d) : "a"(7), "c"(0));
  rc_has_avx2 = b >> 5 & 1;
}

#define RC_DISPATCHED(kernel) (rc_has_avx2 ? kernel##_avx2 : kernel)
#else
#define RC_DISPATCHED(kernel) kernel
#endif
