static const rc_u32 rc_tag[] = {$tag};

#define RC_HAS_WEIGHTS rc_is_tagged((const rc_u32 *)weights)

RC_INLINE int rc_is_tagged(const rc_u32 *words) {
  return words[$last_word - 1] == rc_tag[$last_word - 1] && words[$last_word] == rc_tag[$last_word];
}

/* This does not compile for a processor that cannot address the block. */
size_t ${name}_weights_bytes(void) { return sizeof(char[${NAME}_WEIGHTS_BYTES]); }

int ${name}_check_weights(const void *weights, size_t bytes) {
  return bytes < ${NAME}_WEIGHTS_BYTES ? 1 : RC_HAS_WEIGHTS ? 0 : 2;
}

$pack
