$weights_definitions
RC_INLINE int rc_failed_guard(const void *state) { return $failed_guard; }

static void rc_one_token(${weights}float *state, const float *const *inputs, float *out) {
  $step;
}

static void rc_tokens(${weights}float *state, const float *const *inputs, float *out, size_t tokens) {
  $run;
}

RC_INLINE int rc_overwrites(const float *const *inputs, const float *out) {
  int found = 0;
  for (size_t k = 0; k != ${NAME}_INPUTS; k++) found |= inputs[k] == out;
  return found;
}

/* Runs the tokens in chunks that are as long as the spare rows in the state allow. */
RC_NOINLINE void rc_chunks(${weights}float *state, const float *const *inputs, unsigned long held,
    float *out, size_t tokens) {
  /* Where an input's row is repeated when it is held; 0 if there is no room for that. */
  static const size_t repeats[] = {${repeats}0};
  const float *rows[${NAME}_INPUTS + 1];
  const int overwrites = rc_overwrites(inputs, out);
  size_t most = overwrites ? $spare_rows : $most_tokens, count;
  unsigned long bits = held;
  for (size_t k = 0; k != ${NAME}_INPUTS; k++, bits >>= 1) {
    const size_t size = ${name}_inputs[k].size, room = repeats[k] ? $held_rows : 1;
    rows[k] = bits & 1 && repeats[k] ? state + repeats[k] : inputs[k];
    if (bits & 1 && most > room) most = room;
    if (bits & 1 && repeats[k])
      for (size_t row = 0; row < room && row < tokens; row++)
        rc_copy(state + repeats[k] + row * size, inputs[k], size);
  }
  for (; tokens; tokens -= count, out += count * ${NAME}_OUT_WIDTH) {
    count = tokens < most ? tokens : most;
    rc_tokens(${passed}state, rows, overwrites ? state + $spare : out, count);
    if (overwrites) rc_copy(out, state + $spare, count * ${NAME}_OUT_WIDTH);
    bits = held;
    for (size_t k = 0; k != ${NAME}_INPUTS; k++, bits >>= 1)
      if (!(bits & 1)) rows[k] += count * ${name}_inputs[k].size;
  }
}

int ${name}_fault(const void *state) { return rc_failed_guard(state); }

int ${name}_is_integer(size_t tensor) { return $integers; }

size_t ${name}_state_bytes(void) { return ${NAME}_STATE_BYTES; }

void ${name}_init(${weights}void *state) {
  rc_copy(state, 0, ${NAME}_STATE_BYTES / 4);$initial
}

void ${name}_step(${weights}void *state, const float *const *inputs, float *out) {
  const rc_mode mode = rc_enter();
  float *row = rc_overwrites(inputs, out) ? (float *)state + $spare : out;
  if (RC_CAN_RUN) rc_one_token(${passed}(float *)state, inputs, row);
  if (row != out) rc_copy(out, row, ${NAME}_OUT_WIDTH);
  if (!RC_CAN_RUN || rc_failed_guard(state)) rc_fill_nan(out, ${NAME}_OUT_WIDTH);
  rc_leave(mode);
}

void ${name}_run_held(${weights}void *state, const float *const *inputs, unsigned long held,
    float *out, size_t tokens) {
  const rc_mode mode = rc_enter();
  if (RC_CAN_RUN) rc_chunks(${passed}(float *)state, inputs, held, out, tokens);
  if (!RC_CAN_RUN || rc_failed_guard(state)) rc_fill_nan(out, tokens * ${NAME}_OUT_WIDTH);
  rc_leave(mode);
}

void ${name}_run(${weights}void *state, const float *const *inputs, float *out, size_t tokens) {
  ${name}_run_held(${passed}state, inputs, 0, out, tokens);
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
   are replaced by the first `kinds` of the special values. Returns the CRC-32 of the rows as
   the kernels wrote them, since such inputs may well fail a guard. */
RC_NOINLINE rc_u32 rc_trial(${weights}void *memory, rc_u32 seed, rc_u32 kinds) {
  static const rc_u32 special[] = {$special};
  const float *inputs[${NAME}_INPUTS + 1];
  float *out = (float *)memory + ${NAME}_STATE_BYTES / 4, *next = out + $tokens * ${NAME}_OUT_WIDTH;
  const rc_mode mode = rc_enter();
  rc_u32 crc = ~0u;
  for (size_t k = 0; k != ${NAME}_INPUTS; k++) {
    inputs[k] = next;
    for (size_t left = $tokens * ${name}_inputs[k].size; left; left--, next++) {
      const rc_u32 drawn = ++seed * ${multiplier}u, pick = drawn * (drawn >> 15 | 1) >> 16;
      *next = (float)(int)(drawn >> 8) / 16777216.0f;
      if (kinds && pick & 3) *next = rc_f32_of_bits((rc_i32)special[(pick >> 2) * kinds >> 14]);
    }
  }
  ${name}_init(${passed}memory);
  rc_one_token(${passed}(float *)memory, inputs, out);
  for (size_t k = 0; k != ${NAME}_INPUTS; k++) inputs[k] += ${name}_inputs[k].size;
  rc_chunks(${passed}(float *)memory, inputs, 0, out + ${NAME}_OUT_WIDTH, $tokens - 1);
  rc_leave(mode);
  for (size_t at = 0; at < $tokens * ${NAME}_OUT_WIDTH; at++) {
    const rc_u32 bits = rc_bits(out[at]);
    crc = rc_crc(crc, bits << 1 > 0xFF000000 ? 0x7FC00000 : bits); /* CPUs differ in their NaNs */
  }
  return ~crc;
}

/* Each trial has to give the checksum that recir's reference interpreter got. */
int ${name}_selftest_in(${weights}void *memory) {
  static const rc_u32 trials[][3] = {$trials};
  const int rule = rc_check_rules();
  if (rule) return rule;
  if (!RC_AS_EXPORTED) return 10;
  for (size_t k = 0; k != sizeof trials / sizeof *trials; k++)
    if (rc_trial(${passed}memory, trials[k][0], trials[k][1]) != trials[k][2]) return 8;
  return 0;
}
