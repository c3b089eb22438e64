/* From a JPEG's coefficients to its pixels, rounded at each step as by libjpeg. It needs AVX2. */
#ifndef FEEDLINE_PIXELS_H
#define FEEDLINE_PIXELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    PAIR_SAMPLES = 128,
    MARGIN = 16, /* How many pixels `to_rgb` may overrun its inputs and its output by. */
};

/* Two blocks side by side: 8 vectors, each with 8 values of one block and then 8 of the other. They
 * lie as the transform multiplies them. The first four vectors have the columns 0, 4, 2 and 6, and
 * the others 1, 3, 5 and 7. Each interleaves two rows: 0 and 4, 2 and 6, 1 and 3, or 5 and 7. */
typedef struct {
    int16_t values[PAIR_SAMPLES];
} Pair;

/* The inverse DCT of a row of blocks, each into `side` by `side` samples: 8, 4, 2 or 1. Lines are
 * 16 * count apart. It leaves zeros behind.
 * False for values far beyond any picture's, on which libjpeg's own paths disagree. */
bool transform(uint8_t *out, Pair *pairs, ptrdiff_t count, const Pair *quantisers, int side);

/* Twice as many samples. `far` is the second nearest line, or NULL if the height is not doubled. */
void widen(uint8_t *out, const uint8_t *near, const uint8_t *far, ptrdiff_t count);

void to_rgb(uint8_t *out, const uint8_t *y, const uint8_t *cb, const uint8_t *cr, ptrdiff_t count);

#endif
