/* Positions are integers, in units of 1 / (2 * scaled) source pixels. The centre of source pixel j
 * is then at (2j + 1) * scaled, and that of output i at (2i + 1) * length. Shrinking stretches the
 * filter to the output's grid, which is what antialiases. A pitch spreads the source's centres out,
 * and a phase moves the outputs' along.
 *
 * No floating-point sum appears here, so no compiler can fuse one with a product and change the
 * weights from one machine to the next.
 */
#include "weights.h"

#include <stdlib.h>

enum { BITS = 20, ONE = 1 << BITS }; /* Distances and filter values are fixed-point. */

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static int64_t padded(int64_t n) { return (n + GROUP - 1) / GROUP * GROUP; }
static int64_t coarse_pixel(Axis axis) { return 2 * larger(axis.length, axis.scaled); }
static int64_t half_step(Axis axis) { return axis.pitch * axis.scaled; }
static int64_t source_length(Axis axis) { return (axis.length + axis.phase - 1) / axis.pitch + 1; }

static int64_t centre_of(Axis axis, int64_t output)
{
    return (2 * output + 1) * axis.length + 2 * axis.phase * axis.scaled;
}

/* The triangle, or Keys' cubic with a = -1/2, at a distance within the filter's radius. */
static int64_t filter_at(Filter filter, int64_t distance)
{
    if (filter == BILINEAR)
        return ONE - distance;
    int64_t square = distance * distance >> BITS, cube = square * distance >> BITS;
    if (distance < ONE)
        return (3 * cube - 5 * square) / 2 + ONE;
    return (5 * square - cube) / 2 - 4 * distance + 2 * ONE;
}

/* The source pixels whose centres lie strictly within the filter's radius of an output. */
static Span taps_of(Axis axis, Filter filter, int64_t output)
{
    int64_t centre = centre_of(axis, output), radius = filter * coarse_pixel(axis);
    int64_t start = (centre - radius + half_step(axis)) / (2 * half_step(axis));
    int64_t stop = (centre + radius + half_step(axis) - 1) / (2 * half_step(axis));
    return (Span){larger(start, 0), smaller(stop, source_length(axis))};
}

/* Weights fall as the shrinking grows, so more of their bits can be fractional: none exceeds 4/3
 * over the shrinking factor, which fits 16 bits. Beyond 22 bits, sums of pixels could overflow. */
static int precision(Axis axis)
{
    int shift = 14;
    while (shift < 22 && axis.length >= half_step(axis) << (shift - 13))
        shift++;
    return shift;
}

bool axis_is_valid(Axis axis)
{
    return 0 < axis.length && axis.length <= MAX_SIDE && 0 < axis.scaled &&
           axis.scaled <= MAX_SIDE && 0 <= axis.first && 0 < axis.count &&
           axis.count <= axis.scaled - axis.first && 0 <= axis.phase && axis.phase < axis.pitch &&
           (axis.pitch == 1 || axis.pitch <= axis.length / axis.scaled);
}

Span axis_reach(Axis axis, Filter filter)
{
    return (Span){taps_of(axis, filter, axis.first).start,
                  taps_of(axis, filter, axis.first + axis.count - 1).stop};
}

/* Rounding the running total, rather than each weight, makes their sum exact: flat stays flat. */
static void weigh(Weights *table, ptrdiff_t slot, Axis axis, Filter filter, int64_t output,
                  Span taps, int64_t *restrict totals)
{
    int64_t total = 0, given = 0, step = 2 * half_step(axis);
    int64_t offset = (2 * taps.start + 1) * half_step(axis) - centre_of(axis, output);
    int64_t count = taps.stop - taps.start;
    double to_fixed = (double)ONE / (double)coarse_pixel(axis);

    for (int64_t tap = 0; tap < count; tap++)
        totals[tap] = total +=
            filter_at(filter, (int64_t)((double)llabs(offset + tap * step) * to_fixed));
    double to_halves = (double)(2 << table->shift) / (double)total;
    for (int64_t tap = 0; tap < count; tap++) {
        int64_t due = ((int64_t)((double)totals[tap] * to_halves) + 1) >> 1;
        weights_at(table, slot, tap & -GROUP)[tap & (GROUP - 1)] = (int16_t)(due - given);
        given = due;
    }
}

bool weights_build(Weights *table, Axis axis, Filter filter, bool reversed)
{
    int64_t most_taps = (filter * coarse_pixel(axis) + half_step(axis) - 1) / half_step(axis);
    table->count = padded(axis.count);
    table->used = (smaller(most_taps, source_length(axis)) + 1) / 2 * 2;
    table->taps = padded(table->used);
    table->shift = precision(axis);
    table->starts = calloc(table->count, sizeof *table->starts);
    table->weights = calloc(table->count, table->taps * sizeof *table->weights);
    int64_t *totals = table->starts && table->weights ? malloc(table->taps * sizeof *totals) : NULL;
    if (!totals)
        return false;

    int64_t origin = axis_reach(axis, filter).start;
    for (int64_t i = 0; i < axis.count; i++) {
        ptrdiff_t slot = reversed ? axis.count - 1 - i : i;
        Span taps = taps_of(axis, filter, axis.first + i);
        table->starts[slot] = (int32_t)(taps.start - origin);
        weigh(table, slot, axis, filter, axis.first + i, taps, totals);
    }
    free(totals);
    return true;
}

void weights_free(Weights *table)
{
    free(table->starts);
    free(table->weights);
}
