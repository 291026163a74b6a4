RC_INLINE rc_u32 rc_bits(float value) {
  const volatile float stored = value;
  return (rc_u32)rc_i32_of_bits(stored);
}

/* 0, or the number of the first rule of IEEE arithmetic that this build breaks. */
RC_NOINLINE int rc_broken_rule(void) {
  volatile float above = 1.000244140625f, square = 1.00048828125f, five = 5.0f, quarter = 0.25f;
  volatile float zero = -0.0f, huge = 3e38f, tiny = 1.17549435e-38f, subnormal = rc_f32_of_bits(1);
  volatile float infinite = huge * 2.0f, undefined = infinite * zero;
  const float same = undefined;
  if (rc_bits(five + tiny) != rc_bits(five - tiny)) return 9;           /* rounds to nearest */
  if (rc_bits(above * above - square) != 0) return 1;                   /* fused */
  if (rc_bits(quarter + 12582912.0f - 12582912.0f) != 0) return 2;      /* reordered */
  if (rc_bits(five / 3.0f) != 0x3FD55555) return 3;                     /* by a reciprocal */
  if (rc_bits(zero + 0.0f) != 0) return 4;                              /* zero has a sign */
  if (same == same || rc_bits(infinite) != 0x7F800000) return 5;        /* NaN and infinity */
  if ((rc_bits(tiny * 0.5f) == 0) != RC_FLUSH_SUBNORMALS) return 6;     /* subnormal results */
  if ((rc_bits(subnormal * huge) == 0) != RC_FLUSH_SUBNORMALS) return 6; /* and operands */
  return sizeof(0.1) == 8 ? 0 : 7;                                      /* double literals */
}

RC_NOINLINE int rc_check_rules(void) {
  const rc_mode mode = rc_enter();
  const int rule = rc_broken_rule();
  rc_leave(mode);
  return rule;
}
