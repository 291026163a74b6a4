
/* Where a warmed-up start is NULL, the block is first filled with the cold one, and the model runs on
   silence in the end of the block. The state that it reaches stands in for the missing tensor. */
RC_NOINLINE int rc_fill_warmed(void *weights, const float *const *given) {
  static const struct { size_t state, cold, warm, place; } starts[$count] = {$starts};
  const float *tensors[${NAME}_WEIGHTS], *inputs[${NAME}_INPUTS + 1];
  float *state = (float *)weights + $state, *silence = (float *)weights + $silence;
  int lacks = 0, fits;
  for (size_t k = 0; k != ${NAME}_WEIGHTS; k++) tensors[k] = given[k];
  for (size_t k = 0; k != $count; k++)
    if (!given[starts[k].warm]) tensors[starts[k].warm] = given[starts[k].cold], lacks = 1;
  fits = rc_fill(weights, tensors);
  if (fits && lacks) {
    for (size_t k = 0; k != ${NAME}_INPUTS; k++) inputs[k] = silence;
    rc_copy(silence, 0, $width);
    ${name}_init(weights, state);
    for (size_t t = 0; t != $tokens; t++) ${name}_step(weights, state, inputs, silence + $width);
    for (size_t k = 0; k != $count; k++) {
      float *reached = (float *)weights + starts[k].place;
      ${name}_read_state(state, starts[k].state, reached);
      if (!given[starts[k].warm]) tensors[starts[k].warm] = reached;
    }
    fits = rc_fill(weights, tensors);
  }
  rc_copy(state, 0, ${NAME}_WEIGHTS_BYTES / 4 - $state);
  return fits;
}
