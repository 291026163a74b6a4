RC_INLINE void rc_one_token(float *state, const float *const *inputs, float *out) {
  $step;
}

RC_INLINE void rc_tokens(float *state, const float *const *inputs, float *out, size_t tokens) {
  $run;
}

RC_INLINE int rc_overwrites(const float *const *inputs, const float *out) {
  int found = 0;
  for (size_t k = 0; k != ${NAME}_INPUTS; k++) found |= inputs[k] == out;
  return found;
}

RC_INLINE int rc_failed_guard(const void *state) { return $fault; }

/* After a guard has failed, the rows mean nothing. */
RC_INLINE void rc_spoil(const void *state, float *out, size_t tokens) {
  if (rc_failed_guard(state))
    for (size_t at = 0; at < tokens * ${NAME}_OUT_WIDTH; at++) ((rc_word *)(void *)out)[at] = 0x7FC00000;
}

int ${name}_fault(const void *state) { return rc_failed_guard(state); }

int ${name}_is_integer(size_t tensor) { return $integers; }

size_t ${name}_state_bytes(void) { return ${NAME}_STATE_BYTES; }

void ${name}_init(void *state) {
  rc_copy(state, 0, ${NAME}_STATE_BYTES / 4);
  rc_copy(state, $initial, $initial_words);
}

void ${name}_step(void *state, const float *const *inputs, float *out) {
  const rc_mode mode = rc_enter();
  float *row = rc_overwrites(inputs, out) ? (float *)state + $spare : out;
  rc_one_token((float *)state, inputs, row);
  if (row != out) rc_copy(out, row, ${NAME}_OUT_WIDTH);
  rc_spoil(state, out, 1);
  rc_leave(mode);
}

void ${name}_run(void *state, const float *const *inputs, float *out, size_t tokens) {
  const rc_mode mode = rc_enter();
  if (rc_overwrites(inputs, out)) {
    const float *rows[${NAME}_INPUTS + 1];
    float *spare = (float *)state + $spare;
    for (size_t done = 0; done < tokens; done += $spare_rows) {
      const size_t count = tokens - done < $spare_rows ? tokens - done : $spare_rows;
      for (size_t k = 0; k != ${NAME}_INPUTS; k++) rows[k] = inputs[k] + done * ${name}_inputs[k].size;
      rc_tokens((float *)state, rows, spare, count);
      rc_copy(out + done * ${NAME}_OUT_WIDTH, spare, count * ${NAME}_OUT_WIDTH);
    }
  } else if (tokens) {
    rc_tokens((float *)state, inputs, out, tokens);
  }
  rc_spoil(state, out, tokens);
  rc_leave(mode);
}

int ${name}_read_state(const void *state, size_t tensor, void *values) {
  switch (tensor) {$readers
    default: return -1;
  }
}

int ${name}_write_state(void *state, size_t tensor, const void *values) {
  switch (tensor) {$writers
    default: return -1;
  }
}

/* One step and then a run, on inputs that are generated from `seed`. They are fractions, and some
   are replaced by the first `kinds` of the special values. Returns the CRC-32 of the rows. */
RC_APART rc_u32 rc_trial(void *memory, rc_u32 seed, rc_u32 kinds) {
  static const rc_u32 special[] = {$special};
  const float *inputs[${NAME}_INPUTS + 1];
  float *out = (float *)memory + ${NAME}_STATE_BYTES / 4, *next = out + $tokens * ${NAME}_OUT_WIDTH;
  rc_u32 crc = ~0u;
  for (size_t k = 0; k != ${NAME}_INPUTS; k++) {
    inputs[k] = next;
    for (size_t left = $tokens * ${name}_inputs[k].size; left; left--, next++) {
      const rc_u32 drawn = ++seed * ${multiplier}u, pick = drawn * (drawn >> 15 | 1) >> 16;
      *next = (float)(int)(drawn >> 8) / 16777216.0f;
      if (kinds && pick & 3) *(rc_word *)(void *)next = special[(pick >> 2) % kinds];
    }
  }
  ${name}_init(memory);
  ${name}_step(memory, inputs, out);
  for (size_t k = 0; k != ${NAME}_INPUTS; k++) inputs[k] += ${name}_inputs[k].size;
  ${name}_run(memory, inputs, out + ${NAME}_OUT_WIDTH, $tokens - 1);
  for (size_t at = 0; at < $tokens * ${NAME}_OUT_WIDTH; at++) {
    const rc_word bits = ((const rc_word *)(void *)out)[at];
    crc ^= bits << 1 > 0xFF000000 ? 0x7FC00000 : bits; /* CPUs differ in their NaNs */
    for (int bit = 0; bit < 32; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
  }
  return ~crc;
}

/* Each trial has to give the checksum that recir's reference interpreter got. */
int ${name}_selftest_in(void *memory) {
  static const rc_u32 trials[][3] = {$trials{0, 0, 0}};
  const int rule = rc_check_rules();
  if (rule) return rule;
  for (size_t k = 0; k + 1 != sizeof trials / sizeof *trials; k++)
    if (rc_trial(memory, trials[k][0], trials[k][1]) != trials[k][2]) return 8;
  return 0;
}

int ${name}_selftest(void) {
#if ${NAME}_SELFTEST_BYTES <= $most_stack
  float memory[${NAME}_SELFTEST_BYTES / 4] __attribute__((aligned(64)));
  return ${name}_selftest_in(memory);
#else
  return rc_check_rules();
#endif
}
