/* Along one axis: which source pixels make each output pixel, and with what weights. */
#ifndef FEEDLINE_WEIGHTS_H
#define FEEDLINE_WEIGHTS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    GROUP = 4,          /* Taps and outputs are padded to a multiple of this, for vector code. */
    MAX_SIDE = 1 << 30, /* Keeps the product of two coordinates within 64 bits. */
};

/* A filter's value is its radius, in pixels of the coarser of the two grids. */
typedef enum { BILINEAR = 1, BICUBIC = 2 } Filter;

/* `length` pixels are resized to `scaled`; of those, `count` are wanted, from `first` on. The source
 * has one pixel for every `pitch` of the `length`, and its first starts `phase` before them. */
typedef struct {
    int64_t length, scaled, first, count, pitch, phase;
} Axis;

typedef struct {
    int64_t start, stop;
} Span;

typedef struct {
    ptrdiff_t count;  /* Outputs, padded. */
    ptrdiff_t taps;   /* Source pixels to an output, padded. Padding has weight 0. */
    ptrdiff_t used;   /* The same, but padded only to an even number. */
    int shift;        /* The weights of an output add up to exactly 1 << shift. */
    int32_t *starts;  /* Each output's first source pixel, counted from the start of the reach. */
    int16_t *weights; /* Shaped (taps / GROUP, count, GROUP): one load serves several outputs. */
} Weights;

bool axis_is_valid(Axis axis);

/* The source pixels that the wanted outputs depend on. */
Span axis_reach(Axis axis, Filter filter);

/* False if memory ran out. Either way, the table must be freed. */
bool weights_build(Weights *table, Axis axis, Filter filter, bool reversed);
void weights_free(Weights *table);

/* The GROUP weights of `output` that begin at `tap`, a multiple of GROUP. */
static inline int16_t *weights_at(const Weights *table, ptrdiff_t output, ptrdiff_t tap)
{
    return table->weights + tap * table->count + output * GROUP;
}

#endif
