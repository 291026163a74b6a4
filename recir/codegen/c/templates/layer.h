/* The caller's memory for one stream, aligned to ${NAME}_ALIGNMENT. It holds no pointer, so memcpy
   copies it. Its first ${NAME}_SNAPSHOT_BYTES are the state itself, and the rest is scratch. */
#define ${NAME}_STATE_BYTES $state_bytes
#define ${NAME}_SNAPSHOT_BYTES $snapshot_bytes
size_t ${name}_state_bytes(void);

/* Starts a stream, or starts it again. */
void ${name}_init(${weights}void *state);

/* One token. inputs[k] has ${name}_inputs[k].size floats, and out gets ${NAME}_OUT_WIDTH. */
void ${name}_step(${weights}void *state, const float *const *inputs, float *out);

/* Many tokens, with the bits of as many steps: inputs[k] and out have a row for each. Here and in
   ${name}_step, out may be an input that is at least as wide. They must not overlap otherwise. */
void ${name}_run(${weights}void *state, const float *const *inputs, float *out, size_t tokens);

/* The same, but where bit k of held is set, inputs[k] is one row that serves every token, as a
   knob's value does. out must not overlap such a row. */
void ${name}_run_held(${weights}void *state, const float *const *inputs, unsigned long held,
    float *out, size_t tokens);

/* Copy the tensor ${name}_states[tensor] in row-major order. They return 0, or -1 if there is no
   such tensor. Write only to a state that ${name}_init has started. The values are floats, or long
   longs if the tensor holds integers. */
int ${name}_read_state(const void *state, size_t tensor, void *values);
int ${name}_write_state(void *state, size_t tensor, const void *values);
int ${name}_is_integer(size_t tensor);

/* 0, or the number of the first guard that has failed since ${name}_init. A precondition on an
   input counts as a guard. From the call in which one fails, all rows are NaN.$guards */
int ${name}_fault(const void *state);

/* 0 if this build gives recir's bits. It checks the compiler's arithmetic, and then runs the model
   in ${NAME}_SELFTEST_BYTES of aligned memory, which can serve as a state afterwards. */
#define ${NAME}_SELFTEST_BYTES $selftest_bytes
int ${name}_selftest_in(${weights}void *memory);

$weights_functions