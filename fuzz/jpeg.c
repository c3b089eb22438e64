/* A file's last 8 bytes choose a box, and damage its seek table. */
#include <stdlib.h>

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

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size > 2 * sizeof(Table)) {
        Bits bits = {data + 2 * sizeof(Table), (int64_t)(size - 2 * sizeof(Table)), 0};
        walk(&bits, (const Table *)data, 1, INT64_MAX);
    }
    Baseline *jpeg = size > 8 ? baseline_open(data, size - 8) : NULL;
    if (!jpeg)
        return 0;
    const uint8_t *choice = data + size - 8;
    Box box = {.top = jpeg->height * choice[0] / 256 / jpeg->unit_height * jpeg->unit_height,
               .left = jpeg->width * choice[1] / 256 / jpeg->unit_width * jpeg->unit_width};
    box.height = 1 + (jpeg->height - box.top) * choice[2] / 256;
    box.width = 1 + (jpeg->width - box.left) * choice[3] / 256;

    Bytes table = seek_table_make(jpeg);
    if (table.start)
        splice_and_read(jpeg, table, box, true);
    else
        table = (Bytes){calloc(seek_table_size(jpeg), 1), seek_table_size(jpeg)};
    table.start[choice[4] % table.size] ^= choice[5];
    table.start[choice[6] % table.size] ^= choice[7];
    splice_and_read(jpeg, table, box, false);
    free(table.start);
    baseline_close(jpeg);
    return 0;
}
