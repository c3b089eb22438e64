/* A row of units at a time: its codes become coefficients, those become each channel's samples, and
 * the samples become lines of pixels. Subsampled colour is interpolated from the lines above and
 * below, so two rows of units are kept.
 */
#include "decode.h"

#include "paths.h"

#ifndef HAVE_AVX2
bool can_decode(void) { return false; }

bool decode_box(const Baseline *jpeg, const uint8_t *table, size_t table_size, Box box, int pitch,
                Bytes out, uint8_t *made)
{
    (void)jpeg, (void)table, (void)table_size, (void)box, (void)pitch, (void)out, (void)made;
    return false;
}
#else
#include <stdlib.h>
#include <string.h>

#include "coefficients.h"
#include "pixels.h"

typedef struct {
    int across, down; /* Blocks in a unit. */
    int side;         /* Of a block, in samples. */
    ptrdiff_t pairs;  /* In a row of blocks. */
    Pair quantisers;
    Pair *coefficients; /* `down` rows of blocks. */
    uint8_t *samples;   /* Twice as many. */
    uint8_t *widened;   /* A line of subsampled colour, at full size. */
} Channel;

/* The picture after it has shrunk. */
typedef struct {
    int height, width, unit_height, unit_width;
    int side, colour_side;   /* Of a block, in samples. */
    bool is_narrow, is_flat; /* Whether colour has half the columns, and half the lines. */
} Shape;

typedef struct {
    const Baseline *jpeg;
    Shape shape;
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
    return jpeg->quantisers[0] && jpeg->quantisers[1] && jpeg->quantisers[2] &&
           (sampling[0] == 0x11 || sampling[0] == 0x21 || sampling[0] == 0x22) &&
           sampling[1] == 0x11 && sampling[2] == 0x11;
}

static Shape shrunk(const Baseline *jpeg, int pitch)
{
    Shape s = {.height = (jpeg->height + pitch - 1) / pitch,
               .width = (jpeg->width + pitch - 1) / pitch,
               .unit_height = jpeg->unit_height / pitch,
               .unit_width = jpeg->unit_width / pitch,
               .side = 8 / pitch};
    /* Colour that is halved on both axes shrinks by half as much, and so has the full size. */
    s.colour_side = smaller(8, smaller(s.unit_height, s.unit_width));
    s.is_narrow = s.colour_side < s.unit_width;
    s.is_flat = s.colour_side < s.unit_height;
    return s;
}

static bool lies_in(Shape s, Box box)
{
    return box.top >= 0 && box.height > 0 && box.height <= s.height - box.top && box.left >= 0 &&
           box.width > 0 && box.width <= s.width - box.left;
}

static Box units_around(Shape s, Box box)
{
    int top = larger(box.top - s.is_flat, 0) / s.unit_height;
    int left = larger(box.left - s.is_narrow, 0) / s.unit_width;
    int bottom = (smaller(box.top + box.height + s.is_flat, s.height) - 1) / s.unit_height;
    int right = (smaller(box.left + box.width + s.is_narrow, s.width) - 1) / s.unit_width;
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
        c->side = number ? d->shape.colour_side : d->shape.side;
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
    return c->samples + (y & (2 * c->side * c->down - 1)) * 16 * c->pairs;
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
            if (!transform(samples_at(c, c->side * (row * c->down + i)),
                           c->coefficients + i * c->pairs, c->pairs, &c->quantisers, c->side))
                return false;
    return true;
}

/* A colour channel at line `y` of the picture, from the left edge of the units. */
static const uint8_t *colour_at(const Decoder *d, const Channel *c, int y)
{
    const Shape *s = &d->shape;
    if (!s->is_narrow)
        return samples_at(c, y);
    int count = smaller(c->side * d->units.width, (s->width + 1) / 2 - c->side * d->units.left);
    if (c->side == 1) { /* At this size libjpeg does not interpolate. */
        for (int x = 0; x < 2 * count; x++)
            c->widened[x] = samples_at(c, y)[x / 2];
    } else if (!s->is_flat) {
        widen(c->widened, samples_at(c, y), NULL, count);
    } else {
        int other = y % 2 ? smaller(y / 2 + 1, (s->height - 1) / 2) : larger(y / 2 - 1, 0);
        widen(c->widened, samples_at(c, y / 2), samples_at(c, other), count);
    }
    return c->widened;
}

static void write_line(const Decoder *d, int y, Box box, uint8_t *out)
{
    int x = box.left - d->units.left * d->shape.unit_width;
    const uint8_t *pixels = samples_at(&d->channels[0], y) + x;
    size_t size = (size_t)box.width * (size_t)d->jpeg->channels;
    out += (size_t)(y - box.top) * size;
    if (d->jpeg->channels == 3) { /* It may overrun into the lines that are yet to be written. */
        int64_t room = (int64_t)(box.top + box.height - 1 - y) * box.width;
        uint8_t *line = room < MARGIN ? d->line : out;
        to_rgb(line, pixels, colour_at(d, &d->channels[1], y) + x,
               colour_at(d, &d->channels[2], y) + x, box.width);
        pixels = line;
    }
    if (pixels != out)
        memcpy(out, pixels, size);
}

static bool fill(Decoder *d, Box box, uint8_t *out)
{
    int y = box.top, last = d->units.top + d->units.height - 1;
    for (int row = d->units.top; row <= last; row++) {
        if (!read_row(d, row))
            return false;
        /* A row's last line may need the colour of the next. */
        int ready = (row + 1) * d->shape.unit_height - (d->shape.is_flat && row < last);
        for (; y < smaller(ready, box.top + box.height); y++)
            write_line(d, y, box, out);
    }
    return d->table || ends_soundly(&d->cursor, d->jpeg);
}

bool decode_box(const Baseline *jpeg, const uint8_t *table, size_t table_size, Box box, int pitch,
                Bytes out, uint8_t *made)
{
    if (!can_decode() || !is_common(jpeg) || pitch < 1 || 8 % pitch)
        return false;
    Shape shape = shrunk(jpeg, pitch);
    /* libjpeg does not interpolate the colour of a very narrow picture. */
    if ((jpeg->channels > 1 && shape.width <= 4) || !lies_in(shape, box) ||
        !baseline_has(jpeg, box) ||
        out.size != (size_t)box.height * (size_t)box.width * (size_t)jpeg->channels ||
        (table && table_size != seek_table_size(jpeg)))
        return false;
    Decoder *d = malloc(sizeof *d);
    if (!d)
        return false;
    memset(d, 0, offsetof(Decoder, steps)); /* The steps are large, and are built when needed. */
    d->jpeg = jpeg;
    d->shape = shape;
    d->table = table;
    d->cursor = cursor_at_start(jpeg, table ? NULL : made);
    d->units = units_around(shape, box);
    bool done = prepare(d) && fill(d, box, out.start);
    release(d);
    free(d);
    return done;
}
#endif
