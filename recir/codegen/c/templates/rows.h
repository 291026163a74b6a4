/* What the public functions do with rows, in sections like those of helpers.h. */

//# rc_fill_nan
RC_APART void rc_fill_nan(float *out, size_t count) {
  for (size_t at = 0; at != count; at++) out[at] = rc_f32_of_bits(0x7FC00000);
}

//# rc_any_outside
/* NaN is within any bounds. */
RC_INLINE int rc_any_outside(const float *values, size_t count, float low, float high) {
  size_t at = 0;
  int found = 0;
#if RECIR_LANES > 1
  typedef float four __attribute__((vector_size(16), aligned(4), may_alias));
  int outside __attribute__((vector_size(16))) = {0, 0, 0, 0};
  for (; at != count / 4; at++)
    outside |= (((const four *)values)[at] < low) | (((const four *)values)[at] > high);
  found = outside[0] | outside[1] | outside[2] | outside[3];
  at *= 4;
#endif
  for (; at != count; at++) found |= values[at] < low || values[at] > high;
  return found;
}
