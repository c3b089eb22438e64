/* Affine maps, as Pillow's `transform` makes them, and nearest neighbours. Knows nothing of Python. */
#ifndef FEEDLINE_WARP_H
#define FEEDLINE_WARP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Packed within each row. */
typedef struct {
    uint8_t *pixels;
    ptrdiff_t height, width, stride;
} Grid;

typedef struct {
    Grid source, target;
    ptrdiff_t channels; /* The bytes in a pixel: up to 4, unless the radius is 0. */
    int radius;         /* 0 for the nearest pixel, 1 for bilinear, 2 for bicubic. */
    /* For x, then y: the place in the source of the target's first centre, and how it moves with
     * each column and each row. In units of 2 ** -32 pixels. Sums wrap, so none can overflow. */
    uint64_t x[3], y[3];
    const uint8_t *fill; /* The pixel for places outside the source. */
} Warp;

/* False if memory ran out. */
typedef bool Warper(const Warp *job);

/* target[y][x] = source[rows[y]][columns[x]], or zeros where either lies outside the source. */
void pick_pixels(Grid source, Grid target, ptrdiff_t channels, const int64_t *rows,
                 const int64_t *columns);

#endif
