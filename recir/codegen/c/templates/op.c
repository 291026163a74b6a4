size_t ${name}_scratch_bytes(void) { return ${NAME}_SCRATCH_BYTES; }

void ${name}_init_in(const float *const *weights, float *const *state, void *scratch) {
  const rc_mode mode = rc_enter();
  for (size_t k = 0; k != ${NAME}_STATES; k++) rc_copy(state[k], 0, ${name}_states[k].size);
  $init;
  rc_leave(mode);
}

#if ${NAME}_INIT_BYTES <= $most_stack
void ${name}_init(const float *const *weights, float *const *state) {
  float scratch[${NAME}_INIT_BYTES / 4] RC_ALIGNED;
  rc_copy(scratch, 0, ${NAME}_INIT_BYTES / 4);
  ${name}_init_in(weights, state, scratch);
}
#endif

void ${name}_step(const float *const *inputs, const float *const *weights, float *const *state,
    float *out, void *scratch) {
  const rc_mode mode = rc_enter();
  const int broken = $broken_precondition;
  if (!broken) $step;
  if (broken | ($failed_guard)) rc_fill_nan(out, ${NAME}_OUT_WIDTH);
  rc_leave(mode);
}

int ${name}_selftest(void) { return rc_check_rules(); }
