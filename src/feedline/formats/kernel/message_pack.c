#include "message_pack.h"

enum { FIXED_ARRAY = 0x90, BIN_8 = 0xC4, UINT_8 = 0xCC, ARRAY_16 = 0xDC, ARRAY_32 };

/* A MessagePack tag, and a big-endian number of so many bytes. */
static uint8_t *put_tagged(uint8_t *out, int tag, uint64_t number, int width)
{
    *out++ = (uint8_t)tag;
    while (width--)
        *out++ = (uint8_t)(number >> 8 * width);
    return out;
}

/* `tag` is for a number of one byte, and those after it for two, four and eight. */
static uint8_t *put_shortest(uint8_t *out, int tag, uint64_t number)
{
    int step = (number > UINT8_MAX) + (number > UINT16_MAX) + (number > UINT32_MAX);
    return put_tagged(out, tag + step, number, 1 << step);
}

static uint8_t *put_bytes(uint8_t *out, const uint8_t *bytes, size_t size)
{
    return (uint8_t *)memcpy(put_shortest(out, BIN_8, size), bytes, size) + size;
}

uint8_t *put_count(uint8_t *out, uint32_t count)
{
    return count < 16            ? put_tagged(out, FIXED_ARRAY + (int)count, 0, 0)
           : count <= UINT16_MAX ? put_tagged(out, ARRAY_16, count, 2)
                                 : put_tagged(out, ARRAY_32, count, 4);
}

uint8_t *put_record(uint8_t *out, uint64_t label, Span record, size_t tail)
{
    out = put_tagged(out, FIXED_ARRAY + (tail ? 3 : 2), 0, 0);
    out = label < 128 ? put_tagged(out, (int)label, 0, 0) : put_shortest(out, UINT_8, label);
    out = put_bytes(out, record.at, span_size(record) - tail);
    return tail ? put_bytes(out, record.end - tail, tail) : out;
}
