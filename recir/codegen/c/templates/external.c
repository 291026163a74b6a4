/* A block starts with these six words, of which the last two are its tag. The next two are the
   checksum of the rest, with the low half first. */
static const rc_u32 rc_header[6] = {$header};

#define RC_WORD(at) ((const rc_u32x1_at *)weights)[at]
#define RC_CHECKSUM (RC_WORD(6) | (rc_u64)RC_WORD(7) << 32)
#define RC_CAN_RUN (RC_WORD(4) == rc_header[4] && RC_WORD(5) == rc_header[5])
#define RC_AS_EXPORTED (RC_CAN_RUN && RC_CHECKSUM == ${checksum}ull)

/* The second of Fletcher's sums, which costs no more than reading the block. */
RC_NOINLINE rc_u64 rc_block_checksum(const void *weights) {
  rc_u64 sum = 0, sum_of_sums = 0;
  for (size_t at = 8; at != ${NAME}_WEIGHTS_BYTES / 4; at++) sum_of_sums += sum += RC_WORD(at);
  return sum_of_sums;
}

/* This does not compile for a processor that cannot address the block. */
size_t ${name}_weights_bytes(void) { return sizeof(char[${NAME}_WEIGHTS_BYTES]); }

int ${name}_check_weights(const void *weights, size_t bytes) {
  if (bytes < ${NAME}_WEIGHTS_BYTES) return 1;
  return !RC_CAN_RUN ? 2 : rc_block_checksum(weights) != RC_CHECKSUM ? 3 : 0;
}

int ${name}_selftest(void) { return rc_check_rules(); }

$pack
