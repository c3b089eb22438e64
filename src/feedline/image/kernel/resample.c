/* Rows are resized across and rounded to bytes, then blended down. Pillow works in that order too,
 * and the order shows wherever the cubic overshoots and is clamped.
 *
 * A row is resized just before it is first needed, into a ring that stays in the cache. It is first
 * copied to a padded line, so vector loads never leave memory that is ours.
 */
#include "resample.h"

#include <stdlib.h>
#include <string.h>

static bool sweep(const Job *job, const Path *path, const Weights *across, const Weights *down)
{
    Across *resize_row = job->channels == 3 ? path->across_rgb : portable_across_gray;
    Span xs = axis_reach(job->x, job->filter), ys = axis_reach(job->y, job->filter);
    ptrdiff_t width = xs.stop - xs.start, height = ys.stop - ys.start, taps = down->taps;
    ptrdiff_t row_size = across->count * job->channels + SLACK;

    uint8_t *line = calloc((width + across->taps) * job->channels + SLACK, 1);
    uint8_t *ring = calloc(taps, row_size);
    /* The ring's rows, listed twice: from any of them, the next `taps` follow in order. */
    const uint8_t **rows = calloc(2 * taps, sizeof *rows);
    bool allocated = line && ring && rows;

    if (allocated) {
        for (ptrdiff_t i = 0; i < taps; i++)
            rows[i] = rows[taps + i] = ring + i * row_size;
        ptrdiff_t ready = 0;
        for (ptrdiff_t y = 0; y < job->y.count; y++) {
            for (; ready < down->starts[y] + taps && ready < height; ready++) {
                memcpy(line, job->source + ready * job->source_stride, width * job->channels);
                resize_row(ring + ready % taps * row_size, line, across);
            }
            path->down(job->target + y * job->target_stride, job->x.count * job->channels,
                       rows + down->starts[y] % taps, down, y);
        }
    }
    free(line);
    free(ring);
    free(rows);
    return allocated;
}

bool resample(const Job *job, const Path *path)
{
    Weights across = {0}, down = {0};
    bool done = weights_build(&across, job->x, job->filter, job->flip) &&
                weights_build(&down, job->y, job->filter, false) &&
                sweep(job, path, &across, &down);
    weights_free(&across);
    weights_free(&down);
    return done;
}
