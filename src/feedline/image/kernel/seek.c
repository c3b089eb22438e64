/* A point is 64 bits in the host's byte order: a bit's place, and below it each channel's level.
 * Points lie a fixed number of units apart, which is chosen to make them 2.5% of the scan's size.
 */
#include "seek.h"

#include <stdlib.h>
#include <string.h>

enum {
    BYTES_PER_POINT = 320,
    LEVEL_BITS = 12,
    ZERO_LEVEL = 1 << (LEVEL_BITS - 1),
};

static int64_t stride_of(const Baseline *jpeg)
{
    int64_t points = jpeg->bits.size / BYTES_PER_POINT + 1;
    return (jpeg->units + points - 1) / points;
}

static bool store_point(uint8_t *to, const Cursor *cursor)
{
    uint64_t point = (uint64_t)cursor->bits.bit;
    for (int channel = 0; channel < MAX_CHANNELS; channel++) {
        uint64_t level = (uint64_t)(cursor->levels[channel] + ZERO_LEVEL);
        if (level >> LEVEL_BITS) /* No 8-bit picture has such a level. */
            return false;
        point = point << LEVEL_BITS | level;
    }
    memcpy(to, &point, sizeof point);
    return true;
}

static bool load_point(Cursor *cursor, const uint8_t *from)
{
    uint64_t point;
    memcpy(&point, from, sizeof point);
    for (int channel = MAX_CHANNELS; channel--; point >>= LEVEL_BITS)
        cursor->levels[channel] = (int64_t)(point % (1 << LEVEL_BITS)) - ZERO_LEVEL;
    if ((int64_t)point < cursor->bits.bit || (int64_t)point > 8 * cursor->bits.size)
        return false;
    cursor->bits.bit = (int64_t)point;
    return true;
}

bool begin_unit(Cursor *cursor, const Baseline *jpeg)
{
    if (!jpeg->interval || !cursor->unit || cursor->unit % jpeg->interval)
        return true;
    int64_t byte = (cursor->bits.bit + 7) / 8;
    cursor->bits.bit = 8 * byte;
    memset(cursor->levels, 0, sizeof cursor->levels);
    return byte == jpeg->restarts[cursor->unit / jpeg->interval - 1];
}

bool end_unit(Cursor *cursor)
{
    if (++cursor->unit != cursor->due)
        return true;
    cursor->due += cursor->stride;
    cursor->point += sizeof(uint64_t);
    return store_point(cursor->point - sizeof(uint64_t), cursor);
}

Cursor cursor_at_start(const Baseline *jpeg, uint8_t *made)
{
    int64_t stride = stride_of(jpeg);
    return (Cursor){.bits = jpeg->bits, .point = made, .due = made ? stride : 0, .stride = stride};
}

static bool walk_to(Cursor *cursor, int64_t unit, const Baseline *jpeg)
{
    while (cursor->unit < unit)
        if (!begin_unit(cursor, jpeg) ||
            !pass_unit(&cursor->bits, jpeg->blocks, jpeg->count, cursor->levels) ||
            !end_unit(cursor))
            return false;
    return true;
}

bool ends_soundly(Cursor *cursor, const Baseline *jpeg)
{
    return walk_to(cursor, jpeg->units, jpeg) && (cursor->bits.bit + 7) / 8 == jpeg->bits.size;
}

/* The start needs no point. */
size_t seek_table_size(const Baseline *jpeg)
{
    return (size_t)(jpeg->units / stride_of(jpeg)) * sizeof(uint64_t);
}

Bytes seek_table_make(const Baseline *jpeg)
{
    size_t size = seek_table_size(jpeg);
    uint8_t *table = malloc(size);
    Cursor cursor = cursor_at_start(jpeg, table);
    if (table && ends_soundly(&cursor, jpeg))
        return (Bytes){table, size};
    free(table);
    return (Bytes){0};
}

bool seek(Cursor *cursor, int64_t unit, const Baseline *jpeg, const uint8_t *table)
{
    int64_t stride = stride_of(jpeg), points = unit / stride;
    if (table && points * stride > cursor->unit) {
        cursor->unit = points * stride;
        if (!load_point(cursor, table + (size_t)(points - 1) * sizeof(uint64_t)))
            return false;
    }
    return walk_to(cursor, unit, jpeg);
}
