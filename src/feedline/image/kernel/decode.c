/* A row of units at a time: its codes become coefficients, those become each channel's samples, and
 * the samples become lines of pixels. Subsampled colour is interpolated from the lines above and
 * below, so two rows of units are kept.
 */
#include "decode.h"

#include "paths.h"

#ifndef HAVE_AVX2
bool can_decode(void) { return false; }

bool decode_box(const Baseline *jpeg, const uint8_t *table, size_t table_size, Box box, Bytes out)
{
    (void)jpeg, (void)table, (void)table_size, (void)box, (void)out;
    return false;
}
#else
#include <stdlib.h>
#include <string.h>

#include "coefficients.h"
#include "pixels.h"

typedef struct {
    int across, down; /* Blocks in a unit. */
    ptrdiff_t pairs;  /* In a row of blocks. */
    Pair quantisers;
    Pair *coefficients; /* `down` rows of blocks. */
    uint8_t *samples;   /* Twice as many. */
    uint8_t *widened;   /* A line of subsampled colour, at full size. */
} Channel;

typedef struct {
    const Baseline *jpeg;
    const uint8_t *table;
    Cursor cursor;
    Box units; /* Those that the wanted pixels depend on. */
    Channel channels[MAX_CHANNELS];
    uint8_t *line;
    Steps steps[TABLES];
} Decoder;

static int smaller(int a, int b) { return a < b ? a : b; }
static int larger(int a, int b) { return a > b ? a : b; }

bool can_decode(void) { return usable_paths()->down == avx2_down; }

static bool is_common(const Baseline *jpeg)
{
    const uint8_t *sampling = jpeg->sampling;
    if (jpeg->channels == 1)
        return jpeg->quantisers[0] && sampling[0] == 0x11;
    /* libjpeg does not interpolate the colour of a very narrow picture. */
    return jpeg->quantisers[0] && jpeg->quantisers[1] && jpeg->quantisers[2] && jpeg->width > 4 &&
           (sampling[0] == 0x11 || sampling[0] == 0x21 || sampling[0] == 0x22) &&
           sampling[1] == 0x11 && sampling[2] == 0x11;
}

static Box units_around(const Baseline *jpeg, Box box)
{
    int height = jpeg->unit_height, width = jpeg->unit_width;
    int spare_rows = height > 8, spare_columns = width > 8;
    int top = larger(box.top - spare_rows, 0) / height;
    int left = larger(box.left - spare_columns, 0) / width;
    int bottom = (smaller(box.top + box.height + spare_rows, jpeg->height) - 1) / height;
    int right = (smaller(box.left + box.width + spare_columns, jpeg->width) - 1) / width;
    return (Box){top, left, bottom + 1 - top, right + 1 - left};
}

/* False if memory ran out. */
static bool prepare(Decoder *d)
{
    const Baseline *jpeg = d->jpeg;
    size_t width = (size_t)d->units.width * (size_t)jpeg->unit_width + 2 * MARGIN;
    bool has_memory = (d->line = malloc(3 * width)), has_steps[TABLES] = {0};
    for (int number = 0; number < jpeg->channels; number++) {
        Channel *c = &d->channels[number];
        c->across = jpeg->sampling[number] >> 4;
        c->down = jpeg->sampling[number] & 15;
        c->pairs = (d->units.width * c->across + 1) / 2;
        spread_quantisers(&c->quantisers, jpeg->quantisers[number]);
        size_t pairs = (size_t)(c->pairs * c->down);
        c->coefficients = calloc(pairs, sizeof(Pair));
        c->samples = calloc(2 * pairs * PAIR_SAMPLES + MARGIN, 1);
        c->widened = calloc(width, 1);
        has_memory = has_memory && c->coefficients && c->samples && c->widened;
    }
    for (const Block *block = jpeg->blocks; block < jpeg->blocks + jpeg->count; block++) {
        ptrdiff_t number = block->ac - jpeg->ac;
        if (!has_steps[number])
            steps_build(&d->steps[number], &block->ac->table);
        has_steps[number] = true;
    }
    return has_memory;
}

static void release(Decoder *d)
{
    for (Channel *c = d->channels; c < d->channels + MAX_CHANNELS; c++) {
        free(c->coefficients);
        free(c->samples);
        free(c->widened);
    }
    free(d->line);
}

/* `y` counts the channel's own lines, from the top of the picture. */
static uint8_t *samples_at(const Channel *c, int y)
{
    return c->samples + (y & (16 * c->down - 1)) * 16 * c->pairs;
}

static bool read_row(Decoder *d, int row)
{
    const Baseline *jpeg = d->jpeg;
    if (!seek(&d->cursor, row * jpeg->columns + d->units.left, jpeg, d->table))
        return false;
    Target targets[MAX_BLOCKS];
    for (int number = 0, block = 0; number < jpeg->channels; number++) {
        const Channel *c = &d->channels[number];
        for (int i = 0; i < c->across * c->down; i++, block++)
            targets[block] = (Target){&d->steps[jpeg->blocks[block].ac - jpeg->ac],
                                      c->coefficients + i / c->across * c->pairs, i % c->across,
                                      c->across};
    }
    if (!read_units(&d->cursor, jpeg, targets, d->units.width))
        return false;
    for (const Channel *c = d->channels; c < d->channels + jpeg->channels; c++)
        for (int i = 0; i < c->down; i++)
            if (!transform(samples_at(c, 8 * (row * c->down + i)), c->coefficients + i * c->pairs,
                           c->pairs, &c->quantisers))
                return false;
    return true;
}

/* A colour channel at line `y` of the picture, from the left edge of the units. */
static const uint8_t *colour_at(const Decoder *d, const Channel *c, int y)
{
    const Baseline *jpeg = d->jpeg;
    if (jpeg->unit_width == 8)
        return samples_at(c, y);
    int count = smaller(8 * d->units.width, (jpeg->width + 1) / 2 - 8 * d->units.left);
    if (jpeg->unit_height == 8) {
        widen(c->widened, samples_at(c, y), NULL, count);
    } else {
        int other = y % 2 ? smaller(y / 2 + 1, (jpeg->height - 1) / 2) : larger(y / 2 - 1, 0);
        widen(c->widened, samples_at(c, y / 2), samples_at(c, other), count);
    }
    return c->widened;
}

static void write_line(const Decoder *d, int y, Box box, uint8_t *out)
{
    int x = box.left - d->units.left * d->jpeg->unit_width;
    const uint8_t *pixels = samples_at(&d->channels[0], y) + x;
    if (d->jpeg->channels == 3) {
        to_rgb(d->line, pixels, colour_at(d, &d->channels[1], y) + x,
               colour_at(d, &d->channels[2], y) + x, box.width);
        pixels = d->line;
    }
    size_t size = (size_t)box.width * (size_t)d->jpeg->channels;
    memcpy(out + (size_t)(y - box.top) * size, pixels, size);
}

static bool fill(Decoder *d, Box box, uint8_t *out)
{
    int y = box.top, last = d->units.top + d->units.height - 1;
    for (int row = d->units.top; row <= last; row++) {
        if (!read_row(d, row))
            return false;
        /* A row's last line may need the colour of the next. */
        int ready = (row + 1) * d->jpeg->unit_height - (row < last);
        for (; y < smaller(ready, box.top + box.height); y++)
            write_line(d, y, box, out);
    }
    return d->table || ends_soundly(&d->cursor, d->jpeg);
}

bool decode_box(const Baseline *jpeg, const uint8_t *table, size_t table_size, Box box, Bytes out)
{
    if (!can_decode() || !is_common(jpeg) || !baseline_has(jpeg, box) ||
        out.size != (size_t)box.height * (size_t)box.width * (size_t)jpeg->channels ||
        (table && table_size != seek_table_size(jpeg)))
        return false;
    Decoder *d = malloc(sizeof *d);
    if (!d)
        return false;
    memset(d, 0, offsetof(Decoder, steps)); /* The steps are large, and are built when needed. */
    d->jpeg = jpeg;
    d->table = table;
    d->cursor.bits = jpeg->bits;
    d->units = units_around(jpeg, box);
    bool done = prepare(d) && fill(d, box, out.start);
    release(d);
    free(d);
    return done;
}
#endif
