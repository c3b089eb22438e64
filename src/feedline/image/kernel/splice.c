/* A block's DC coefficient is coded as its difference from the block before. So the bits of a run
 * of units can be copied as they are, but for the differences in its first unit. A run ends with a
 * row of the box, or at a restart marker: the result has none, since they slow libjpeg down.
 */
#include "splice.h"

#include <stdlib.h>
#include <string.h>

#include "seek.h"

enum {
    DC_SIZES = 12,  /* A difference takes from 0 to 11 bits. */
    DC_BYTES = 4,   /* With its code, it takes less than this. */
    ADDED_BITS = 4, /* By which the codes that we add are longer than a table's own. */
    /* libjpeg takes its fast path only while it has this much for each block of a unit. */
    LOOKAHEAD = 512,
};

/* A DC table with a code for every size, as far as it has room. */
typedef struct {
    Table table;
    int count;
    uint16_t codes[DC_SIZES];
    uint8_t lengths[DC_SIZES];
} Encoder;

typedef struct {
    uint8_t *next;
    uint64_t pending; /* Fewer than 8 bits, at its low end. */
    int count;
} Writer;

typedef struct {
    const Baseline *jpeg;
    const uint8_t *table;
    Cursor cursor;
    Writer writer;
    int64_t levels[MAX_CHANNELS]; /* As a decoder of the result has them. */
    Encoder encoders[TABLES];
} Splicer;

static int list_codes(Encoder *encoder)
{
    int longest = 0, code = 0;
    encoder->count = 0;
    for (int length = 1; length <= 16; length++, code *= 2) {
        for (int n = encoder->table.counts[length - 1]; n--; code++) {
            int size = encoder->table.symbols[encoder->count++];
            longest = length;
            if (size < DC_SIZES) {
                encoder->codes[size] = (uint16_t)code;
                encoder->lengths[size] = (uint8_t)length;
            }
        }
    }
    return longest;
}

/* An optimised table has only the sizes that its file uses. No code is all ones, so longer ones
 * can be added there, and the file's own stay as they are. */
static void complete(Encoder *encoder, const Table *table)
{
    *encoder = (Encoder){.table = *table};
    int length = list_codes(encoder) + ADDED_BITS;
    for (int size = 0; size < DC_SIZES && length <= 16 && encoder->count < 256; size++) {
        if (!encoder->lengths[size]) {
            encoder->table.counts[length - 1]++;
            encoder->table.symbols[encoder->count++] = (uint8_t)size;
        }
    }
    list_codes(encoder);
}

/* Writes from 1 to 56 bits, and may touch 8 bytes. */
static inline void put(Writer *writer, uint64_t value, int count)
{
    writer->pending = writer->pending << count | value;
    writer->count += count;
    uint64_t word = writer->pending << (64 - writer->count);
    for (int i = 0; i < 8; i++)
        writer->next[i] = (uint8_t)(word >> (56 - 8 * i));
    writer->next += writer->count >> 3;
    writer->count &= 7;
}

static void put_from(Writer *writer, const uint8_t *bytes, int64_t from, int count)
{
    if (count)
        put(writer, load_big_endian(bytes + (from >> 3)) << (from & 7) >> (64 - count), count);
}

static void copy_bits(Writer *writer, const Bits *bits, int64_t from)
{
    int head = bits->bit - from < 8 - writer->count ? (int)(bits->bit - from) : 8 - writer->count;
    put_from(writer, bits->bytes, from, head);
    from += head;
    /* The writer now stands between bytes, so compilers can make this a vector loop. */
    const uint8_t *restrict in = bits->bytes + (from >> 3);
    uint8_t *restrict out = writer->next;
    int64_t size = (bits->bit - from) >> 3;
    uint16_t factor = (uint16_t)(1 << (from & 7));
    for (int64_t i = 0; i < size; i++)
        out[i] = (uint8_t)((uint16_t)((in[i] << 8 | in[i + 1]) * factor) >> 8);
    writer->next += size;
    put_from(writer, bits->bytes, from + 8 * size, (int)((bits->bit - from) & 7));
}

static bool put_difference(Writer *writer, const Encoder *encoder, int64_t difference)
{
    int size = 0;
    while (llabs(difference) >> size)
        size++;
    if (size >= DC_SIZES || !encoder->lengths[size])
        return false;
    uint64_t value = (uint64_t)(difference < 0 ? difference + (1 << size) - 1 : difference);
    put(writer, (uint64_t)encoder->codes[size] << size | value, encoder->lengths[size] + size);
    return true;
}

static bool copy_run(Splicer *s, int64_t first, int64_t stop)
{
    const Baseline *jpeg = s->jpeg;
    Cursor *cursor = &s->cursor;
    if (!seek(cursor, first, jpeg, s->table) || !begin_unit(cursor, jpeg))
        return false;
    for (const Block *block = jpeg->blocks; block < jpeg->blocks + jpeg->count; block++) {
        int64_t *level = &cursor->levels[block->channel], *written = &s->levels[block->channel];
        if (!pass_dc(&cursor->bits, block->dc, level) ||
            !put_difference(&s->writer, &s->encoders[block->dc - jpeg->dc], *level - *written))
            return false;
        *written = *level;
        int64_t from = cursor->bits.bit;
        if (!pass_ac(&cursor->bits, block->ac))
            return false;
        copy_bits(&s->writer, &cursor->bits, from);
    }
    cursor->unit++;
    int64_t from = cursor->bits.bit;
    if (!seek(cursor, stop, jpeg, s->table))
        return false;
    copy_bits(&s->writer, &cursor->bits, from);
    memcpy(s->levels, cursor->levels, sizeof s->levels);
    return true;
}

static bool copy_rows(Splicer *s, int64_t corner, int64_t rows, int64_t columns)
{
    int64_t interval = s->jpeg->interval ? s->jpeg->interval : s->jpeg->units;
    for (; rows--; corner += s->jpeg->columns) {
        for (int64_t first = corner, stop; first < corner + columns; first = stop) {
            int64_t restart = first - first % interval + interval;
            stop = restart < corner + columns ? restart : corner + columns;
            if (!copy_run(s, first, stop))
                return false;
        }
    }
    if (s->writer.count) /* The last byte is filled with ones. */
        put(&s->writer, 0xffu >> s->writer.count, 8 - s->writer.count);
    return true;
}

static uint8_t *append(uint8_t *out, const void *bytes, size_t size)
{
    return (uint8_t *)memcpy(out, bytes, size) + size;
}

/* The file's own header, so that libjpeg reads it alike, and then what overrides parts of it. */
static uint8_t *append_header(uint8_t *start, const Splicer *s, Box box)
{
    const Baseline *jpeg = s->jpeg;
    uint8_t *out = append(start, jpeg->file, jpeg->scan_at);
    uint8_t size[] = {box.height >> 8, box.height & 255, box.width >> 8, box.width & 255};
    append(start + jpeg->size_at, size, sizeof size);
    for (int number = 0; number < TABLES; number++) {
        int count = s->encoders[number].count, length = 19 + count;
        if (count) {
            out = append(out, (uint8_t[]){0xff, 0xc4, length >> 8, length & 255, number}, 5);
            out = append(out, &s->encoders[number].table, 16 + (size_t)count);
        }
    }
    out = append(out, "\xff\xdd\0\4\0\0", 6); /* No restart markers. */
    return append(out, jpeg->file + jpeg->scan_at, jpeg->coded_at - jpeg->scan_at);
}

static uint8_t *append_stuffed(uint8_t *out, const uint8_t *next, const uint8_t *stop)
{
    for (const uint8_t *found; (found = memchr(next, 0xff, (size_t)(stop - next)));) {
        out = append(out, next, (size_t)(found + 1 - next));
        *out++ = 0;
        next = found + 1;
    }
    return append(out, next, (size_t)(stop - next));
}

static Bytes wrap(const Splicer *s, Box box, const uint8_t *coded)
{
    size_t header = s->jpeg->coded_at + TABLES * (5 + sizeof(Table)) + 6;
    size_t padding = LOOKAHEAD * (size_t)s->jpeg->count;
    uint8_t *start = malloc(header + 2 * (size_t)(s->writer.next - coded) + 2 + padding);
    if (!start)
        return (Bytes){0};
    uint8_t *out = append_stuffed(append_header(start, s, box), coded, s->writer.next);
    out = append(out, "\xff\xd9", 2);
    memset(out, 0, padding);
    return (Bytes){start, (size_t)(out - start) + padding};
}

Bytes splice_box(const Baseline *jpeg, const uint8_t *table, size_t table_size, Box box)
{
    if (!baseline_has(jpeg, box) || box.top % jpeg->unit_height || box.left % jpeg->unit_width ||
        table_size != seek_table_size(jpeg))
        return (Bytes){0};
    int64_t corner = box.top / jpeg->unit_height * jpeg->columns + box.left / jpeg->unit_width;
    int64_t rows = (box.height - 1) / jpeg->unit_height + 1;
    int64_t columns = (box.width - 1) / jpeg->unit_width + 1;
    int64_t runs = rows + (jpeg->interval ? jpeg->units / jpeg->interval : 0);

    uint8_t *coded = malloc((size_t)(jpeg->bits.size + runs * jpeg->count * DC_BYTES) + 16);
    Splicer s = {.jpeg = jpeg, .table = table, .cursor.bits = jpeg->bits, .writer.next = coded};
    for (const Block *block = jpeg->blocks; block < jpeg->blocks + jpeg->count; block++)
        complete(&s.encoders[block->dc - jpeg->dc], &block->dc->table);
    Bytes result = {0};
    if (coded && copy_rows(&s, corner, rows, columns))
        result = wrap(&s, box, coded);
    free(coded);
    return result;
}
