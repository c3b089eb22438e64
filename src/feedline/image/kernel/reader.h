/* Reads the codes of a scan, from a register. Inlined into the loops that pass or decode blocks. */
#ifndef FEEDLINE_READER_H
#define FEEDLINE_READER_H

#include "huffman.h"

/* An AC symbol says how many zeros come before a coefficient, and how many bits its value takes. */
enum { END_OF_BLOCK = 0x00, SIXTEEN_ZEROS = 0xf0 };

static inline bool is_coefficient(int symbol) { return symbol & 15 || symbol == SIXTEEN_ZEROS; }

/* The next bits, in a register. */
typedef struct {
    const uint8_t *next;
    uint64_t window;
    unsigned count;
} Reader;

/* Afterwards the window has at least 56 bits. */
static inline void refill(Reader *reader)
{
    reader->window |= load_big_endian(reader->next) >> reader->count;
    reader->next += (63 - reader->count) >> 3;
    reader->count |= 56;
}

static inline void drop(Reader *reader, unsigned count)
{
    reader->window <<= count;
    reader->count -= count;
}

static inline Reader reader_at(const Bits *bits)
{
    Reader reader = {bits->bytes + (bits->bit >> 3), 0, 0};
    refill(&reader);
    drop(&reader, bits->bit & 7);
    return reader;
}

/* Moves `bits` to where the reader is, and tells whether that is within the data. */
static inline bool catch_up(Bits *bits, const Reader *reader)
{
    bits->bit = 8 * (reader->next - bits->bytes) - reader->count;
    return bits->bit <= 8 * bits->size;
}

/* Passes a code, and gives its symbol, or -1 if there is none. */
static inline int read_symbol(Reader *reader, const Code *code)
{
    unsigned found = code->shorts[reader->window >> (64 - SHORT_BITS)];
    if (found) {
        drop(reader, found >> 8);
        return found & 255;
    }
    uint32_t ahead = (uint32_t)(reader->window >> 48);
    for (unsigned length = SHORT_BITS + 1; length <= 16; length++) {
        if (ahead < code->limits[length]) {
            drop(reader, length);
            return code->table.symbols[code->offsets[length] + (int32_t)(ahead >> (16 - length))];
        }
    }
    return -1;
}

/* Of up to 15 bits. One that starts with 0 is negative. */
static inline int64_t read_value(Reader *reader, unsigned size)
{
    int64_t value = (int64_t)(reader->window >> 1 >> (63 - size));
    int64_t is_negative = (int64_t)(reader->window >> 63) - 1;
    drop(reader, size);
    return value - (is_negative & ((1 << size) - 1));
}

static inline bool read_dc(Reader *reader, const Code *code, int64_t *level)
{
    refill(reader);
    unsigned size = (unsigned)read_symbol(reader, code);
    if (size > 15)
        return false;
    *level += read_value(reader, size);
    return true;
}

#endif
