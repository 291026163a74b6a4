/* Holds the scalar target's own doubles, roots and quotients to this CPU's, and prints each
   operation that differs. The export `model` has to use them all. */
#define RECIR_SOFT_DOUBLE 1
#include "model.c"

#include <math.h>
#include <stdio.h>

static rc_u64 drawn(void) {
  static rc_u64 x = 88172645463325252ull;
  return x ^= x << 13, x ^= x >> 7, x ^= x << 17;
}

/* Long runs of equal bits make ties and carries, and a few exponents make operands meet. */
static double number(void) {
  static const rc_u64 fields[] = {0, 1, 2, 870, 896, 897, 970, 1022, 1023, 1024, 1150, 2046, 2047};
  const rc_u64 field = drawn() % 4 ? fields[drawn() % 13] : drawn() % 2048;
  rc_u64 digits = drawn() % 2 ? drawn() : drawn() % 2 ? ~0ull : 0;
  digits = digits >> 12 >> drawn() % 2 * (drawn() % 53) << drawn() % 2 * (drawn() % 53);
  return rc_f64_of_bits((rc_i64)(drawn() << 63 | field << 52 | digits << 12 >> 12));
}

static void expect(const char *what, double found, double wanted, double a, double b) {
  if (isnan(wanted) ? !isnan(found) : rc_i64_of_bits(found) != rc_i64_of_bits(wanted))
    printf("%s(%a, %a) is %a, not %a\n", what, a, b, found, wanted);
}

#define EXPECT(found, wanted) expect(#found, found, wanted, a, b)

int main(void) {
  for (int trial = 0; trial < 300000; trial++) {
    const double a = number(), b = trial % 16 ? number() : -a;
    const float x = trial % 2 ? (float)a : rc_f32_of_bits((rc_i32)drawn());
    const rc_i64 n = (rc_i64)drawn() >> drawn() % 64, d = (rc_i64)drawn() >> drawn() % 64;
    EXPECT(rc_f64_add(a, b), a + b);
    EXPECT(rc_f64_sub(a, b), a - b);
    EXPECT(rc_f64_mul(a, b), a * b);
    EXPECT(rc_f64_div(a, b), a / b);
    EXPECT(rc_f64_order(a, b), a < b ? -1 : a > b ? 1 : a == b ? 0 : 2);
    EXPECT(rc_f32_of_f64(a), (float)a);
    EXPECT(rc_f64_of_f32(x), x);
    EXPECT(rc_f64_of_i32((int)n), (int)n);
    EXPECT(rc_long_sqrt(x), sqrtf(x));
    if (d != 0 && d != -1) EXPECT(rc_truncated_div(n, d) - n / d, 0);
  }
  return 0;
}
