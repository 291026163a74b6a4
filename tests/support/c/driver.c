/* Runs the export `model`, or with -DOWNED `op`, on the floats of a request, and appends its
   answer to them. exported.py describes both. It needs no C library as WebAssembly, or with
   bare.c. */
#ifdef OWNED
#include "op.h"
#define NAMED(name) op_##name
#define INPUTS OP_INPUTS
#define WIDTH OP_OUT_WIDTH
#else
#include "model.h"
#define NAMED(name) model_##name
#define INPUTS MODEL_INPUTS
#define WIDTH MODEL_OUT_WIDTH
#endif
#define ALIGNED __attribute__((aligned(64)))
#ifdef MODEL_WEIGHTS_BYTES
#define WEIGHTS weights,
#else
#define WEIGHTS
#endif

static const float *inputs[INPUTS + 1];
static float *next;

static float *take(size_t floats) { return (next += floats) - floats; }

/* The next `count` rows of each input. */
static void advance(const float **rows, size_t count) {
  for (size_t k = 0; k != INPUTS; k++) rows[k] += count * NAMED(inputs)[k].size;
}

static void restart(const float **rows) {
  for (size_t k = 0; k != INPUTS; k++) rows[k] = inputs[k];
}

static void soil(volatile char *memory, size_t bytes) {
  while (bytes--) memory[bytes] = -1;
}

/* Paints the stack below the caller's frame, or returns how much of that paint is gone. */
static __attribute__((noinline)) size_t stack_used(int paints) {
#if defined(__OPTIMIZE__) && !defined(__wasm__) && !defined(__SANITIZE_ADDRESS__)
  char below[1 << 18];
  volatile char *volatile paint = below;
  size_t left = 0;
  for (size_t at = 0; paints && at != sizeof below; at++) paint[at] = 0x5A;
  while (left != sizeof below && paint[left] == 0x5A) left++;
  return sizeof below - left;
#else
  return (size_t)paints;
#endif
}

#ifdef OWNED
static void answer(size_t tokens) {
  static char scratch[OP_SCRATCH_BYTES] ALIGNED;
  const float *rows[INPUTS + 1], *weights[OP_WEIGHTS + 1];
  float *state[OP_STATES + 1], *out;
  for (size_t k = 0; k != OP_WEIGHTS; k++) weights[k] = take(op_weights[k].size);
  *take(1) = (float)op_selftest();
  out = take(tokens * WIDTH);
  for (size_t k = 0; k != OP_STATES; k++) state[k] = take(op_states[k].size);
  soil((char *)out, (size_t)(next - out) * sizeof(float));
  op_init(weights, state);
  stack_used(1);
  restart(rows);
  for (size_t t = 0; t < tokens; t++, advance(rows, 1)) {
    soil(scratch, sizeof scratch);
    op_step(rows, weights, state, out + t * WIDTH, scratch);
  }
  *take(1) = (float)stack_used(0);
}
#else
static char first[MODEL_SELFTEST_BYTES] ALIGNED, second[MODEL_STATE_BYTES] ALIGNED;

static long long values[MODEL_SNAPSHOT_BYTES / 4 + 1]; /* room for any one tensor */

/* An integer takes the place of two floats. */
static void report(const void *state) {
  for (size_t k = 0; k != MODEL_STATES; k++) {
    const size_t floats = model_states[k].size * (model_is_integer(k) ? 2 : 1);
    volatile char *answer = (volatile char *)take(floats);
    model_read_state(state, k, values);
    for (size_t at = 0; at != floats * sizeof(float); at++) answer[at] = ((char *)values)[at];
  }
}

static void answer(size_t tokens) {
  const float *rows[INPUTS + 1];
  const size_t cut = tokens / 3;
  float *out;
#ifdef MODEL_WEIGHTS_BYTES /* the self-test and the steps take the file, and the runs what is packed */
  const void *weights = take(MODEL_WEIGHTS_BYTES / 4);
  const float *tensors[MODEL_WEIGHTS + 1] __attribute__((unused));
  for (size_t k = 0; k != MODEL_WEIGHTS; k++) tensors[k] = take(model_weights[k].size);
  const int verdict = -model_check_weights(weights, MODEL_WEIGHTS_BYTES);
#else
  const int verdict = model_selftest();
#endif
  stack_used(1);
  *take(1) = (float)(verdict ? verdict : model_selftest_in(WEIGHTS first));

  soil(first, sizeof first);
  model_init(WEIGHTS first);
  restart(rows);
  for (size_t t = 0; t < tokens; t++, advance(rows, 1)) model_step(WEIGHTS first, rows, take(WIDTH));
  report(first);

#ifdef PACKS
  static char block[MODEL_WEIGHTS_BYTES] ALIGNED;
  soil(block, sizeof block);
  model_pack(block, tensors);
  if (model_check_weights(block, sizeof block)) soil(block, sizeof block);
  weights = block;
#endif

  /* A run, which moves by tensor to a state that has come further, and back by its bytes. */
  out = take(tokens * WIDTH);
  model_init(WEIGHTS first);
  model_init(WEIGHTS second);
  restart(rows);
  model_run(WEIGHTS second, rows, out, tokens);
  soil((char *)out, tokens * WIDTH * sizeof(float));
  model_run(WEIGHTS first, rows, out, cut);
  for (size_t k = 0; k != MODEL_STATES; k++) {
    model_read_state(first, k, values);
    model_write_state(second, k, values);
  }
  soil(first, sizeof first);
  for (size_t at = 0; at != MODEL_SNAPSHOT_BYTES; at++) ((volatile char *)first)[at] = second[at];
  advance(rows, cut);
  model_run(WEIGHTS first, rows, out + cut * WIDTH, tokens - cut);
  report(first);
  *take(1) = (float)stack_used(0);
}
#endif

#ifdef __wasm__
__attribute__((export_name("drive")))
#endif
void drive(float *memory) {
  const size_t tokens = (size_t)memory[0];
  next = memory + 1;
  for (size_t k = 0; k != INPUTS; k++) inputs[k] = take(tokens * NAMED(inputs)[k].size);
  answer(tokens);
}

#if !defined(__wasm__) && __STDC_HOSTED__
#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>

/* The export must neither heed this mode nor lose it. */
int main(int count, char **arguments) {
  const size_t floats = (size_t)atol(arguments[count - 1]);
  float *memory = (float *)malloc(floats * sizeof(float));
  const size_t asked = fread(memory, sizeof(float), floats, stdin);
  volatile float one = 1, tiny = 1e-30f;
#ifndef __TINYC__ /* an export does not know how to set the mode there */
  fesetround(FE_UPWARD);
#else
  tiny = 1;
#endif
  drive(memory);
  fwrite(memory + asked, sizeof(float), floats - asked, stdout);
  const int complete = next == memory + floats;
  free(memory);
  return complete && one + tiny > one ? 0 : 1;
}
#endif
