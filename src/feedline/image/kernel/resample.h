/* Crop, antialiased resize and flip, in one pass over the source. Knows nothing of Python. */
#ifndef FEEDLINE_RESAMPLE_H
#define FEEDLINE_RESAMPLE_H

#include "paths.h"

typedef struct {
    const uint8_t *source; /* Exactly the reach of both axes. */
    uint8_t *target;       /* y.count rows of x.count pixels. */
    ptrdiff_t source_stride, target_stride;
    int channels; /* 1, 3 or 4. */
    Axis y, x;
    Filter filter;
    bool flip; /* Mirror the target, left to right. */
} Job;

/* False if memory ran out. */
bool resample(const Job *job, const Path *path);

#endif
