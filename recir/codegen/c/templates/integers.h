/* The terms of integer forms, and checksums, in sections like those of helpers.h. $t is the type of
   the operands. A divisor is positive, and a quotient rounds down. */

//# rc_min_{t}
RC_INLINE rc_$t rc_min_$t(rc_$t a, rc_$t b) { return a < b ? a : b; }

//# rc_max_{t}
RC_INLINE rc_$t rc_max_$t(rc_$t a, rc_$t b) { return a > b ? a : b; }

//# rc_inside_index
RC_INLINE rc_index rc_inside_index(rc_index a, rc_index size) { return (size_t)a < (size_t)size; }

//# rc_inside_i64
RC_INLINE rc_index rc_inside_i64(rc_i64 a, rc_i64 size) { return (rc_u64)a < (rc_u64)size; }

//# rc_div_index
RC_INLINE rc_index rc_div_index(rc_index a, rc_index b) { return (rc_index)rc_word_quotient((size_t)a, (size_t)b); }

//# rc_div_i64
RC_INLINE rc_i64 rc_div_i64(rc_i64 a, rc_i64 b) { return (rc_i64)rc_quotient((rc_u64)a, (rc_u64)b); }

//# rc_signed_div_{t}
RC_INLINE rc_$t rc_signed_div_$t(rc_$t a, rc_$t b) {
  const rc_$t sign = a < 0 ? -1 : 0;
  return rc_div_$t(a ^ sign, b) ^ sign;
}

//# rc_mod_{t}
RC_INLINE rc_$t rc_mod_$t(rc_$t a, rc_$t b) { return a - rc_div_$t(a, b) * b; }

//# rc_signed_mod_{t}
RC_INLINE rc_$t rc_signed_mod_$t(rc_$t a, rc_$t b) { return a - rc_signed_div_$t(a, b) * b; }

//# rc_truncated_div
/* C's own division, for any divisor but 0 and -1. */
RC_INLINE rc_i64 rc_truncated_div(rc_i64 a, rc_i64 b) {
  const rc_u64 x = (rc_u64)a, y = (rc_u64)b, size = rc_quotient(a < 0 ? 0 - x : x, b < 0 ? 0 - y : y);
  return (rc_i64)((a < 0) != (b < 0) ? 0 - size : size);
}

//# rc_crc
/* Takes one more word into a CRC-32, which starts and ends inverted. */
RC_INLINE rc_u32 rc_crc(rc_u32 crc, rc_u32 word) {
  crc ^= word;
  for (int bit = 0; bit < 32; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
  return crc;
}

//# rc_checksum
RC_NOINLINE rc_u32 rc_checksum(const float *values, size_t count) {
  rc_u32 crc = ~0u;
  for (size_t at = 0; at < count; at++) crc = rc_crc(crc, rc_bits(values[at]));
  return ~crc;
}
