#include "baseline.h"

#include <stdlib.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum {
    FRAME = 0xc0,
    EXTENDED_FRAME = 0xc1,
    PROGRESSIVE_FRAME = 0xc2,
    HUFFMAN_TABLES = 0xc4,
    FIRST_RESTART = 0xd0,
    START = 0xd8,
    END = 0xd9,
    SCAN = 0xda,
    QUANTISERS = 0xdb,
    INTERVAL = 0xdd,
    FIRST_APPLICATION = 0xe0,
    ADOBE = 0xee,
    LAST_APPLICATION = 0xef,
    COMMENT = 0xfe,
};

/* What the segments before the scan have said. */
typedef struct {
    const uint8_t *channels; /* In the frame's header: an id, a sampling and a quantiser each. */
    Table tables[2][TABLES]; /* DC, then AC. One that was never given has no codes. */
    const uint8_t *quantisers[TABLES];
    bool is_unusual; /* Only libjpeg may say what its pixels are, if it has any. */
} Header;

static int two_bytes(const uint8_t *bytes) { return bytes[0] << 8 | bytes[1]; }
static int64_t divided_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

static bool has_length(int marker)
{
    return (FRAME <= marker && marker < FIRST_RESTART) || (SCAN <= marker && marker <= COMMENT);
}

Outline outline_of(const uint8_t *file, size_t size)
{
    Outline found = {0};
    for (size_t at = 2; at + 6 <= size;) {
        int marker = file[at + 1];
        if (file[at] != 0xff || !has_length(marker)) {
            at++;
            continue;
        }
        size_t next = at + 2 + (size_t)two_bytes(file + at + 2);
        if (FRAME <= marker && marker <= PROGRESSIVE_FRAME) {
            found.frame = at;
        } else if (marker == INTERVAL) {
            found.interval = two_bytes(file + at + 4);
        } else if (marker == SCAN) {
            found.scan = next < size ? next : 0;
            found.channels = file[at + 4];
            break;
        }
        at = next;
    }
    return found;
}

static bool read_frame(Baseline *jpeg, Header *header, const uint8_t *body, size_t size)
{
    if (header->channels || size < 6 || body[0] != 8 || (body[5] != 1 && body[5] != 3) ||
        size != 6 + 3u * body[5])
        return false;
    jpeg->size_at = (size_t)(body + 1 - jpeg->file);
    jpeg->height = two_bytes(body + 1);
    jpeg->width = two_bytes(body + 3);
    jpeg->channels = body[5];
    header->channels = body + 6;
    return jpeg->height && jpeg->width && jpeg->height <= MAX_LENGTH && jpeg->width <= MAX_LENGTH;
}

static bool read_tables(Header *header, const uint8_t *body, size_t size)
{
    while (size) {
        size_t length = 17;
        if (size < length || body[0] >> 4 > 1 || (body[0] & 15) >= TABLES)
            return false;
        for (int i = 1; i <= 16; i++)
            length += body[i];
        if (length > size || length > 1 + sizeof(Table))
            return false;
        memcpy(&header->tables[body[0] >> 4][body[0] & 15], body + 1, length - 1);
        body += length;
        size -= length;
    }
    return true;
}

static void read_quantisers(Header *header, const uint8_t *body, size_t size)
{
    for (; size >= 65 && body[0] < TABLES; body += 65, size -= 65)
        header->quantisers[body[0]] = body + 1;
    header->is_unusual |= size > 0; /* 16 bits each, or damage. */
}

/* Channels named R, G and B are not YCbCr, and libjpeg refuses repeated names and huge DC sizes. */
static bool is_plain(const Baseline *jpeg, const Header *header)
{
    const uint8_t *names = header->channels;
    if (jpeg->channels == 3 && !(names[0] < names[3] && names[3] < names[6]))
        return false;
    for (int table = 0; table < TABLES; table++)
        for (int i = 0; i < 256; i++)
            if (header->tables[0][table].symbols[i] > 15)
                return false;
    return !header->is_unusual;
}

static bool read_scan(Baseline *jpeg, const Header *header, const uint8_t *body, size_t size)
{
    if (!header->channels || size != 4 + 2u * jpeg->channels || body[0] != jpeg->channels ||
        memcmp(body + size - 3, "\0\x3f\0", 3) != 0)
        return false;
    bool has_dc[TABLES] = {0}, has_ac[TABLES] = {0}, plain = is_plain(jpeg, header);
    for (int channel = 0; channel < jpeg->channels; channel++) {
        const uint8_t *stated = header->channels + 3 * channel, *chosen = body + 1 + 2 * channel;
        int across = stated[1] >> 4, down = stated[1] & 15, dc = chosen[1] >> 4, ac = chosen[1] & 15;
        if (jpeg->channels == 1) /* A lone channel is coded block by block, whatever it says. */
            across = down = 1;
        if (chosen[0] != stated[0] || !across || !down || dc >= TABLES || ac >= TABLES ||
            jpeg->count + across * down > MAX_BLOCKS ||
            (!has_dc[dc] && !code_build(&jpeg->dc[dc], &header->tables[0][dc], false)) ||
            (!has_ac[ac] && !code_build(&jpeg->ac[ac], &header->tables[1][ac], true)))
            return false;
        has_dc[dc] = has_ac[ac] = true;
        jpeg->sampling[channel] = stated[1];
        if (plain && stated[2] < TABLES)
            jpeg->quantisers[channel] = header->quantisers[stated[2]];
        for (int i = 0; i < across * down; i++)
            jpeg->blocks[jpeg->count++] = (Block){&jpeg->dc[dc], &jpeg->ac[ac], channel};
        jpeg->unit_width = 8 * across > jpeg->unit_width ? 8 * across : jpeg->unit_width;
        jpeg->unit_height = 8 * down > jpeg->unit_height ? 8 * down : jpeg->unit_height;
    }
    jpeg->columns = divided_up(jpeg->width, jpeg->unit_width);
    jpeg->units = jpeg->columns * divided_up(jpeg->height, jpeg->unit_height);
    return true;
}

static bool read_header(Baseline *jpeg, size_t size)
{
    const uint8_t *file = jpeg->file;
    if (size < 2 || file[0] != 0xff || file[1] != START)
        return false;
    Header header = {0};
    for (size_t at = 2, length; size - at >= 4 && file[at] == 0xff; at += 2 + length) {
        int marker = file[at + 1];
        const uint8_t *body = file + at + 4;
        length = (size_t)two_bytes(file + at + 2);
        if (length < 2 || length > size - at - 2)
            return false;
        bool is_sound = marker == QUANTISERS || marker == COMMENT ||
                        (FIRST_APPLICATION <= marker && marker <= LAST_APPLICATION);
        if (marker == FRAME || marker == EXTENDED_FRAME) {
            is_sound = read_frame(jpeg, &header, body, length - 2);
        } else if (marker == HUFFMAN_TABLES) {
            is_sound = read_tables(&header, body, length - 2);
        } else if (marker == QUANTISERS) {
            read_quantisers(&header, body, length - 2);
        } else if (marker == ADOBE) { /* Its twelfth byte is 1 for YCbCr. */
            header.is_unusual |= length < 14 || body[11] != 1;
        } else if (marker == INTERVAL && length == 4) {
            jpeg->interval = two_bytes(body);
            is_sound = true;
        } else if (marker == SCAN) {
            jpeg->scan_at = at;
            jpeg->coded_at = at + 2 + length;
            return read_scan(jpeg, &header, body, length - 2);
        }
        if (!is_sound)
            return false;
    }
    return false;
}

/* Copies at least up to and with the first 0xff. Gives its place, or `size` if there is none. */
static size_t copy_to_marker(uint8_t *out, const uint8_t *bytes, size_t size)
{
    size_t at = 0;
#ifdef __SSE2__ /* Runs are short, so the library's two calls would cost more. */
    for (const __m128i ones = _mm_set1_epi8(-1); at + 32 <= size; at += 32) {
        unsigned marks = 0;
        for (int i = 0; i < 32; i += 16) {
            __m128i some = _mm_loadu_si128((const void *)(bytes + at + i));
            _mm_storeu_si128((void *)(out + at + i), some);
            marks |= (unsigned)_mm_movemask_epi8(_mm_cmpeq_epi8(some, ones)) << i;
        }
        if (marks)
            return at + (size_t)__builtin_ctz(marks);
    }
#endif
    const uint8_t *found = memchr(bytes + at, 0xff, size - at);
    if (found)
        memcpy(out + at, bytes + at, (size_t)(found + 1 - bytes) - at);
    return found ? (size_t)(found - bytes) : size;
}

/* False unless the restart markers are all there and in order, and the end marker follows. */
static bool unstuff(Baseline *jpeg, size_t size)
{
    const uint8_t *next = jpeg->file + jpeg->coded_at, *stop = jpeg->file + size, *found;
    int64_t restarts = jpeg->interval ? (jpeg->units - 1) / jpeg->interval : 0, seen = 0;
    if (stop - next >= MAX_CODED || restarts > stop - next)
        return false;
    uint8_t *out = malloc((size_t)(stop - next) + OVERRUN);
    jpeg->bits.bytes = out;
    jpeg->restarts = malloc((size_t)(restarts + 1) * sizeof *jpeg->restarts);
    if (!out || !jpeg->restarts)
        return false;

    while (stop - (found = next + copy_to_marker(out, next, (size_t)(stop - next))) > 1) {
        out += found - next;
        next = found + 2;
        if (found[1] == 0) {
            out++;
        } else if (seen < restarts && found[1] == FIRST_RESTART + seen % 8) {
            jpeg->restarts[seen++] = out - jpeg->bits.bytes;
        } else {
            memset(out, 0, OVERRUN);
            jpeg->bits.size = out - jpeg->bits.bytes;
            return found[1] == END && seen == restarts;
        }
    }
    return false;
}

Baseline *baseline_open(const uint8_t *file, size_t size)
{
    Baseline *jpeg = malloc(sizeof *jpeg);
    if (!jpeg)
        return NULL;
    memset(jpeg, 0, offsetof(Baseline, dc)); /* The codes are large, and are built when needed. */
    jpeg->file = file;
    if (read_header(jpeg, size) && unstuff(jpeg, size))
        return jpeg;
    baseline_close(jpeg);
    return NULL;
}

bool baseline_has(const Baseline *jpeg, Box box)
{
    return 0 <= box.top && 0 < box.height && box.height <= jpeg->height - box.top &&
           0 <= box.left && 0 < box.width && box.width <= jpeg->width - box.left &&
           jpeg->units <= 4 * jpeg->bits.size; /* A block takes two bits at least. */
}

void baseline_close(Baseline *jpeg)
{
    if (!jpeg)
        return;
    free((void *)jpeg->bits.bytes);
    free(jpeg->restarts);
    free(jpeg);
}
