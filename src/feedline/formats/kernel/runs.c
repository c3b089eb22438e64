#include "runs.h"

/* Each character has five bits of a signed number, and a sixth that says that more follow. From the
 * fourth on, a number is the difference from the run before the last. */
ptrdiff_t parse_runs(const uint8_t *text, ptrdiff_t size, int64_t *runs)
{
    ptrdiff_t count = 0;
    uint64_t number = 0, unit = 1; /* Unsigned, so that nonsense wraps round. */
    for (ptrdiff_t at = 0; at < size; at++) {
        unsigned code = text[at] - 48u;
        number += (code & 31) * unit;
        unit *= 32;
        if (code & 32)
            continue;
        number -= code & 16 ? unit : 0;
        runs[count] = (int64_t)(number + (count > 2 ? (uint64_t)runs[count - 2] : 0));
        count++, number = 0, unit = 1;
    }
    return unit == 1 ? count : -1;
}

static void carry_down(uint8_t *restrict row, const uint8_t *above, ptrdiff_t count)
{
    for (ptrdiff_t x = 0; x < count; x++)
        row[x] ^= above[x];
}

/* Columns are slow to write. So only the changes are marked, and then carried down, row by row. */
bool draw_runs(const int64_t *runs, ptrdiff_t count, uint8_t *mask, ptrdiff_t height,
               ptrdiff_t width)
{
    int64_t at = 0, top = height, bottom = 0, left = width, right = 0;
    for (ptrdiff_t n = 0; n < count; at += runs[n++]) {
        if (runs[n] < 0 || runs[n] > height * width - at)
            return false;
        for (int64_t rest = n % 2 ? runs[n] : 0, x = at / height, y = at % height; rest; x++, y = 0) {
            int64_t stop = rest < height - y ? y + rest : height;
            mask[y * width + x] ^= 1;
            if (stop < height)
                mask[stop * width + x] ^= 1;
            rest -= stop - y;
            top = y < top ? y : top, bottom = stop > bottom ? stop : bottom;
            left = x < left ? x : left, right = x + 1;
        }
    }
    for (int64_t y = top + 1; y <= bottom && y < height; y++)
        carry_down(mask + y * width + left, mask + (y - 1) * width + left, right - left);
    return at == height * width;
}
