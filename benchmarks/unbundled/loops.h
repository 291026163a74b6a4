/* The calling convention of the C beside the nodes of nodes.json.
 *
 * Every function advances T tokens. `w` and `in` hold the row-major weights and [T, width] inputs
 * in the node's order, and `out` is [T, width]. `memory` is aligned to 64 bytes and starts as
 * zeros; it keeps the state, the packed weights and the scratch. The sizes are those of the nodes.
 */
#include <math.h>
#include <string.h>

#define STATE_BYTES (1 << 25)
#define NODE(name) \
    void name(int T, const float *const *w, const float *const *in, void *memory, float *restrict out)
#define STATE(...) \
    struct { __VA_ARGS__ } *restrict s = memory; \
    _Static_assert(sizeof *s <= STATE_BYTES, "the state is too large")
#define FOR(i, n) for (int i = 0; i < (n); i++)
#define UNROLLED(i, n) _Pragma("GCC unroll 16") FOR(i, n)
#define BLOCKS(t0, n, size) for (int t0 = 0, n; n = T - t0 < (size) ? T - t0 : (size), n > 0; t0 += n)
#define ONCE if (!s->ready && (s->ready = 1))
#define INLINE static inline __attribute__((always_inline))
