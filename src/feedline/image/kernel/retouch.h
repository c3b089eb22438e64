/* Edits of colour and sharpness, and the final form of the pixels. Knows nothing of Python. */
#ifndef FEEDLINE_RETOUCH_H
#define FEEDLINE_RETOUCH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_FACTOR = 100, MAX_RADIUS = 127 }; /* With these, all sums fit 16 bits. */

/* As in edits.py. A factor is in units of 1 / 65536, and 1 changes nothing. */
typedef enum {
    BRIGHTNESS,   /* A factor, from black. */
    CONTRAST,     /* A factor, from the mean grey. */
    SATURATION,   /* A factor, from each pixel's grey. */
    SHARPNESS,    /* A factor, from a smoothed copy. */
    HUE,          /* A turn, in units of 1 / 65536. */
    SOLARIZE,     /* The first level to invert. */
    LIFT,         /* What to add to levels under 128. */
    POSTERIZE,    /* The bits to keep. */
    AUTOCONTRAST, /* These two take 0. */
    EQUALIZE,
    BLUR, /* The radius down, then the weights down and across, each from the centre outwards. */
} Kind;

typedef struct {
    const uint8_t *source; /* Packed within each row. */
    uint8_t *target;       /* Packed, or with a plane for each channel. */
    ptrdiff_t height, width, source_stride, target_stride;
    ptrdiff_t plane_stride; /* 0 if the target is packed. */
    int channels;           /* 1, 3 or 4. */
    int depth;              /* The bytes in a number of the target: 1, 2 or 4. */
    const void *levels;     /* Depth 2: 256 results for each channel. 4: floats (centre, scale). */
    const int32_t *edits;   /* For each: its kind, how many numbers follow, and those. */
    ptrdiff_t length;       /* Of `edits`. */
    double *seconds;        /* Gets the time of each edit. */
} Retouch;

/* How many edits there are, or -1 if one is not valid. */
ptrdiff_t count_edits(const int32_t *edits, ptrdiff_t length);

/* False if memory ran out. The source may be the target. */
typedef bool Retoucher(const Retouch *job);

#endif
