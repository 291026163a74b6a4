#undef RECIR_LANES
#define RECIR_LANES 1
#define RC_ALIGNED

/* Where the processor has floats and no doubles, the compiler would call its library for those. */
#ifndef RECIR_SOFT_DOUBLE
#if (defined(__ARM_FP) && !(__ARM_FP & 8)) || (defined(__riscv_flen) && __riscv_flen == 32)
#define RECIR_SOFT_DOUBLE 1
#else
#define RECIR_SOFT_DOUBLE 0
#endif
#endif

/* Long division, since a 32-bit processor has no instruction for it. Neither exceeds 2^63. */
RC_NOINLINE rc_u64 rc_quotient(rc_u64 a, rc_u64 b) {
  rc_u64 rest = 0;
  for (int bit = 0; bit < 64; bit++) {
    rest = rest << 1 | a >> 63;
    a <<= 1;
    if (rest >= b) rest -= b, a |= 1;
  }
  return a;
}

/* Without the volatile, Clang may move the division into a 64-bit sum, and call a library for it. */
RC_INLINE size_t rc_word_quotient(size_t a, size_t b) {
  volatile size_t quotient = a / b;
  return quotient;
}

/* Copies 32-bit words, or clears them if there is no source. No compiler makes a call of this. */
RC_NOINLINE void rc_copy(void *target, const void *source, size_t words) {
  volatile unsigned char *bytes = (volatile unsigned char *)target;
  for (size_t at = 0; at < 4 * words; at++)
    bytes[at] = source ? ((const unsigned char *)source)[at] : 0;
}
