/* Whatever goes beyond ISO C stands behind a test for the compilers that have it. */
#if defined(__GNUC__) || defined(__clang__)
#define RC_GNU
#endif
#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || \
    defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__)
#error "-ffast-math, -Ofast and their parts change results: compile this file with -fno-fast-math"
#elif defined(_M_FP_FAST)
#error "/fp:fast changes results: compile this file with /fp:precise"
#endif
#if defined(__FLT_EVAL_METHOD__) && (__FLT_EVAL_METHOD__ == 1 || __FLT_EVAL_METHOD__ == 2)
#error "extra precision changes results: on x86, compile this file with -msse2 -mfpmath=sse"
#endif

/* The processor, if the compiler has inline assembly for it. */
#ifdef RC_GNU
#if defined(__x86_64__) || (defined(__i386__) && defined(__SSE2_MATH__))
#define RC_X86
#elif defined(__aarch64__)
#define RC_ARM64
#elif defined(__arm__) && defined(__ARM_FP)
#define RC_ARM32
#elif defined(__riscv_flen)
#define RC_RISCV
#elif defined(__wasm__)
#define RC_WASM
#endif
#endif

/* The instructions that a function may use. RC_IN_AVX2 is 1, and RC_TARGET is an attribute, in
   the copy of the kernels that runs only on a CPU with AVX2. */
#define RC_IN_AVX2 0
#define RC_TARGET
#if defined(RC_X86) && defined(__AVX__)
#define RC_AVX 1
#else
#define RC_AVX RC_IN_AVX2
#endif
#if defined(RC_X86) && defined(__AVX2__)
#define RC_AVX2 1
#else
#define RC_AVX2 RC_IN_AVX2
#endif
#if defined(RC_X86) && defined(__F16C__)
#define RC_F16C 1
#else
#define RC_F16C RC_IN_AVX2
#endif

/* RC_AS_WRITTEN and the pragmas make a * b + c round twice, and keep loops from becoming calls of
   memset or memcpy. */
#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#pragma clang diagnostic ignored "-Wunused"
#ifdef __AVX512F__ /* or Clang halves the vectors on some CPUs */
#define RC_AS_WRITTEN __attribute__((no_builtin, min_vector_width(512)))
#elif defined(__arm__) && defined(__ARM_NEON) /* Clang would use it, though it flushes subnormals */
#define RC_AS_WRITTEN __attribute__((no_builtin, target("no-neon")))
#elif defined(__ARM_FEATURE_MVE) /* likewise */
#define RC_AS_WRITTEN __attribute__((no_builtin, target("no-mve")))
#else
#define RC_AS_WRITTEN __attribute__((no_builtin))
#endif
#define RC_NEVER_INLINED __attribute__((noinline))
#define RC_NO_UNROLL _Pragma("clang loop unroll(disable) vectorize(disable) interleave(disable)")
#elif defined(__GNUC__)
#pragma GCC optimize("fp-contract=off", "no-tree-loop-distribute-patterns", "no-tree-vectorize")
/* GCC 12 may rebase a loop's addresses on 0, take the loop for dead, and drop calls to it. */
#pragma GCC optimize("no-delete-null-pointer-checks")
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized" /* lanes that are never stored */
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#define RC_AS_WRITTEN
#define RC_NEVER_INLINED __attribute__((noinline, noclone))
#define RC_NO_UNROLL _Pragma("GCC unroll 1")
#elif defined(_MSC_VER)
#pragma float_control(precise, on)
#pragma fp_contract(off)
#define RC_AS_WRITTEN
#define RC_NEVER_INLINED __declspec(noinline)
#define RC_NO_UNROLL
#else
#pragma STDC FP_CONTRACT OFF
#define RC_AS_WRITTEN
#define RC_NEVER_INLINED
#define RC_NO_UNROLL
#endif

#ifdef RC_GNU
#pragma GCC diagnostic ignored "-Wfloat-equal"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define RC_ATTRIBUTE(...) __attribute__((__VA_ARGS__))
#define RC_LIKELY(test) __builtin_expect(test, 1)
#else
#define RC_ATTRIBUTE(...)
#define RC_LIKELY(test) (test)
#endif
#ifdef __cplusplus
#define RC_RESTRICT __restrict
#else
#define RC_RESTRICT restrict
#endif
#ifdef __OPTIMIZE__
#define RC_INLINE static inline RC_ATTRIBUTE(always_inline, unused) RC_AS_WRITTEN RC_TARGET
#else
#define RC_INLINE static inline RC_ATTRIBUTE(unused) RC_AS_WRITTEN RC_TARGET
#endif
#define RC_NOINLINE static RC_ATTRIBUTE(unused) RC_NEVER_INLINED RC_AS_WRITTEN RC_TARGET

/* A vector of n lanes is an array of RC_COUNT(n) registers of RC_LANES(n) lanes each.
   RC_EACHn(statement) repeats the statement for each register r. */
#define RC_LANES(n) (((n) & -(n)) < RECIR_LANES ? ((n) & -(n)) : RECIR_LANES)
#define RC_COUNT(n) ((n) / RC_LANES(n))
#define RC_AT(number, ...) { enum { r = number }; __VA_ARGS__; }

typedef float rc_f32;
typedef double rc_f64;
typedef int rc_i32, rc_bool;
typedef unsigned rc_u32;
typedef long long rc_i64;
typedef unsigned long long rc_u64;
typedef unsigned short rc_f16, rc_bf16;
typedef signed char rc_i8;
typedef ptrdiff_t rc_index; /* for a number that is known to fit 32 bits */
typedef char rc_needs_32_bits[sizeof(int) == 4 && sizeof(size_t) >= 4 ? 1 : -1];

#define RC_BITCAST(to, from) \
  RC_INLINE rc_##to rc_##to##_of_bits(rc_##from given) { \
    union { rc_##from given; rc_##to wanted; } both; \
    both.given = given; \
    return both.wanted; \
  }
RC_BITCAST(f32, i32)
RC_BITCAST(i32, f32)
RC_BITCAST(f64, i64)
RC_BITCAST(i64, f64)

/* The floating-point mode: the bits of it that matter, and what they have to be. */
#if RC_FLUSH_SUBNORMALS && defined(__wasm__)
#error "WebAssembly cannot flush subnormals: export again without flush_subnormals"
#elif RC_FLUSH_SUBNORMALS && defined(__riscv)
#error "RISC-V cannot flush subnormals: export again without flush_subnormals"
#endif
#if defined(RC_X86) || defined(_M_X64)
typedef unsigned rc_mode;
#define RC_MODE_BITS 0xFFC0u
#define RC_MODE (RC_FLUSH_SUBNORMALS ? 0x9FC0u : 0x1F80u)
#ifdef RC_X86
#define RC_GET_MODE(mode) __asm__ volatile("stmxcsr %0" : "=m"(mode))
#define RC_SET_MODE(mode) __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory")
#else
#include <xmmintrin.h>
#define RC_GET_MODE(mode) ((mode) = _mm_getcsr())
#define RC_SET_MODE(mode) _mm_setcsr(mode)
#endif
#elif defined(RC_ARM64)
typedef rc_u64 rc_mode;
#define RC_MODE_BITS (~0ull)
#define RC_MODE (RC_FLUSH_SUBNORMALS ? 1u << 24 : 0u)
#define RC_GET_MODE(mode) __asm__ volatile("mrs %0, fpcr" : "=r"(mode))
#define RC_SET_MODE(mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory")
#elif defined(RC_ARM32)
typedef unsigned rc_mode;
#define RC_MODE_BITS 0x03C09F00u
#define RC_MODE (RC_FLUSH_SUBNORMALS ? 1u << 24 : 0u)
#define RC_GET_MODE(mode) __asm__ volatile("vmrs %0, fpscr" : "=r"(mode))
#define RC_SET_MODE(mode) __asm__ volatile("vmsr fpscr, %0" : : "r"(mode) : "memory")
#elif defined(RC_RISCV)
typedef unsigned long rc_mode;
#define RC_MODE_BITS 7ul
#define RC_MODE 0u
#define RC_GET_MODE(mode) __asm__ volatile("frrm %0" : "=r"(mode))
#define RC_SET_MODE(mode) __asm__ volatile("fsrm %0" : : "r"(mode) : "memory")
#else /* there is one mode, or it is left to the self-test */
typedef unsigned rc_mode;
#define RC_MODE_BITS 0u
#define RC_MODE 0u
#define RC_GET_MODE(mode) ((mode) = 0)
#define RC_SET_MODE(mode) ((void)(mode))
#endif

/* Sets the mode, and returns the caller's for rc_leave. */
RC_INLINE rc_mode rc_enter(void) {
  rc_mode theirs, ours;
  RC_GET_MODE(theirs);
  ours = (theirs & ~RC_MODE_BITS) | RC_MODE;
  if (ours != theirs) RC_SET_MODE(ours);
  return theirs;
}

RC_INLINE void rc_leave(rc_mode theirs) {
  if ((theirs & RC_MODE_BITS) != RC_MODE) RC_SET_MODE(theirs);
}
