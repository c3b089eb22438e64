#include "tfrecord.h"

static uint64_t little_endian(const uint8_t *bytes, int count)
{
    uint64_t number = 0;
    while (count--)
        number = number << 8 | bytes[count];
    return number;
}

/* The masked CRC-32C of a length's eight bytes, which are too few to call for a table. */
static uint32_t length_checksum(uint64_t length)
{
    uint64_t rest = length ^ UINT32_MAX;
    for (int bit = 0; bit < 64; bit++)
        rest = rest >> 1 ^ (-(rest & 1) & 0x82F63B78);
    uint32_t crc = ~(uint32_t)rest;
    return (crc >> 15 | crc << 17) + 0xA282EAD8;
}

size_t first_tfrecord(Span text, uint64_t limit)
{
    size_t frame = TFRECORD_HEADER + TFRECORD_FOOTER;
    if (span_size(text) < frame)
        return 0;
    uint64_t length = little_endian(text.at, 8);
    if (length > limit || length > span_size(text) - frame)
        return 0;
    return length_checksum(length) == little_endian(text.at + 8, 4) ? frame + length : 0;
}
