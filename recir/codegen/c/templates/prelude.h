#if !defined(__GNUC__) && !defined(__clang__)
#error "this file needs the vector extensions of GCC or Clang (on Windows, clang-cl or MinGW)"
#endif
#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || \
    defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__)
#error "-ffast-math, -Ofast and their parts change results: compile this file with -fno-fast-math"
#endif
#if defined(__x86_64__) || (defined(__i386__) && defined(__SSE2_MATH__))
#define RC_X86
#if defined(__FLT_EVAL_METHOD__) && (__FLT_EVAL_METHOD__ == 1 || __FLT_EVAL_METHOD__ == 2)
#error "x87 arithmetic changes results: compile this file with -mfpmath=sse"
#endif
#elif !(defined(__aarch64__) && !defined(__AARCH64EB__)) && !defined(__wasm__)
#error "this file is for x86 with SSE2 arithmetic, little-endian AArch64 and WebAssembly"
#endif

/* a * b + c rounds twice, and no loop becomes a call of memset or memcpy. */
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#pragma clang diagnostic ignored "-Wunused"
#ifdef __AVX512F__ /* or Clang halves the vectors on some CPUs */
#define RC_AS_WRITTEN __attribute__((no_builtin, min_vector_width(512)))
#else
#define RC_AS_WRITTEN __attribute__((no_builtin))
#endif
#define RC_NOT_INLINE __attribute__((noinline))
#define RC_ROLLED _Pragma("clang loop unroll(disable) vectorize(disable) interleave(disable)")
#else
#pragma GCC optimize("fp-contract=off", "no-tree-loop-distribute-patterns", "no-tree-vectorize")
/* GCC 12 may rebase a loop's addresses on 0, take the loop for dead, and drop calls to it. */
#pragma GCC optimize("no-delete-null-pointer-checks")
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized" /* lanes that are never stored */
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#define RC_AS_WRITTEN
#define RC_NOT_INLINE __attribute__((noinline, noclone))
#define RC_ROLLED _Pragma("GCC unroll 1")
#endif
#pragma GCC diagnostic ignored "-Woverlength-strings"
#pragma GCC diagnostic ignored "-Wfloat-equal"
#pragma GCC diagnostic ignored "-Wunused-parameter"

#ifdef __OPTIMIZE__
#define RC_INLINE static inline __attribute__((always_inline, unused)) RC_AS_WRITTEN
#else
#define RC_INLINE static inline __attribute__((unused)) RC_AS_WRITTEN
#endif
#define RC_APART static __attribute__((unused)) RC_NOT_INLINE RC_AS_WRITTEN

/* The floats in a register. Any of 4, 8 and 16 gives the same bits. */
#ifndef RECIR_LANES
#if defined(__AVX512F__)
#define RECIR_LANES 16
#elif defined(__AVX2__)
#define RECIR_LANES 8
#else
#define RECIR_LANES 4
#endif
#endif
#if RECIR_LANES != 4 && RECIR_LANES != 8 && RECIR_LANES != 16
#error "RECIR_LANES must be 4, 8 or 16"
#endif

/* A vector of n lanes is an array of RC_COUNT(n) registers of RC_LANES(n) lanes each.
   RC_EACHn(statement) repeats the statement for each register r. */
#define RC_LANES(n) (((n) & -(n)) < RECIR_LANES ? ((n) & -(n)) : RECIR_LANES)
#define RC_COUNT(n) ((n) / RC_LANES(n))
#define RC_AT(number, ...) { enum { r = number }; __VA_ARGS__; }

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

typedef float rc_f32;
typedef double rc_f64;
typedef int rc_i32, rc_bool;
typedef unsigned rc_u32;
typedef long long rc_i64;
typedef unsigned long long rc_u64;
typedef unsigned short rc_f16, rc_bf16;
typedef signed char rc_i8;
typedef rc_u32 rc_word __attribute__((may_alias));

RC_INLINE rc_i64 rc_min(rc_i64 a, rc_i64 b) { return a < b ? a : b; }
RC_INLINE rc_i64 rc_max(rc_i64 a, rc_i64 b) { return a > b ? a : b; }
RC_INLINE rc_i64 rc_inside(rc_i64 a, rc_i64 size) { return (rc_u64)a < (rc_u64)size; }
RC_INLINE rc_i64 rc_div(rc_i64 a, rc_i64 b) { return (rc_i64)((rc_u64)a / (rc_u64)b); }
RC_INLINE rc_i64 rc_mod(rc_i64 a, rc_i64 b) { return (rc_i64)((rc_u64)a % (rc_u64)b); }
RC_INLINE rc_i64 rc_signed_div(rc_i64 a, rc_i64 b) { return a / b - (a % b < 0); }
RC_INLINE rc_i64 rc_signed_mod(rc_i64 a, rc_i64 b) { return a % b + (a % b < 0 ? b : 0); }

#define RC_BITCAST(to, from) \
  RC_INLINE rc_##to rc_##to##_of_bits(rc_##from given) { \
    union { rc_##from given; rc_##to wanted; } both = {given}; \
    return both.wanted; \
  }
RC_BITCAST(f32, i32)
RC_BITCAST(i32, f32)
RC_BITCAST(f64, i64)
RC_BITCAST(i64, f64)

/* Sets the default floating-point mode, and returns the caller's for rc_leave. */
#if defined(RC_X86)
typedef unsigned rc_mode;
#define RC_MODE (RC_FLUSH_SUBNORMALS ? 0x9FC0u : 0x1F80u)
#define RC_IS_SET(mode) (((mode) & 0xFFC0u) == RC_MODE)
#define RC_GET_MODE(mode) __asm__ volatile("stmxcsr %0" : "=m"(mode))
#define RC_SET_MODE(mode) __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory")
#elif defined(__aarch64__)
typedef rc_u64 rc_mode;
#define RC_MODE (RC_FLUSH_SUBNORMALS ? 1u << 24 : 0u)
#define RC_IS_SET(mode) ((mode) == RC_MODE)
#define RC_GET_MODE(mode) __asm__ volatile("mrs %0, fpcr" : "=r"(mode))
#define RC_SET_MODE(mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory")
#elif RC_FLUSH_SUBNORMALS
#error "WebAssembly cannot flush subnormals: export again without flush_subnormals"
#else
typedef unsigned rc_mode;
#define RC_MODE 0u
#define RC_IS_SET(mode) ((mode) == RC_MODE)
#define RC_GET_MODE(mode) ((mode) = RC_MODE)
#define RC_SET_MODE(mode) ((void)(mode))
#endif

RC_INLINE rc_mode rc_enter(void) {
  rc_mode theirs, ours = RC_MODE;
  RC_GET_MODE(theirs);
  if (!RC_IS_SET(theirs)) RC_SET_MODE(ours);
  return theirs;
}

RC_INLINE void rc_leave(rc_mode theirs) {
  if (!RC_IS_SET(theirs)) RC_SET_MODE(theirs);
}

/* Copies 32-bit words, or clears them if there is no source. */
RC_APART void rc_copy(void *target, const void *source, size_t words) {
  typedef rc_word four __attribute__((vector_size(16), aligned(4), may_alias));
  const four none = {0, 0, 0, 0};
  size_t at = 0;
  for (; at < words / 4; at++) ((four *)target)[at] = source ? ((const four *)source)[at] : none;
  for (at *= 4; at < words; at++)
    ((rc_word *)target)[at] = source ? ((const rc_word *)source)[at] : 0;
}
