/* What one core can do at best: multiply and add without FMA, read memory, and rewrite it. */
#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
#define UNROLLED(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < (n); i++)
typedef float vector __attribute__((vector_size(BYTES)));

/* A tile of a product whose operands stay in L1. It returns the number of multiply-adds. */
int multiply_and_add(vector *memory, int turns) {
    enum { ROWS = 5, COLUMNS = 2 };
    const volatile vector *operands = memory;
    vector total[ROWS][COLUMNS] = {0};
    for (int turn = 0; turn < turns; turn++) {
        vector column[COLUMNS];
        UNROLLED(c, COLUMNS) column[c] = operands[c];
        UNROLLED(r, ROWS) {
            vector row = operands[COLUMNS + r];
            UNROLLED(c, COLUMNS) total[r][c] += row * column[c];
        }
    }
    UNROLLED(r, ROWS) UNROLLED(c, COLUMNS) memory[8 + r * COLUMNS + c] = total[r][c];
    return turns * ROWS * COLUMNS * (BYTES / 4);
}

/* Reads aligned memory from first to last, and leaves its sum at the start. */
void plain_pass(vector *memory, int bytes) {
    vector total[4] = {0};
    for (int i = 0; i + 4 <= bytes / BYTES; i += 4) UNROLLED(v, 4) total[v] += memory[i + v];
    memory[0] = total[0] + total[1] + total[2] + total[3];
}

/* One read and one write of each element, which no step can avoid. It takes whole cache lines. */
void negate(vector *state, int bytes) {
#pragma GCC unroll 4
    for (int i = 0; i < bytes / BYTES; i++) state[i] = -state[i];
}
