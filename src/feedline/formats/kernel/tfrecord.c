#include "tfrecord.h"

/* CRC_32C[n][byte] is what that byte adds to a checksum, with n bytes after it. */
static uint32_t CRC_32C[8][256];

void tfrecord_prepare(void)
{
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int after = 0; after < 8; after++) {
            for (int bit = 0; bit < 8; bit++)
                crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
            CRC_32C[after][byte] = crc;
        }
    }
}

/* The masked CRC-32C of a length's eight bytes, which are too few for a call of the library. */
static uint32_t length_checksum(uint64_t length)
{
    uint32_t crc = UINT32_MAX;
    for (int n = 0; n < 8; n++)
        crc ^= CRC_32C[7 - n][(length ^ UINT32_MAX) >> 8 * n & 255];
    return (crc >> 15 | crc << 17) + 0xA282EAD8;
}

size_t first_tfrecord(Span text, uint64_t limit)
{
    size_t frame = TFRECORD_HEADER + TFRECORD_FOOTER;
    if (span_size(text) < frame)
        return 0;
    uint64_t length = load_little_endian(text.at);
    if (length > limit || length > span_size(text) - frame)
        return 0;
    uint32_t stated = (uint32_t)load_little_endian(text.at + 8); /* A frame has 8 bytes more. */
    return length_checksum(length) == stated ? frame + length : 0;
}
