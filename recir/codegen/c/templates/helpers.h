/* What works on one register. Each section defines the names that its heading matches, and an export
   holds those that it mentions. The first match wins. $n is the most lanes that the register has,
   $e the type of an element, and $v the type that loading one gives. The scalar target uses only
   the forms for one lane, so those have to compile as ISO C. */

//# rc_{e}x1
typedef rc_$e rc_${e}x1;

//# rc_{e}x{n}
typedef rc_$e rc_${e}x$n __attribute__((vector_size(RC_LANES($n) * sizeof(rc_$e))));

//# rc_{e}x{n}_at
typedef rc_${e}x$n rc_${e}x${n}_at RC_ATTRIBUTE(aligned(sizeof(rc_$e)), may_alias);

//# RC_LANES_x{n}
#if RC_LANES($n) == $n
#define RC_LANES_x$n RC_LIST$n
#elif RC_LANES($n) == 8
#define RC_LANES_x$n RC_LIST8
#else
#define RC_LANES_x$n RC_LIST4
#endif

//# rc_splat_{e}x1
#define rc_splat_${e}x1(a) (a)

//# rc_splat_{e}x{n}
#define rc_splat_${e}x$n(a) (__extension__(rc_${e}x$n){RC_LANES_x$n(RC_SAME, a)})

//# rc_between_x{n}
RC_INLINE rc_i32x$n rc_between_x$n(rc_i64 start, rc_i64 stop) {
#define RC_LANE(lane, a) lane
  const rc_i32x$n lanes = {RC_LANES_x$n(RC_LANE, )};
#undef RC_LANE
  return (lanes >= (int)start) & (lanes < (int)stop);
}

//# rc_all_x{n}
RC_INLINE rc_bool rc_all_x$n(rc_i32x$n mask) {
#if defined(__AVX512F__) && RC_LANES($n) == 16
  return __builtin_ia32_cmpd512_mask(mask, mask ^ mask, 0, 0xFFFF) == 0;
#elif RC_AVX && RC_LANES($n) == 8
  return __builtin_ia32_movmskps256((rc_f32x$n)mask) == 0xFF;
#elif defined(RC_X86) && RC_LANES($n) == 4
  return __builtin_ia32_movmskps((rc_f32x$n)mask) == 0xF;
#else
  typedef rc_i64 pairs __attribute__((vector_size(sizeof mask)));
  rc_i64 both = -1;
  for (int at = 0; at < RC_LANES($n) / 2; at++) both &= ((pairs)mask)[at];
  return both == -1;
#endif
}

//# rc_fence_x{n}
/* Hides where a value comes from, so that no test on it is taken for a minimum or a maximum. */
RC_INLINE rc_f32x$n rc_fence_x$n(rc_f32x$n x) {
#if defined(__AVX512F__) && RC_LANES($n) == 16
  __asm__("" : "+v"(x));
#elif RC_AVX && RC_LANES($n) == 8
  __asm__("" : "+x"(x));
#elif defined(RC_X86) && (RC_LANES($n) == 1 || RC_LANES($n) == 4)
  __asm__("" : "+x"(x));
#elif defined(RC_ARM64) && RC_LANES($n) <= 4
  __asm__("" : "+w"(x));
#elif defined(RC_ARM32)
  __asm__("" : "+t"(x));
#elif defined(RC_RISCV)
  __asm__("" : "+f"(x));
#elif defined(RC_WASM) && (RC_LANES($n) == 1 || (defined(__wasm_simd128__) && RC_LANES($n) == 4))
  __asm__("" : "+r"(x));
#else
  volatile rc_f32x$n stored = x;
  x = stored;
#endif
  return x;
}

//# rc_long_sqrt
/* Digit by digit, with one more than a float has. No root lies halfway between two floats. */
RC_NOINLINE float rc_long_sqrt(float x) {
  const rc_i32 bits = rc_i32_of_bits(x);
  rc_i32 field = bits >> 23, rest = (bits & 0x7FFFFF) | (field != 0) << 23, root = 0;
  if (x == 0) return rc_f32_of_bits(bits < 0 ? -0x7FFFFFFF - 1 : 0); /* or a flushed subnormal */
  if (bits < 0 || field == 255) return rc_f32_of_bits(bits == 0x7F800000 ? bits : 0x7FC00000);
  for (field += field == 0; rest < 0x800000; field--) rest <<= 1;
  rest <<= field & 1 ? 1 : 2;
  for (rc_i32 digit = 1 << 24; digit; digit >>= 1, rest <<= 1)
    if (2 * root + digit <= rest) rest -= 2 * root + digit, root += digit;
  return rc_f32_of_bits((((field + 125) >> 1) << 23) + ((root + 1) >> 1));
}

//# rc_abs_f32
RC_INLINE float rc_abs_f32(float x) {
#ifdef RC_GNU
  return __builtin_fabsf(x);
#else
  return rc_f32_of_bits(rc_i32_of_bits(x) & 0x7FFFFFFF);
#endif
}

//# rc_abs_f64
#define rc_abs_f64(x) rc_f64_of_bits(rc_i64_of_bits(x) & 0x7FFFFFFFFFFFFFFFLL)

//# rc_sqrt_x1
RC_INLINE float rc_sqrt_x1(float x) {
#if RC_AVX
  __asm__("vsqrtss %0, %0, %0" : "+x"(x));
#elif defined(RC_X86)
  __asm__("sqrtss %0, %0" : "+x"(x));
#elif defined(RC_ARM64)
  __asm__("fsqrt %s0, %s0" : "+w"(x));
#elif defined(RC_ARM32)
  __asm__("vsqrt.f32 %0, %0" : "+t"(x));
#elif defined(RC_RISCV)
  __asm__("fsqrt.s %0, %0" : "+f"(x));
#elif defined(RC_WASM)
  __asm__("local.get %1\n f32.sqrt\n local.set %0" : "=r"(x) : "r"(x));
#else
  x = rc_long_sqrt(x);
#endif
  return x;
}

//# rc_sqrt_x{n}
/* The instruction itself, since __builtin_sqrtf calls libm to set errno. */
RC_INLINE rc_f32x$n rc_sqrt_x$n(rc_f32x$n x) {
#if defined(__AVX512F__) && RC_LANES($n) == 16
  __asm__("vsqrtps %0, %0" : "+v"(x));
#elif RC_AVX && (RC_LANES($n) == 8 || RC_LANES($n) == 4)
  __asm__("vsqrtps %0, %0" : "+x"(x));
#elif defined(RC_X86) && RC_LANES($n) == 4
  __asm__("sqrtps %0, %0" : "+x"(x));
#elif defined(RC_ARM64) && RC_LANES($n) == 4
  __asm__("fsqrt %0.4s, %0.4s" : "+w"(x));
#elif defined(__wasm_simd128__) && RC_LANES($n) == 4
  x = __builtin_wasm_sqrt_f32x4(x);
#else
  for (int at = 0; at < RC_LANES($n); at++) x[at] = rc_sqrt_x1(x[at]);
#endif
  return x;
}

//# rc_lookup_x1
RC_INLINE float rc_lookup_x1(const float *table, int at) { return table[at & 15]; }

//# rc_lookup_x{n}
RC_INLINE rc_f32x$n rc_lookup_x$n(const float *table, rc_i32x$n at) {
#if defined(__AVX512F__) && RC_LANES($n) == 16 && defined(__clang__)
  return __builtin_ia32_permvarsf512(*(const rc_f32x${n}_at *)table, at);
#elif defined(__AVX512F__) && RC_LANES($n) == 16
  return __builtin_shuffle(*(const rc_f32x${n}_at *)table, at);
#elif RC_AVX2 && RC_LANES($n) == 8
  const rc_f32x$n low = __builtin_ia32_permvarsf256(*(const rc_f32x${n}_at *)table, at);
  const rc_f32x$n high = __builtin_ia32_permvarsf256(*(const rc_f32x${n}_at *)(table + 8), at);
  return __builtin_ia32_blendvps256(low, high, (rc_f32x$n)((rc_u32x$n)at << 28));
#else
#define RC_LANE(lane, a) table[at[lane]]
  at &= 15;
  const rc_f32x$n found = {RC_LANES_x$n(RC_LANE, )};
#undef RC_LANE
  return found;
#endif
}

//# rc_dot_x1
/* The four bytes of codes, times the signed halves of even and odd in turn. */
RC_INLINE rc_i32 rc_dot_x1(rc_i32 codes, rc_i32 even, rc_i32 odd) {
#define RC_TERM(byte, half) \
  (rc_i32)((rc_u32)codes >> byte & 255) * ((rc_i32)(((half) & 0xFFFF) ^ 0x8000) - 0x8000)
  return RC_TERM(0, (rc_u32)even) + RC_TERM(8, (rc_u32)odd) + RC_TERM(16, (rc_u32)even >> 16) +
         RC_TERM(24, (rc_u32)odd >> 16);
#undef RC_TERM
}

//# rc_dot_x{n}
RC_INLINE rc_i32x$n rc_dot_x$n(rc_i32x$n codes, rc_i32x$n even, rc_i32x$n odd) {
#if defined(__AVX512BW__) && RC_LANES($n) == 16
#define RC_PAIRS(sum, x, y) __asm__("vpmaddwd {%2, %1, %0|%0, %1, %2}" : "=v"(sum) : "v"(x), "v"(y))
#elif RC_AVX2 && RC_LANES($n) == 8
#define RC_PAIRS(sum, x, y) sum = __builtin_ia32_pmaddwd256(x, y)
#elif defined(RC_X86) && RC_LANES($n) == 4
#define RC_PAIRS(sum, x, y) sum = __builtin_ia32_pmaddwd128(x, y)
#elif defined(RC_ARM64) && RC_LANES($n) == 4
#define RC_PAIRS(sum, x, y) { \
  rc_i32x$n upper; \
  __asm__("smull %0.4s, %2.4h, %3.4h\n smull2 %1.4s, %2.8h, %3.8h\n addp %0.4s, %0.4s, %1.4s" \
          : "=&w"(sum), "=&w"(upper) : "w"(x), "w"(y)); }
#elif defined(__wasm_simd128__) && RC_LANES($n) == 4
#define RC_PAIRS(sum, x, y) sum = __builtin_wasm_dot_s_i32x4_i16x8(x, y)
#else
#define RC_LOW(x) ((rc_i32x$n)((rc_u32x$n)(x) << 16) >> 16)
#define RC_PAIRS(sum, x, y) sum = RC_LOW(x) * RC_LOW(y) + ((rc_i32x$n)(x) >> 16) * ((rc_i32x$n)(y) >> 16)
#endif
  typedef short halves __attribute__((vector_size(sizeof codes)));
  typedef unsigned short pairs __attribute__((vector_size(sizeof codes)));
  rc_i32x$n first, second;
  RC_PAIRS(first, (halves)((pairs)codes & 255), (halves)even);
  RC_PAIRS(second, (halves)((pairs)codes >> 8), (halves)odd);
#undef RC_PAIRS
#undef RC_LOW
  return first + second;
}

//# rc_load_f16x1
#define rc_load_f16x1(p) rc_widen_half_x1(*(const rc_f16x1_at *)(p))

//# rc_load_f16x{n}
RC_INLINE rc_f32x$n rc_load_f16x$n(const rc_f16 *p) {
#if RC_F16C && RC_LANES($n) >= 4 && (RC_LANES($n) <= 8 || defined(__AVX512F__))
  rc_f32x$n x;
  __asm__("vcvtph2ps {%1, %0|%0, %1}" : "=x"(x) : "m"(*(const rc_f16x${n}_at *)p));
  return x;
#elif defined(RC_ARM64) && RC_LANES($n) == 4
  rc_f32x$n x;
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(*(const rc_f16x${n}_at *)p));
  return x;
#else
  return rc_widen_half_x$n(__builtin_convertvector(*(const rc_f16x${n}_at *)p, rc_i32x$n));
#endif
}

//# rc_load_bf16x1
#define rc_load_bf16x1(p) rc_f32_of_bits((rc_i32)((rc_u32)*(const rc_bf16x1_at *)(p) << 16))

//# rc_load_i8x1
#define rc_load_i8x1(p) ((float)*(p))

//# RC_EXTEND_bf16
#define RC_EXTEND_bf16 "vpmovzxwd"

//# RC_EXTEND_i8
#define RC_EXTEND_i8 "vpmovsxbd"

//# rc_widen_bf16x{n}
#define rc_widen_bf16x$n(x) ((rc_f32x$n)((rc_u32x$n)(x) << 16))

//# rc_widen_i8x{n}
#define rc_widen_i8x$n(x) __builtin_convertvector(x, rc_f32x$n)

//# rc_load_(?P<e>bf16|i8)x{n}
RC_INLINE rc_f32x$n rc_load_${e}x$n(const rc_$e *p) {
#if RC_AVX2 && RC_LANES($n) >= 4 && (RC_LANES($n) <= 8 || defined(__AVX512F__))
  rc_i32x$n x; /* GCC 12 would widen it lane by lane */
  __asm__(RC_EXTEND_$e " {%1, %0|%0, %1}" : "=x"(x) : "m"(*(const rc_${e}x${n}_at *)p));
#else
  const rc_i32x$n x = __builtin_convertvector(*(const rc_${e}x${n}_at *)p, rc_i32x$n);
#endif
  return rc_widen_${e}x$n(x);
}

//# RC_HIDES_LOADS
/* Where it builds a vector of a loaded float, Clang 14 for WebAssembly loads that float again, and
   may do so after a later store. So it must not see that a value was loaded. */
#if defined(RC_WASM) && defined(__wasm_simd128__)
#define RC_HIDES_LOADS 1
#else
#define RC_HIDES_LOADS 0
#endif

//# rc_load_f32x{n}
#if !RC_HIDES_LOADS
#define rc_load_f32x$n(p) (*(const rc_f32x${n}_at *)(p))
#elif RC_LANES($n) == 2
#define rc_load_f32x$n(p) (__extension__(rc_f32x$n){rc_load_f32x1(p), rc_load_f32x1((p) + 1)})
#else
#define rc_load_f32x$n(p) rc_fence_x$n(*(const rc_f32x${n}_at *)(p))
#endif

//# rc_load_{e}x{n}
#define rc_load_${e}x$n(p) (*(const rc_${e}x${n}_at *)(p))

//# rc_load_part_{e}x1
RC_INLINE rc_$v rc_load_part_${e}x1(const rc_$e *p, rc_i64 start, rc_i64 stop) {
  return start <= 0 && stop > 0 ? rc_load_${e}x1(p) : 0;
}

//# rc_load_part_{e}x{n}
RC_INLINE rc_${v}x$n rc_load_part_${e}x$n(const rc_$e *p, rc_i64 start, rc_i64 stop) {
  if (start <= 0 && stop >= RC_LANES($n)) return rc_load_${e}x$n(p);
  if (stop <= 0 || start >= RC_LANES($n)) return rc_splat_${v}x$n(0);
#if $is_f32 && defined(__AVX512F__) && RC_LANES($n) == 16
  const rc_i32x$n mask = rc_between_x$n(start, stop), none = mask ^ mask;
  return __builtin_ia32_loadups512_mask(
      p, (rc_f32x$n)none, __builtin_ia32_cmpd512_mask(mask, none, 4, 0xFFFF));
#elif $is_f32 && RC_AVX && RC_LANES($n) == 8
  return __builtin_ia32_maskloadps256((const rc_f32x$n *)(const void *)p, rc_between_x$n(start, stop));
#elif $is_f32 && RC_AVX && RC_LANES($n) == 4
  return __builtin_ia32_maskloadps((const rc_f32x$n *)(const void *)p, rc_between_x$n(start, stop));
#else
#if $is_f32 && RC_HIDES_LOADS /* Clang 14 never finishes if it sees zeros beside hidden lanes */
#define RC_LANE(lane, a) rc_fence_x1(start <= lane && lane < stop ? rc_load_f32x1(p + lane) : 0)
#else
#define RC_LANE(lane, a) (start <= lane && lane < stop ? rc_load_${e}x1(p + lane) : 0)
#endif
  const rc_${v}x$n some = {RC_LANES_x$n(RC_LANE, )};
#undef RC_LANE
  return some;
#endif
}

//# rc_gather_{e}x1
RC_INLINE rc_$v rc_gather_${e}x1(const rc_$e *p, int at, int mask) {
  return mask ? rc_load_${e}x1(p + at) : 0;
}

//# rc_gather_{e}x{n}
RC_INLINE rc_${v}x$n rc_gather_${e}x$n(const rc_$e *p, rc_i32x$n at, rc_i32x$n mask) {
#define RC_LANE(lane, a) (mask[lane] ? rc_load_${e}x1(p + at[lane]) : 0)
  const rc_${v}x$n some = {RC_LANES_x$n(RC_LANE, )};
#undef RC_LANE
  return some;
}

//# rc_store_{e}x{n}
#define rc_store_${e}x$n(p, x) (*(rc_${e}x${n}_at *)(p) = (x))

//# rc_store_part_{e}x1
RC_INLINE void rc_store_part_${e}x1(rc_$e *p, rc_$e x, rc_i64 start, rc_i64 stop) {
  if (start <= 0 && stop > 0) rc_store_${e}x1(p, x);
}

//# rc_store_part_{e}x{n}
RC_INLINE void rc_store_part_${e}x$n(rc_$e *p, rc_${e}x$n x, rc_i64 start, rc_i64 stop) {
  if (start <= 0 && stop >= RC_LANES($n)) {
    rc_store_${e}x$n(p, x);
    return;
  }
#if $is_f32 && defined(__AVX512F__) && RC_LANES($n) == 16
  const rc_i32x$n mask = rc_between_x$n(start, stop);
  __builtin_ia32_storeups512_mask(p, x, __builtin_ia32_cmpd512_mask(mask, mask ^ mask, 4, 0xFFFF));
#else
#if $is_f32 && RC_AVX && RC_LANES($n) == 8
  if (!__builtin_constant_p(start) || !__builtin_constant_p(stop)) {
    __builtin_ia32_maskstoreps256((rc_f32x$n *)(void *)p, rc_between_x$n(start, stop), x);
    return;
  }
#endif
#define RC_LANE(lane, a) \
  (start <= lane && lane < stop ? (void)rc_store_${e}x1(p + lane, x[lane]) : (void)0)
  RC_LANES_x$n(RC_LANE, );
#undef RC_LANE
#endif
}
