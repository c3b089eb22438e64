/* One axis is resized and rounded to bytes, then the other, two rows at a time so that what lies
 * between them stays in the cache. `Across` may overrun a row, so it writes only padded rows of
 * our own, and reads the caller's only where more follow. `Down` is exact.
 */
#include "resample.h"

#include <stdlib.h>
#include <string.h>

enum { CACHE_LINE = 64, ROWS_AHEAD = 4 };

typedef struct {
    Weights x, y;
    Across *across;
    Down *down;
    ptrdiff_t height, source_size, target_size; /* Source rows; the bytes in a row of each image. */
    uint8_t *lines[2];                          /* Source rows, padded. */
    uint8_t *ring;                              /* Target rows, padded... */
    ptrdiff_t ring_rows, ring_stride;           /* ...so many, and this far apart. */
    const uint8_t **rows;                       /* Room for 2 * ring_rows pointers. */
} Work;

/* For `Across` to read. A row past the end is the last one again. */
static const uint8_t *source_row(const Job *job, const Work *work, ptrdiff_t row)
{
    ptrdiff_t below = row < work->height ? work->height - 1 - row : 0;
    const uint8_t *line = job->source + (work->height - 1 - below) * job->source_stride;
    /* Kept pixels are in no cache, and a crop's rows are too short for the processor to guess. */
    for (ptrdiff_t x = 0; below >= ROWS_AHEAD && x < work->source_size; x += CACHE_LINE)
        __builtin_prefetch(line + ROWS_AHEAD * job->source_stride + x);
    if (below * job->source_stride < work->x.taps * job->channels + SLACK)
        return memcpy(work->lines[row % 2], line, work->source_size);
    return line;
}

/* Each source row is resized into the ring just before it is first needed. */
static void across_then_down(const Job *job, const Work *work)
{
    ptrdiff_t count = work->ring_rows, ready = 0;
    /* With the ring's rows listed twice, the next `taps` follow in order from any of them. */
    for (ptrdiff_t i = 0; i < count; i++)
        work->rows[i] = work->rows[count + i] = work->ring + i * work->ring_stride;

    for (ptrdiff_t y = 0; y < job->y.count; y++) {
        ptrdiff_t start = work->y.starts[y];
        for (; ready < start + work->y.taps && ready < work->height; ready += 2) {
            uint8_t *out = work->ring + ready % count * work->ring_stride;
            const uint8_t *lines[] = {source_row(job, work, ready),
                                      source_row(job, work, ready + 1)};
            work->across((uint8_t *[]){out, out + work->ring_stride}, lines, &work->x);
        }
        work->down(job->target + y * job->target_stride, work->target_size,
                   work->rows + start % count, &work->y, y);
    }
}

static void down_then_across(const Job *job, const Work *work)
{
    uint8_t *outs[] = {work->ring, work->ring + work->ring_stride};
    for (ptrdiff_t y = 0; y < job->y.count; y++) {
        for (ptrdiff_t tap = 0; tap < work->y.taps; tap++) {
            /* A tap past the last row has no weight, so any row will do for it. */
            ptrdiff_t row = work->y.starts[y] + tap;
            work->rows[tap] = job->source + (row < work->height ? row : 0) * job->source_stride;
        }
        work->down(work->lines[y % 2], work->source_size, work->rows, &work->y, y);
        if (y % 2 == 0 && y + 1 < job->y.count)
            continue;
        work->across(outs, (const uint8_t *[]){work->lines[0], work->lines[1]}, &work->x);
        for (ptrdiff_t row = y - y % 2; row <= y; row++)
            memcpy(job->target + row * job->target_stride, outs[row % 2], work->target_size);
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
    work->ring_rows = work->y.taps + 2; /* One may be ready early, and two never wrap apart. */
    for (int i = 0; i < 2; i++)
        work->lines[i] = calloc(work->source_size + work->x.taps * job->channels + SLACK, 1);
    work->ring = calloc(work->ring_rows, work->ring_stride);
    work->rows = calloc(2 * work->ring_rows, sizeof *work->rows);
    return work->lines[0] && work->lines[1] && work->ring && work->rows;
}

bool resample(const Job *job, const Path *path)
{
    Work work = {0};
    bool prepared = prepare(&work, job, path);
    if (prepared)
        (goes_down_first(job) ? down_then_across : across_then_down)(job, &work);
    weights_free(&work.x);
    weights_free(&work.y);
    free(work.lines[0]);
    free(work.lines[1]);
    free(work.ring);
    free(work.rows);
    return prepared;
}
