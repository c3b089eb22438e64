/* Log-mel features. Only sums and products in a fixed order are used, so every processor gives the
 * same bits, which a library's FFT, logarithm or product of matrices does not. */
#ifndef FEEDLINE_MEL_H
#define FEEDLINE_MEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    size_t hop, width, fft; /* A frame's `width` samples are padded to `fft`, which is even. */
    const float *window;    /* (width) */
    const float *turns;     /* (fft, 2): the cosine and sine of -2 pi n / fft. */
    size_t mels;
    const float *filters; /* (mels, fft / 2 + 1) */
    bool removes_mean;
    float preemphasis, floor;
} Bank;

/* Writes (frames, mels) natural logarithms. False if there is no memory. */
bool log_mel(const Bank *bank, const float *samples, size_t frames, float *out);

#endif
