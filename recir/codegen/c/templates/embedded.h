/* The same with memory from the stack. If ${NAME}_SELFTEST_BYTES is more than $most_stack, this one
   checks only the arithmetic and does not run the model. */
int ${name}_selftest(void);
