/* What the public functions do with rows, in sections like those of helpers.h. */

//# rc_fill_nan
RC_NOINLINE void rc_fill_nan(float *out, size_t count) {
  for (size_t at = 0; at != count; at++) out[at] = rc_f32_of_bits(0x7FC00000);
}

//# rc_any_(?P<op>lt|gt)
RC_INLINE int rc_any_$op(const float *values, size_t count, float bound) {
  size_t at = 0;
  int found = 0;
#if RECIR_LANES > 1
  typedef float floats __attribute__((vector_size(4 * RECIR_LANES), aligned(4), may_alias));
  int lanes __attribute__((vector_size(4 * RECIR_LANES))) = {0};
  for (; at < count - count % (4 * RECIR_LANES); at += 4 * RECIR_LANES) {
    const floats *x = (const floats *)(values + at);
    lanes |= (x[0] $infix bound) | (x[1] $infix bound) | (x[2] $infix bound) | (x[3] $infix bound);
  }
  for (int lane = 0; lane != RECIR_LANES; lane++) found |= lanes[lane];
#endif
  for (; at < count; at++) found |= values[at] $infix bound;
  return found;
}
