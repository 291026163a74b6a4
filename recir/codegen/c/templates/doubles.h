/* Arithmetic on doubles for the scalar target, in sections like those of helpers.h. With
   RECIR_SOFT_DOUBLE it is done on integers, with constant shifts alone, and rounds as IEEE 754 does. */

//# RC_F64_INFINITY
#define RC_F64_INFINITY 0x7FF0000000000000ull

//# RC_F64_NAN
#define RC_F64_NAN rc_f64_of_bits(0x7FF8000000000000ll)

//# rc_f64_abs_bits
RC_INLINE rc_u64 rc_f64_abs_bits(double x) { return (rc_u64)rc_i64_of_bits(x) << 1 >> 1; }

//# rc_f64_is_negative
RC_INLINE int rc_f64_is_negative(double x) { return rc_i64_of_bits(x) < 0; }

//# rc_f64_signed
RC_INLINE double rc_f64_signed(rc_u64 size, int is_negative) {
  return rc_f64_of_bits((rc_i64)(size | (rc_u64)is_negative << 63));
}

//# rc_f64_shifted
/* Shifts to the right, and sets the lowest bit if anything was lost. */
RC_NOINLINE rc_u64 rc_f64_shifted(rc_u64 digits, int places) {
  if (places > 64) places = 64;
  for (; places >= 8; places -= 8) digits = digits >> 8 | ((digits & 255) != 0);
  for (; places > 0; places--) digits = digits >> 1 | (digits & 1);
  return digits;
}

//# rc_f64_digits
/* A finite magnitude above 0 is the result times 2^*exponent, and the result's top bit is bit 62. */
RC_NOINLINE rc_u64 rc_f64_digits(rc_u64 size, int *exponent) {
  const int field = (int)(size >> 52);
  rc_u64 digits = size << 12 >> 2 | (rc_u64)(field != 0) << 62;
  for (*exponent = (field ? field : 1) - 1085; !(digits >> 62); --*exponent) digits <<= 1;
  return digits;
}

//# rc_f64_rounded
/* The bits of the double, or of the float, that is nearest to digits * 2^exponent. */
RC_NOINLINE rc_u64 rc_f64_rounded(rc_u64 digits, int exponent, int is_float) {
  const int most = is_float ? 255 : 2047;
  int field = exponent + 63 + most / 2;
  if (!digits) return 0;
  for (; !(digits >> 56); field -= 8) digits <<= 8;
  for (; !(digits >> 63); field--) digits <<= 1;
  if (field >= most) return is_float ? 0x7F800000 : RC_F64_INFINITY;
  if (RC_FLUSH_SUBNORMALS && field < 1) return 0;
  digits = rc_f64_shifted(digits, (is_float ? 38 : 9) + (field < 1 ? 1 - field : 0));
  digits = (digits + 1 + (digits >> 2 & 1)) >> 2;
  if (field < 1) return digits;
  return digits + (is_float ? (rc_u32)(field - 1) << 23 : (rc_u64)((rc_u32)(field - 1) << 20) << 32);
}

//# rc_f64_add
#if RECIR_SOFT_DOUBLE
RC_NOINLINE double rc_f64_add(double a, double b) {
  const int swaps = rc_f64_abs_bits(a) < rc_f64_abs_bits(b);
  const rc_u64 large = rc_f64_abs_bits(swaps ? b : a), small = rc_f64_abs_bits(swaps ? a : b);
  const int subtracts = rc_f64_is_negative(a) != rc_f64_is_negative(b);
  int high, low;
  rc_u64 x, y;
  if (subtracts && large == small) return large >= RC_F64_INFINITY ? RC_F64_NAN : 0.0;
  if (large >= RC_F64_INFINITY || !small) return swaps ? b : a;
  x = rc_f64_digits(large, &high);
  y = rc_f64_digits(small, &low);
  y = rc_f64_shifted(y, high - low);
  x = rc_f64_rounded(subtracts ? x - y : x + y, high, 0);
  return rc_f64_signed(x, rc_f64_is_negative(swaps ? b : a));
}
#else
#define rc_f64_add(a, b) ((a) + (b))
#endif

//# rc_f64_sub
#if RECIR_SOFT_DOUBLE
RC_INLINE double rc_f64_sub(double a, double b) {
  return rc_f64_add(a, rc_f64_signed(rc_f64_abs_bits(b), !rc_f64_is_negative(b)));
}
#else
#define rc_f64_sub(a, b) ((a) - (b))
#endif

//# rc_f64_mul
#if RECIR_SOFT_DOUBLE
RC_NOINLINE double rc_f64_mul(double a, double b) {
  const int is_negative = rc_f64_is_negative(a) != rc_f64_is_negative(b);
  rc_u64 x = rc_f64_abs_bits(a), y = rc_f64_abs_bits(b), low, middle, high;
  int first, second;
  if (x > RC_F64_INFINITY || y > RC_F64_INFINITY) return RC_F64_NAN;
  if (x == RC_F64_INFINITY || y == RC_F64_INFINITY)
    return x && y ? rc_f64_signed(RC_F64_INFINITY, is_negative) : RC_F64_NAN;
  if (!x || !y) return rc_f64_signed(0, is_negative);
  x = rc_f64_digits(x, &first);
  y = rc_f64_digits(y, &second);
  low = (x & 0xFFFFFFFF) * (y & 0xFFFFFFFF);
  middle = (x >> 32) * (y & 0xFFFFFFFF) + (x & 0xFFFFFFFF) * (y >> 32) + (low >> 32);
  high = ((x >> 32) * (y >> 32) + (middle >> 32)) | ((rc_u32)(middle | low) != 0);
  return rc_f64_signed(rc_f64_rounded(high, first + second + 64, 0), is_negative);
}
#else
#define rc_f64_mul(a, b) ((a) * (b))
#endif

//# rc_f64_div
#if RECIR_SOFT_DOUBLE
RC_NOINLINE double rc_f64_div(double a, double b) {
  const int is_negative = rc_f64_is_negative(a) != rc_f64_is_negative(b);
  rc_u64 x = rc_f64_abs_bits(a), y = rc_f64_abs_bits(b), digits = 0;
  int first, second;
  if (x > RC_F64_INFINITY || y > RC_F64_INFINITY) return RC_F64_NAN;
  if (x == y && (!x || x == RC_F64_INFINITY)) return RC_F64_NAN;
  if (x == RC_F64_INFINITY || !y) return rc_f64_signed(RC_F64_INFINITY, is_negative);
  if (y == RC_F64_INFINITY || !x) return rc_f64_signed(0, is_negative);
  x = rc_f64_digits(x, &first);
  y = rc_f64_digits(y, &second);
  for (int bit = 0; bit < 58; bit++, x <<= 1) {
    digits <<= 1;
    if (x >= y) x -= y, digits |= 1;
  }
  return rc_f64_signed(rc_f64_rounded(digits | (x != 0), first - second - 57, 0), is_negative);
}
#else
#define rc_f64_div(a, b) ((a) / (b))
#endif

//# rc_f64_order
/* -1, 0 or 1 for the sign of a - b, and 2 if either is NaN. */
RC_NOINLINE int rc_f64_order(double a, double b) {
  const rc_i64 x = (rc_i64)rc_f64_abs_bits(a), y = (rc_i64)rc_f64_abs_bits(b);
  const rc_i64 left = rc_f64_is_negative(a) ? -x : x, right = rc_f64_is_negative(b) ? -y : y;
  if ((rc_u64)x > RC_F64_INFINITY || (rc_u64)y > RC_F64_INFINITY) return 2;
  return (left > right) - (left < right);
}

//# rc_f64_(?P<op>lt|le|eq)
#if RECIR_SOFT_DOUBLE
#define rc_f64_$op(a, b) (rc_f64_order(a, b) $infix 0)
#else
#define rc_f64_$op(a, b) ((a) $infix (b))
#endif

//# rc_f64_of_i32
#if RECIR_SOFT_DOUBLE
RC_NOINLINE double rc_f64_of_i32(int n) {
  return rc_f64_signed(rc_f64_rounded(n < 0 ? 0 - (rc_u32)n : (rc_u32)n, 0, 0), n < 0);
}
#else
#define rc_f64_of_i32(n) ((double)(n))
#endif

//# rc_f64_of_f32
#if RECIR_SOFT_DOUBLE
RC_NOINLINE double rc_f64_of_f32(float x) {
  const rc_i32 bits = rc_i32_of_bits(x), fraction = bits & 0x7FFFFF, field = bits >> 23 & 255;
  const rc_i32 digits = field ? fraction | 0x800000 : RC_FLUSH_SUBNORMALS ? 0 : fraction;
  if (field == 255) return fraction ? RC_F64_NAN : rc_f64_signed(RC_F64_INFINITY, bits < 0);
  return rc_f64_signed(rc_f64_rounded((rc_u64)digits, (field ? field : 1) - 150, 0), bits < 0);
}
#else
#define rc_f64_of_f32(x) ((double)(x))
#endif

//# rc_f32_of_f64
#if RECIR_SOFT_DOUBLE
RC_NOINLINE float rc_f32_of_f64(double x) {
  rc_u64 size = rc_f64_abs_bits(x);
  int exponent;
  if (size >= RC_F64_INFINITY) {
    size = size == RC_F64_INFINITY ? 0x7F800000 : 0x7FC00000;
  } else if (size) {
    size = rc_f64_digits(size, &exponent);
    size = rc_f64_rounded(size, exponent, 1);
  }
  return rc_f32_of_bits((rc_i32)((rc_u32)size | (rc_u32)rc_f64_is_negative(x) << 31));
}
#else
#define rc_f32_of_f64(x) ((float)(x))
#endif
