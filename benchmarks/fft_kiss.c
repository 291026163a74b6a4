/* Loops over kissfft's real transforms, so that one call from Python takes many rows. */
#define kiss_fft_scalar float
#include <kissfft/kiss_fftr.h>

kiss_fftr_cfg plan(int size, int is_inverse) { return kiss_fftr_alloc(size, is_inverse, 0, 0); }

void rfft(kiss_fftr_cfg plan, const float *samples, kiss_fft_cpx *bins, int size, int rows) {
    for (int row = 0; row < rows; row++)
        kiss_fftr(plan, samples + row * size, bins + row * (size / 2 + 1));
}

void irfft(kiss_fftr_cfg plan, const kiss_fft_cpx *bins, float *samples, int size, int rows) {
    for (int row = 0; row < rows; row++)
        kiss_fftri(plan, bins + row * (size / 2 + 1), samples + row * size);
}
