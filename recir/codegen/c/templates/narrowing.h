/* From floats back to the stored types, in sections like those of helpers.h. Nothing is rounded:
   a function returns the bits that widen to exactly what it is given, or -1 if there are none. */

//# rc_bf16_of
RC_INLINE rc_i32 rc_bf16_of(float x) {
  const rc_u32 bits = (rc_u32)rc_i32_of_bits(x);
  return bits & 0xFFFF ? -1 : (rc_i32)(bits >> 16);
}

//# rc_f16_of
RC_NOINLINE rc_i32 rc_f16_of(float x) {
  const rc_u32 bits = (rc_u32)rc_i32_of_bits(x), field = bits >> 23 & 255, sign = bits >> 31 << 15;
  rc_u32 digits = bits & 0x7FFFFF, lost = 13;
  if (field == 255) digits |= 31u << 23;
  else if (field > 142) return -1;
  else if (field > 112) digits |= (field - 112) << 23;
  else if (field > 102) digits |= 1u << 23, lost = 126 - field;
  else if (field || digits) return -1;
  return digits & ((1u << lost) - 1) ? -1 : (rc_i32)(sign | digits >> lost);
}

//# rc_code_of
/* The byte of the code that gives x when it is multiplied by the scale. */
RC_NOINLINE rc_i32 rc_code_of(float x, float scale) {
  const float ratio = scale != 0 ? x / scale : rc_i32_of_bits(x) < 0 ? -1.0f : 0.0f;
  const rc_i32 code = ratio >= -128 && ratio <= 127 ? (rc_i32)ratio : 0;
  return rc_i32_of_bits(scale * (float)code) == rc_i32_of_bits(x) ? code & 255 : -1;
}

//# rc_scale_of
/* The bits of a float that is a float16 scale for these 32 values, or of NaN. Quantisers give the
   largest of them the code 127, so that is tried first. */
RC_NOINLINE rc_i32 rc_scale_of(const float *group) {
  float most = 0;
  for (int at = 0; at < 32; at++) most = rc_abs_f32(group[at]) > most ? rc_abs_f32(group[at]) : most;
  for (int trial = 0; trial < 256; trial++) {
    const int code = trial < 254 ? 127 - (trial >> 1) : 128;
    const float scale = most / (float)(trial & 1 ? -code : code);
    int fitting = 0;
    if (rc_f16_of(scale) < 0) continue;
    while (fitting < 32 && rc_code_of(group[fitting], scale) >= 0) fitting++;
    if (fitting == 32) return rc_i32_of_bits(scale);
  }
  return 0x7FC00001;
}
