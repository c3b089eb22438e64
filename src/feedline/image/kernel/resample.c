/* One axis is resized and rounded to bytes, then the other, a row at a time so that what lies
 * between them stays in the cache. `Across` may overrun a row, so it writes only padded rows of
 * our own, and reads the caller's only where more follow. `Down` is exact.
 */
#include "resample.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    Weights x, y;
    Across *across;
    Down *down;
    ptrdiff_t height, source_size, target_size; /* Source rows; the bytes in a row of each image. */
    uint8_t *line;                              /* A source row, padded. */
    uint8_t *ring;                              /* y.taps target rows, padded... */
    ptrdiff_t ring_stride;                      /* ...and this far apart. */
    const uint8_t **rows;                       /* Room for 2 * y.taps pointers. */
} Work;

/* Each source row is resized into the ring just before it is first needed. */
static void across_then_down(const Job *job, const Work *work)
{
    ptrdiff_t taps = work->y.taps, ready = 0, overrun = work->x.taps * job->channels + SLACK;
    /* With the ring's rows listed twice, the next `taps` follow in order from any of them. */
    for (ptrdiff_t i = 0; i < taps; i++)
        work->rows[i] = work->rows[taps + i] = work->ring + i * work->ring_stride;

    for (ptrdiff_t y = 0; y < job->y.count; y++) {
        ptrdiff_t start = work->y.starts[y];
        for (; ready < start + taps && ready < work->height; ready++) {
            const uint8_t *line = job->source + ready * job->source_stride;
            if ((work->height - 1 - ready) * job->source_stride < overrun)
                line = memcpy(work->line, line, work->source_size);
            work->across(work->ring + ready % taps * work->ring_stride, line, &work->x);
        }
        work->down(job->target + y * job->target_stride, work->target_size,
                   work->rows + start % taps, &work->y, y);
    }
}

static void down_then_across(const Job *job, const Work *work)
{
    for (ptrdiff_t y = 0; y < job->y.count; y++) {
        for (ptrdiff_t tap = 0; tap < work->y.taps; tap++) {
            /* A tap past the last row has no weight, so any row will do for it. */
            ptrdiff_t row = work->y.starts[y] + tap;
            work->rows[tap] = job->source + (row < work->height ? row : 0) * job->source_stride;
        }
        work->down(work->line, work->source_size, work->rows, &work->y, y);
        work->across(work->ring, work->line, &work->x);
        memcpy(job->target + y * job->target_stride, work->ring, work->target_size);
    }
}

/* The order shows wherever the cubic overshoots and is clamped, so it must be Pillow 13's. It
 * depends on the whole resize, never on the part wanted. */
static bool goes_down_first(const Job *job)
{
    int64_t rows_lost = job->y.length - job->y.scaled, columns_lost = job->x.length - job->x.scaled;
    return rows_lost > 0 && rows_lost > 2 * columns_lost;
}

/* False if memory ran out. */
static bool prepare(Work *work, const Job *job, const Path *path)
{
    if (!weights_build(&work->x, job->x, job->filter, job->flip) ||
        !weights_build(&work->y, job->y, job->filter, false))
        return false;
    Span ys = axis_reach(job->y, job->filter), xs = axis_reach(job->x, job->filter);
    work->across = job->channels == 3   ? path->across_rgb
                   : job->channels == 1 ? portable_across_gray
                                        : portable_across_rgba;
    work->down = path->down;
    work->height = ys.stop - ys.start;
    work->source_size = (xs.stop - xs.start) * job->channels;
    work->target_size = job->x.count * job->channels;
    work->ring_stride = work->x.count * job->channels + SLACK;
    work->line = calloc(work->source_size + work->x.taps * job->channels + SLACK, 1);
    work->ring = calloc(work->y.taps, work->ring_stride);
    work->rows = calloc(2 * work->y.taps, sizeof *work->rows);
    return work->line && work->ring && work->rows;
}

bool resample(const Job *job, const Path *path)
{
    Work work = {0};
    bool prepared = prepare(&work, job, path);
    if (prepared)
        (goes_down_first(job) ? down_then_across : across_then_down)(job, &work);
    weights_free(&work.x);
    weights_free(&work.y);
    free(work.line);
    free(work.ring);
    free(work.rows);
    return prepared;
}
