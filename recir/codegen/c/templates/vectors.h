#ifndef RC_GNU
#error "this file needs the vector extensions of GCC or Clang: export again for the target scalar"
#elif !defined(RC_X86) && !(defined(RC_ARM64) && !defined(__AARCH64EB__)) && !defined(RC_WASM)
#error "this file is for x86, little-endian AArch64 and WebAssembly: export for the target scalar"
#endif
#pragma GCC diagnostic ignored "-Woverlength-strings"

/* The floats in a register. Any of 4, 8 and 16 gives the same bits. */
#ifndef RECIR_LANES
#if defined(__AVX512F__)
#define RECIR_LANES 16
#else
#define RECIR_LANES (RC_AVX2 ? 8 : 4)
#endif
/* GCC for Windows does not align the stack for the wider registers. */
#if defined(__x86_64__) && !RC_AVX2 && defined(__OPTIMIZE__) && \
    (defined(__clang__) || !(defined(_WIN32) || defined(__CYGWIN__)))
#define RC_DISPATCH
#endif
#endif
#if RECIR_LANES != 4 && RECIR_LANES != 8 && RECIR_LANES != 16
#error "RECIR_LANES must be 4, 8 or 16"
#endif

#define RC_ALIGNED __attribute__((aligned(64)))
#define RC_LIST1(F, a) F(0, a)
#define RC_LIST2(F, a) RC_LIST1(F, a), F(1, a)
#define RC_LIST4(F, a) RC_LIST2(F, a), F(2, a), F(3, a)
#define RC_LIST8(F, a) RC_LIST4(F, a), F(4, a), F(5, a), F(6, a), F(7, a)
#define RC_LIST16(F, a) \
  RC_LIST8(F, a), F(8, a), F(9, a), F(10, a), F(11, a), F(12, a), F(13, a), F(14, a), F(15, a)
#define RC_SAME(lane, a) a
#define RC_FROM(lane, a) (a)[lane]
#define RC_SELECT(type, bits, mask, a, b) (type)(((bits)(a) & (mask)) | ((bits)(b) & ~(mask)))
#if defined(__clang__) || __GNUC__ >= 12
#define RC_SHUFFLE(picks, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define RC_SHUFFLE(picks, a, b, ...) __builtin_shuffle(a, b, __extension__(picks){__VA_ARGS__})
#endif

RC_INLINE rc_u64 rc_quotient(rc_u64 a, rc_u64 b) { return a / b; }
RC_INLINE size_t rc_word_quotient(size_t a, size_t b) { return a / b; }

/* Copies 32-bit words, or clears them if there is no source. */
RC_NOINLINE void rc_copy(void *target, const void *source, size_t words) {
  typedef rc_u32 one __attribute__((may_alias));
  typedef rc_u32 four __attribute__((vector_size(16), aligned(4), may_alias));
  const four none = {0, 0, 0, 0};
  size_t at = 0;
  for (; at < words / 4; at++) ((four *)target)[at] = source ? ((const four *)source)[at] : none;
  for (at *= 4; at < words; at++) ((one *)target)[at] = source ? ((const one *)source)[at] : 0;
}
