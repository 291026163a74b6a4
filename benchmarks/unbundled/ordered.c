/* The nodes whose time is one long sum, with that sum in the node's order, so with recir's bits. */
#include "loops.h"

/* Puts x before the `history` newest samples of a line that grows downwards, and returns it. */
INLINE const float *prepend(float *line, int size, int *start, int history, float x) {
    if (*start == 0) memmove(line + (*start = size - history), line, history * sizeof(float));
    line[--*start] = x;
    return line + *start;
}

NODE(fir) {
    enum { K = 256, SIZE = 4096 };
    STATE(float line[SIZE]; int start;);
    FOR(t, T) {
        const float *past = prepend(s->line, SIZE, &s->start, K - 1, in[0][t]);
        float total = 0;
        FOR(k, K) total += w[0][k] * past[k];
        out[t] = total;
    }
}

NODE(nlms) {
    enum { K = 512, SIZE = 4096 };
    STATE(float taps[K], line[SIZE]; int start;);
    FOR(t, T) {
        const float *u = prepend(s->line, SIZE, &s->start, K - 1, in[0][t]);
        float echo = 0, power = 0;
        FOR(k, K) echo += s->taps[k] * u[k], power += u[k] * u[k];
        float error = out[t] = in[1][t] - echo, rate = w[0][0] * error / (0.1f + power);
        FOR(k, K) s->taps[k] += rate * u[k];
    }
}
