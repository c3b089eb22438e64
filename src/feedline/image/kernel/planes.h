/* The edits, on a plane for each channel. They are integer loops that compilers vectorise, so every
 * instruction set gives the same bytes. Only retouch.c includes this, once for all sets.
 */
#ifndef FEEDLINE_PLANES_H
#define FEEDLINE_PLANES_H

#include <string.h>

#include "retouch.h"

enum { RUN = 32 }; /* A blur works on this many pixels at once, and may overrun a row by as many. */

typedef struct {
    uint8_t *planes[4]; /* Alpha is the fourth. */
    void *spare;        /* Room for 16 bits of each pixel, and RUN more. */
    uint16_t *line;     /* Room for two rows, each with MAX_RADIUS + RUN more. */
    ptrdiff_t height, width, size;
    int channels, colours;
} Planes;

/* whole + part / 65536 */
typedef struct {
    int16_t whole, part;
} Factor;

static inline int16_t least(int16_t a, int16_t b) { return a < b ? a : b; }
static inline int16_t most(int16_t a, int16_t b) { return a > b ? a : b; }
static inline int16_t distance(int16_t a, int16_t b) { return most(a - b, b - a); }
static inline int16_t within(int16_t value, int16_t top) { return least(most(value, 0), top); }
static inline uint16_t high_half(uint16_t a, uint16_t b) { return (uint32_t)a * b >> 16; }

static inline Factor factor_of(int32_t amount)
{
    int32_t whole = (amount + 32768) >> 16;
    return (Factor){(int16_t)whole, (int16_t)(amount - whole * 65536)};
}

/* Rounded down, as by Pillow. */
static inline uint8_t blend(int16_t from, int16_t to, Factor factor)
{
    int16_t step = to - from, part = step * factor.part >> 16;
    return (uint8_t)within(from + step * factor.whole + part, 255);
}

/* Pillow's (19595 r + 38470 g + 7471 b) / 65536, with the weights' two bytes apart. */
static inline uint8_t grey(uint8_t r, uint8_t g, uint8_t b)
{
    uint16_t low = 139 * r + 70 * g + 47 * b, high = 76 * r + 150 * g + 29 * b + (low >> 8) + 128;
    return high >> 8;
}

static inline void blend_with_level(const Planes *image, uint8_t level, Factor factor)
{
    for (int c = 0; c < image->colours; c++) {
        uint8_t *plane = image->planes[c];
        for (ptrdiff_t i = 0, size = image->size; i < size; i++)
            plane[i] = blend(level, plane[i], factor);
    }
}

static inline uint8_t mean_grey(const Planes *image)
{
    int step = image->colours / 3;
    const uint8_t *r = image->planes[0], *g = image->planes[step], *b = image->planes[2 * step];
    int64_t total = 0;
    for (ptrdiff_t start = 0, size = image->size; start < size; start += 1 << 20) {
        uint32_t sum = 0;
        for (ptrdiff_t i = start; i < (size < start + (1 << 20) ? size : start + (1 << 20)); i++)
            sum += grey(r[i], g[i], b[i]);
        total += sum;
    }
    return (uint8_t)((2 * total + image->size) / (2 * image->size));
}

static inline void saturate(uint8_t *restrict r, uint8_t *restrict g, uint8_t *restrict b,
                            ptrdiff_t size, Factor factor)
{
    for (ptrdiff_t i = 0; i < size; i++) {
        uint8_t level = grey(r[i], g[i], b[i]);
        r[i] = blend(level, r[i], factor);
        g[i] = blend(level, g[i], factor);
        b[i] = blend(level, b[i], factor);
    }
}

/* A pixel's hue lies on a hexagon whose sides are as long as its chroma. Measured along those
 * sides, and not as an angle, it needs no division. */
static inline void turn_hue(uint8_t *restrict r, uint8_t *restrict g, uint8_t *restrict b,
                            ptrdiff_t size, uint16_t turn)
{
    for (ptrdiff_t i = 0; i < size; i++) {
        int16_t red = r[i], green = g[i], blue = b[i];
        int16_t top = most(red, most(green, blue)), bottom = least(red, least(green, blue));
        int16_t side = top - bottom, round = 6 * side;
        int16_t if_red = green - blue, if_green = 2 * side + blue - red;
        int16_t place = 4 * side + red - green;
        place = green == top ? if_green : place;
        place = red == top ? if_red : place;
        place += (uint16_t)(high_half(2 * round, turn) + 1) >> 1;
        place += place < 0 ? round : 0;
        place -= place >= round ? round : 0;
        r[i] = bottom + within(distance(place, 3 * side) - side, side);
        g[i] = bottom + within(2 * side - distance(place, 2 * side), side);
        b[i] = bottom + within(2 * side - distance(place, 4 * side), side);
    }
}

/* Against Pillow's SMOOTH, which leaves the outermost pixels as they are. */
static inline void sharpen(uint8_t *restrict plane, uint8_t *restrict copy, ptrdiff_t height,
                           ptrdiff_t width, Factor factor)
{
    memcpy(copy, plane, height * width);
    for (ptrdiff_t y = 1; y < height - 1; y++) {
        const uint8_t *row = copy + y * width, *above = row - width, *below = row + width;
        for (ptrdiff_t x = 1; x < width - 1; x++) {
            uint16_t sum = above[x - 1] + above[x] + above[x + 1] + row[x - 1] + 5 * row[x] +
                           row[x + 1] + below[x - 1] + below[x] + below[x + 1] + 6;
            plane[y * width + x] = blend(sum / 13, row[x], factor);
        }
    }
}

static inline void look_up(uint8_t *restrict plane, ptrdiff_t size, const uint8_t *table)
{
    for (ptrdiff_t i = 0; i < size; i++)
        plane[i] = table[plane[i]];
}

static inline void stretch(uint8_t *plane, ptrdiff_t size)
{
    uint8_t low = 255, high = 0;
    for (ptrdiff_t i = 0; i < size; i++) {
        low = plane[i] < low ? plane[i] : low;
        high = plane[i] > high ? plane[i] : high;
    }
    if (low == high || high - low == 255)
        return;
    /* Rounding up makes this the exact quotient, for any level. */
    int32_t scale = ((255 << 16) + high - low - 1) / (high - low);
    for (ptrdiff_t i = 0; i < size; i++)
        plane[i] = (uint8_t)((plane[i] - low) * scale >> 16);
}

static inline void equalize(uint8_t *plane, ptrdiff_t size)
{
    int64_t counts[4][256] = {{0}}; /* Neighbours are often alike, and would wait for each other. */
    for (ptrdiff_t i = 0; i < size - 3; i += 4)
        for (int k = 0; k < 4; k++)
            counts[k][plane[i + k]]++;
    for (ptrdiff_t i = size - size % 4; i < size; i++)
        counts[0][plane[i]]++;
    int64_t brightest = 0;
    for (int level = 0; level < 256; level++) {
        counts[0][level] += counts[1][level] + counts[2][level] + counts[3][level];
        brightest = counts[0][level] ? counts[0][level] : brightest;
    }
    int64_t step = (size - brightest) / 255, darker = step / 2;
    if (!step)
        return;
    uint8_t table[256];
    for (int level = 0; level < 256; darker += counts[0][level++])
        table[level] = darker / step < 255 ? (uint8_t)(darker / step) : 255;
    look_up(plane, size, table);
}

/* Mirrored in the outermost pixels, as often as it takes. */
static inline ptrdiff_t reflected(ptrdiff_t place, ptrdiff_t length)
{
    while (length > 1 && (place < 0 || place >= length))
        place = place < 0 ? -place : 2 * (length - 1) - place;
    return length > 1 ? place : 0;
}

/* Pixels on either side of the centre share a weight, so its own is halved. */
typedef struct {
    ptrdiff_t radius;
    uint16_t weights[MAX_RADIUS + 1];
    const uint16_t *before[MAX_RADIUS + 2], *after[MAX_RADIUS + 2]; /* Up to a null. */
} Bell;

/* Levels have 7 bits after the point. Products are rounded down, which their start makes up for. */
static inline void smooth(uint16_t *restrict out, const Bell *bell, ptrdiff_t width)
{
    for (ptrdiff_t x = 0; x < width; x += RUN) {
        uint16_t sums[RUN];
        for (ptrdiff_t i = 0; i < RUN; i++)
            sums[i] = (uint16_t)(bell->radius / 2);
        /* GCC would merge two rounds of a counted loop, and then not vectorise them. */
        for (ptrdiff_t k = 0; bell->before[k]; k++) {
            const uint16_t *before = bell->before[k] + x, *after = bell->after[k] + x;
            for (ptrdiff_t i = 0; i < RUN; i++)
                sums[i] += high_half(before[i] + after[i], bell->weights[k]);
        }
        for (ptrdiff_t i = 0; i < RUN; i++)
            out[x + i] = sums[i];
    }
}

static inline void blur(const Planes *image, uint8_t *plane, const int32_t *numbers,
                        ptrdiff_t count)
{
    ptrdiff_t height = image->height, width = image->width, size = image->size;
    uint16_t *line = image->line + MAX_RADIUS, *result = line + width + MAX_RADIUS + RUN;
    uint16_t *levels = image->spare;
    Bell down, across;
    down.radius = numbers[0], across.radius = count - numbers[0] - 3;
    down.before[down.radius + 1] = across.before[across.radius + 1] = NULL;
    for (ptrdiff_t k = 0; k <= down.radius; k++)
        down.weights[k] = (uint16_t)numbers[1 + k];
    for (ptrdiff_t k = 0; k <= across.radius; k++) {
        across.weights[k] = (uint16_t)numbers[2 + down.radius + k];
        across.before[k] = line - k, across.after[k] = line + k;
    }
    for (ptrdiff_t i = 0; i < size; i++)
        levels[i] = (uint16_t)(plane[i] << 7);
    memset(levels + size, 0, RUN * sizeof *levels);

    for (ptrdiff_t y = 0; y < height; y++) {
        for (ptrdiff_t k = 0; k <= down.radius; k++) {
            down.before[k] = levels + reflected(y - k, height) * width;
            down.after[k] = levels + reflected(y + k, height) * width;
        }
        smooth(line, &down, width);
        for (ptrdiff_t k = 1; k <= across.radius; k++) {
            line[-k] = line[reflected(-k, width)];
            line[width - 1 + k] = line[reflected(width - 1 + k, width)];
        }
        smooth(result, &across, width);
        for (ptrdiff_t x = 0; x < width; x++)
            plane[y * width + x] = (uint8_t)least((uint16_t)(result[x] + 64) >> 7, 255);
    }
}

#endif
