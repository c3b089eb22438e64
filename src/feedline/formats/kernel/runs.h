/* COCO's run lengths. Runs go down the columns of a mask, of 0 and 1 in turn. */
#ifndef FEEDLINE_RUNS_H
#define FEEDLINE_RUNS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* From their text. `runs` has room for `size`. Gives how many, or -1 if the last is cut short. */
ptrdiff_t parse_runs(const uint8_t *text, ptrdiff_t size, int64_t *runs);

/* Into a mask of zeros. False unless the runs add up to it. */
bool draw_runs(const int64_t *runs, ptrdiff_t count, uint8_t *mask, ptrdiff_t height,
               ptrdiff_t width);

#endif
