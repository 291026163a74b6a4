/* last_logits WEIGHTS ID... writes the last id's logits to stdout as raw floats, from an export
   `model` with external weights. A run takes all ids but that one, and a step takes it. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static void *aligned(size_t bytes) {
    return aligned_alloc(MODEL_ALIGNMENT, (bytes / MODEL_ALIGNMENT + 1) * MODEL_ALIGNMENT);
}

int main(int count, char **words) {
    size_t tokens = (size_t)count - 2;
    void *weights = aligned(MODEL_WEIGHTS_BYTES), *state = aligned(MODEL_STATE_BYTES);
    float *ids = aligned(tokens * sizeof(float));
    float *rows = aligned(tokens * MODEL_OUT_WIDTH * sizeof(float));
    const float *earlier = ids, *last = ids + tokens - 1;
    FILE *file = fopen(words[1], "rb");
    if (!file || model_check_weights(weights, fread(weights, 1, MODEL_WEIGHTS_BYTES, file))) return 1;
    for (size_t k = 0; k < tokens; k++) ids[k] = (float)atoi(words[k + 2]);
    model_init(weights, state);
    model_run(weights, state, &earlier, rows, tokens - 1);
    model_step(weights, state, &last, rows);
    return fwrite(rows, sizeof(float), MODEL_OUT_WIDTH, stdout) != MODEL_OUT_WIDTH;
}
