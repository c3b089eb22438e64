/* The inner loops in plain C. They define the bytes that the vector paths must give. */
#include "paths.h"

enum { BLOCK = 256 }; /* Sums kept at once, so that compilers can vectorise along a row. */

static uint8_t to_byte(int32_t sum, int shift)
{
    int32_t value = (sum + (1 << (shift - 1))) >> shift;
    return (uint8_t)(value < 0 ? 0 : value > 255 ? 255 : value);
}

static inline void across(uint8_t *restrict out, const uint8_t *line, const Weights *table,
                          ptrdiff_t channels)
{
    for (ptrdiff_t x = 0; x < table->count; x++) {
        const uint8_t *pixel = line + table->starts[x] * channels;
        int32_t sums[4] = {0};
        for (ptrdiff_t tap = 0; tap < table->taps; tap += GROUP) {
            const int16_t *weights = weights_at(table, x, tap);
            for (int k = 0; k < GROUP; k++, pixel += channels)
                for (int c = 0; c < channels; c++)
                    sums[c] += pixel[c] * weights[k];
        }
        for (int c = 0; c < channels; c++)
            *out++ = to_byte(sums[c], table->shift);
    }
}

void portable_across_gray(uint8_t *const outs[2], const uint8_t *const lines[2],
                          const Weights *table)
{
    for (int row = 0; row < 2; row++)
        across(outs[row], lines[row], table, 1);
}

void portable_across_rgb(uint8_t *const outs[2], const uint8_t *const lines[2],
                         const Weights *table)
{
    for (int row = 0; row < 2; row++)
        across(outs[row], lines[row], table, 3);
}

void portable_across_rgba(uint8_t *const outs[2], const uint8_t *const lines[2],
                          const Weights *table)
{
    for (int row = 0; row < 2; row++)
        across(outs[row], lines[row], table, 4);
}

void portable_down(uint8_t *restrict out, ptrdiff_t size, const uint8_t *const *rows,
                   const Weights *table, ptrdiff_t output)
{
    for (ptrdiff_t x = 0; x < size; x += BLOCK) {
        ptrdiff_t count = size - x < BLOCK ? size - x : BLOCK;
        int32_t sums[BLOCK] = {0};
        for (ptrdiff_t tap = 0; tap < table->taps; tap += GROUP) {
            const int16_t *weights = weights_at(table, output, tap);
            for (int k = 0; k < GROUP; k++)
                for (ptrdiff_t i = 0; i < count; i++)
                    sums[i] += rows[tap + k][x + i] * weights[k];
        }
        for (ptrdiff_t i = 0; i < count; i++)
            out[x + i] = to_byte(sums[i], table->shift);
    }
}
