/* YUV to RGB, for 8-bit planes with a pair of colours for every two pixels of a row. */
#ifndef FEEDLINE_COLOUR_H
#define FEEDLINE_COLOUR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The level of black, and then factors with 13 bits of fraction. */
typedef struct {
    int16_t black, luma, red_v, green_u, green_v, blue_u;
} Matrix;

/* Write `width` pixels of a row, from the one numbered `left`. The pointers are the row's start. */
void convert_row(uint8_t *out, const uint8_t *y, const uint8_t *u, const uint8_t *v, ptrdiff_t left,
                 ptrdiff_t width, Matrix matrix);

#endif
