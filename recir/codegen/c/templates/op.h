/* Each of inputs, weights and state is an array of pointers, in the order of its table above, to
   floats in row-major order. What a call writes must not overlap anything else.
   A state of integers has a first axis of 3, and holds s[0] + s[1] * 2^21 + s[2] * 2^42. */

/* Scratch keeps nothing between calls, and one call uses it at a time. Align it to
   ${NAME}_ALIGNMENT. */
#define ${NAME}_SCRATCH_BYTES $scratch_bytes
size_t ${name}_scratch_bytes(void);

/* Writes the initial state. The first takes ${NAME}_INIT_BYTES of scratch from the stack, and exists
   only if that is at most $most_stack. */
#define ${NAME}_INIT_BYTES $init_bytes
#if ${NAME}_INIT_BYTES <= $most_stack
void ${name}_init(const float *const *weights, float *const *state);
#endif
void ${name}_init_in(const float *const *weights, float *const *state, void *scratch);

/* One token: replaces the state, and writes ${NAME}_OUT_WIDTH floats to out. They are NaN if a guard
   has failed, or if an input breaks a precondition, which leaves the state as it was.$guards */
void ${name}_step(const float *const *inputs, const float *const *weights, float *const *state,
    float *out, void *scratch);

/* 0 if the compiler has kept the arithmetic that recir's bits need. */
int ${name}_selftest(void);
