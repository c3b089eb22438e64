#include "flac.h"

#include "subframe.h"

/* The ways to code two channels by their difference, which takes one bit more. */
enum { LEFT_SIDE = 8, SIDE_RIGHT, MID_SIDE };

typedef struct {
    int64_t first;
    int count, layout;
    size_t size;
} Frame;

/* CRC_16[n][byte] is the checksum of that byte with n zeros after it. */
static uint16_t CRC_16[8][256];

void flac_prepare(void)
{
    for (int byte = 0; byte < 256; byte++) {
        uint16_t crc = (uint16_t)(byte << 8);
        for (int zeros = 0; zeros < 8; zeros++) {
            for (int bit = 0; bit < 8; bit++)
                crc = (uint16_t)(crc << 1 ^ (crc >> 15 ? 0x8005 : 0));
            CRC_16[zeros][byte] = crc;
        }
    }
}

/* Both checksums come to 0 over bytes that end in theirs. */
static uint16_t crc_16(const uint8_t *bytes, size_t size)
{
    uint16_t crc = 0;
    for (; size >= 8; bytes += 8, size -= 8) {
        uint16_t rest = 0;
        for (int n = 2; n < 8; n++)
            rest ^= CRC_16[7 - n][bytes[n]];
        crc = rest ^ CRC_16[7][bytes[0] ^ crc >> 8] ^ CRC_16[6][bytes[1] ^ (crc & 255)];
    }
    for (; size; bytes++, size--)
        crc = (uint16_t)(crc << 8) ^ CRC_16[0][*bytes ^ crc >> 8];
    return crc;
}

static uint8_t crc_8(const uint8_t *bytes, size_t size)
{
    uint8_t crc = 0;
    for (size_t n = 0; n < size; n++) {
        crc ^= bytes[n];
        for (int bit = 0; bit < 8; bit++)
            crc = (uint8_t)(crc << 1 ^ (crc >> 7 ? 7 : 0));
    }
    return crc;
}

/* Coded as UTF-8 is, with up to seven bytes. */
static int64_t take_number(Bits *bits)
{
    int ones = 0;
    while (ones < 7 && take(bits, 1))
        ones++;
    int64_t number = take(bits, ones < 7 ? 7 - ones : 1);
    for (int n = 1; n < ones; n++)
        number = number << 6 | (take(bits, 8) & 63);
    return number;
}

static bool read_header(Stream stream, Bits *bits, Frame *frame)
{
    static const int WIDTHS[8] = {0, 8, 12, -1, 16, 20, 24, 32}; /* 0 is the stream's own. */
    if (take(bits, 15) != 0x7ffc)
        return false;
    bool counts_samples = take(bits, 1); /* Or else frames, which are then of one size. */
    int block = take(bits, 4), rate = take(bits, 4);
    frame->layout = take(bits, 4);
    int width = WIDTHS[take(bits, 4) >> 1];
    frame->first = take_number(bits) * (counts_samples ? 1 : stream.max_block);
    frame->count = block >= 8   ? 1 << block
                   : block >= 6 ? (int)take(bits, block == 6 ? 8 : 16) + 1
                   : block >= 2 ? 144 << block
                                : 192 * block;
    take(bits, rate == 12 ? 8 : rate == 13 || rate == 14 ? 16 : 0);
    take(bits, 8); /* The checksum. */
    int channels = frame->layout < LEFT_SIDE ? frame->layout + 1 : 2;
    return !is_overrun(bits) && !crc_8(bits->bytes, bits->bit / 8) && frame->layout <= MID_SIDE &&
           channels == stream.channels && (!width || width == stream.bits) && frame->count &&
           frame->count <= stream.max_block;
}

/* Leaves the channels one after another in `room`, as they are coded. */
static bool read_frame(Stream stream, const uint8_t *bytes, size_t size, int32_t *room, Frame *frame)
{
    Bits bits = {bytes, size, 0};
    if (!read_header(stream, &bits, frame))
        return false;
    for (int channel = 0; channel < stream.channels; channel++) {
        bool is_side = frame->layout >= LEFT_SIDE && channel == (frame->layout != SIDE_RIGHT);
        if (!read_subframe(&bits, stream.bits + is_side, frame->count, room + channel * frame->count))
            return false;
    }
    frame->size = (bits.bit + 7) / 8 + 2;
    return frame->size <= size && !crc_16(bytes, frame->size);
}

static void to_left_and_right(Frame frame, uint32_t *left, uint32_t *right)
{
    for (int n = 0; n < frame.count; n++)
        if (frame.layout == LEFT_SIDE)
            right[n] = left[n] - right[n];
        else if (frame.layout == SIDE_RIGHT)
            left[n] += right[n];
        else {
            uint32_t side = right[n];
            right[n] = left[n] - (uint32_t)((int32_t)side >> 1);
            left[n] = right[n] + side;
        }
}

static void deliver(Stream stream, Frame frame, int32_t *room, Target target)
{
    if (frame.layout >= LEFT_SIDE)
        to_left_and_right(frame, (uint32_t *)room, (uint32_t *)room + frame.count);
    int64_t shift = frame.first - target.first;
    int64_t start = shift < 0 ? -shift : 0;
    int64_t stop = target.count - shift < frame.count ? target.count - shift : frame.count;
    float scale = 1.0f / (float)(1 << (stream.bits - 1));
    if (stream.channels == 1) /* The same, in a form that the compiler gives to vectors. */
        for (int64_t n = start; n < stop; n++)
            target.values[shift + n] = (float)room[n] * scale;
    else
        for (int channel = 0; channel < stream.channels; channel++, room += frame.count)
            for (int64_t n = start; n < stop; n++)
                target.values[(shift + n) * stream.channels + channel] = (float)room[n] * scale;
}

bool flac_find(Stream stream, const uint8_t *bytes, size_t size, int32_t *room, Place *found)
{
    /* False headers are rare in sound. A file that is full of them must not take hours. */
    int tries = 64;
    Frame frame;
    for (size_t at = 0; at + 1 < size && tries; at++) {
        if (bytes[at] != 0xff || !read_header(stream, &(Bits){bytes + at, size - at, 0}, &frame))
            continue;
        if (read_frame(stream, bytes + at, size - at, room, &frame)) {
            *found = (Place){at, frame.first};
            return true;
        }
        tries--;
    }
    return false;
}

Place flac_decode(Stream stream, const uint8_t *bytes, size_t size, int32_t *room, Place place,
                  Target target)
{
    Frame frame;
    while (place.sample < target.first + target.count &&
           read_frame(stream, bytes + place.offset, size - place.offset, room, &frame) &&
           frame.first == place.sample) {
        deliver(stream, frame, room, target);
        place = (Place){place.offset + frame.size, place.sample + frame.count};
    }
    return place;
}
