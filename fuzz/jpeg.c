/* A file's last 8 bytes choose a box and a pitch, and damage its seek table. */
#include <stdlib.h>
#include <string.h>

#include "decode.h"
#include "seek.h"
#include "splice.h"

static void splice_and_read(const Baseline *jpeg, Bytes table, Box box, bool is_right)
{
    Bytes part = splice_box(jpeg, table.start, table.size, box);
    Baseline *again = part.start ? baseline_open(part.start, part.size) : NULL;
    if (is_right && part.start) {
        /* A splice is itself a whole JPEG, with exactly the blocks that its header promises. */
        int64_t levels[MAX_CHANNELS] = {0};
        for (int64_t unit = 0; again && unit < again->units; unit++)
            if (!pass_unit(&again->bits, again->blocks, again->count, levels))
                abort();
        if (!again || (again->bits.bit + 7) / 8 != again->bits.size)
            abort();
    }
    baseline_close(again);
    free(part.start);
}

static Bytes decoded(const Baseline *jpeg, Bytes table, Box box, int pitch)
{
    size_t size = (size_t)box.height * box.width * jpeg->channels;
    Bytes pixels = {malloc(size), size};
    if (decode_box(jpeg, table.start, table.size, box, pitch, pixels, NULL))
        return pixels;
    free(pixels.start);
    return (Bytes){0};
}

static Box shrunk(Box box, int pitch)
{
    return (Box){box.top / pitch, box.left / pitch, (box.height + pitch - 1) / pitch,
                 (box.width + pitch - 1) / pitch};
}

/* Only a sound file is decoded whole, and its crops are then parts of that. */
static void decode_and_compare(const Baseline *jpeg, Bytes table, Box box, int pitch)
{
    Box all = shrunk((Box){0, 0, jpeg->height, jpeg->width}, pitch);
    Bytes whole = decoded(jpeg, (Bytes){0}, all, pitch);
    Bytes part = decoded(jpeg, table, box = shrunk(box, pitch), pitch);
    if (whole.start && !(table.start && part.start))
        abort();
    for (size_t y = 0, size = part.size / box.height; whole.start && y < (size_t)box.height; y++) {
        size_t first = ((box.top + y) * all.width + box.left) * jpeg->channels;
        if (memcmp(part.start + y * size, whole.start + first, size))
            abort();
    }
    free(whole.start);
    free(part.start);
}

static Box box_from(const Baseline *jpeg, const uint8_t *choice, int down, int across)
{
    Box box = {.top = jpeg->height * choice[0] / 256 / down * down,
               .left = jpeg->width * choice[1] / 256 / across * across};
    box.height = 1 + (jpeg->height - box.top) * choice[2] / 256;
    box.width = 1 + (jpeg->width - box.left) * choice[3] / 256;
    return box;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size > 2 * sizeof(Table)) {
        Bits bits = {data + 2 * sizeof(Table), (int64_t)(size - 2 * sizeof(Table)), 0};
        walk(&bits, (const Table *)data, 1, INT64_MAX);
    }
    if (size && outline_of(data, size).scan >= size)
        abort();
    Baseline *jpeg = size > 8 ? baseline_open(data, size - 8) : NULL;
    if (!jpeg)
        return 0;
    const uint8_t *choice = data + size - 8;
    Box box = box_from(jpeg, choice, jpeg->unit_height, jpeg->unit_width);
    bool has_room = baseline_has(jpeg, box); /* Or the pixels of a forged size would not fit. */

    int pitch = choice[7] & 1 ? 1 : 1 << choice[6] % 4;
    Bytes table = seek_table_make(jpeg);
    if (has_room)
        decode_and_compare(jpeg, table, box_from(jpeg, choice, 1, 1), pitch);
    if (table.start)
        splice_and_read(jpeg, table, box, true);
    else
        table = (Bytes){calloc(seek_table_size(jpeg), 1), seek_table_size(jpeg)};
    table.start[choice[4] % table.size] ^= choice[5];
    table.start[choice[6] % table.size] ^= choice[7];
    splice_and_read(jpeg, table, box, false);
    if (has_room)
        free(decoded(jpeg, table, shrunk(box, pitch), pitch).start);
    free(table.start);
    baseline_close(jpeg);
    return 0;
}
