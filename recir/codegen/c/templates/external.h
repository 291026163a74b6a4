/* The packed weights, aligned to ${NAME}_ALIGNMENT. $name.weights holds one such block. It has no
   pointer, and only ${name}_pack writes it, so streams and threads may share it. With any other block
   than that file's, ${name}_selftest_in checks only the arithmetic, and returns 10 in place of 0. */
#define ${NAME}_WEIGHTS_BYTES $weights_bytes
size_t ${name}_weights_bytes(void);

/* 0 if the bytes are a block for this export, 1 if they are too few, 2 if they lack its tag, and 3
   if they are damaged. It reads them all. Calls with a block that lacks the tag give rows of NaN. */
int ${name}_check_weights(const void *weights, size_t bytes);

/* Checks only the compiler's arithmetic, since it has no weights to run the model with. */
int ${name}_selftest(void);

$pack