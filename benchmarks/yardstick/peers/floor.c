/* One read and one write of each element, in the widest vectors: what no step can avoid. */
#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
typedef float vector __attribute__((vector_size(BYTES)));

/* The state is 64-byte aligned, and a multiple of 64 bytes long. */
void negate(vector *state, int bytes) {
#pragma GCC unroll 4
    for (int i = 0; i < bytes / BYTES; i++) state[i] = -state[i];
}
