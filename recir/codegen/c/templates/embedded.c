#define RC_CAN_RUN 1
#define RC_AS_EXPORTED 1

int ${name}_selftest(void) {
#if ${NAME}_SELFTEST_BYTES <= $most_stack
  float memory[${NAME}_SELFTEST_BYTES / 4] RC_ALIGNED;
  return ${name}_selftest_in(memory);
#else
  return rc_check_rules();
#endif
}
