/* Steps through the blocks of a baseline JPEG scan, without decoding them. */
#ifndef FEEDLINE_HUFFMAN_H
#define FEEDLINE_HUFFMAN_H

#include <stdbool.h>
#include <stdint.h>

enum {
    SHORT_BITS = 9, /* Codes up to this long are found by one look-up. */
    SKIP_BITS = 11, /* As many codes as end within this many bits are skipped by one look-up. */
    OVERRUN = 320,  /* More bytes than a block can take. */
};

typedef struct {
    uint8_t counts[16]; /* Of the codes of each length, as in the file. */
    uint8_t symbols[256];
} Table;

typedef struct {
    Table table;
    uint32_t limits[17];              /* Padded to 16 bits, the codes up to each length lie below. */
    int32_t offsets[17];              /* From a code of each length to its place in `symbols`. */
    uint16_t shorts[1 << SHORT_BITS]; /* A code's length, and its symbol in the low byte; or 0. */
    uint16_t skips[1 << SKIP_BITS];   /* For AC codes only. huffman.c explains them. */
} Code;

typedef struct {
    const Code *dc, *ac;
    int channel;
} Block;

typedef struct {
    const uint8_t *bytes; /* With no zeros stuffed after 0xff, and with OVERRUN more to read. */
    int64_t size, bit;
} Bits;

/* False if libjpeg would refuse the table. */
bool code_build(Code *code, const Table *table, bool is_ac);

/* Each of these three is false if the data is cut short or no encoder could have written it.
 * A level is a channel's latest DC coefficient, to which a block adds its difference. */
bool pass_dc(Bits *bits, const Code *code, int64_t *level);
bool pass_ac(Bits *bits, const Code *code);
bool pass_unit(Bits *bits, const Block *blocks, int64_t count, int64_t *levels);

/* Passes at most `limit` sound units, and tells how many, or -1 if memory ran out. A unit has `count`
 * blocks, each with a DC and an AC table. The bits need no OVERRUN. */
int64_t walk(Bits *bits, const Table *tables, int64_t count, int64_t limit);

/* Compilers make this a load and a swap. */
static inline uint64_t load_big_endian(const uint8_t *b)
{
    return (uint64_t)b[0] << 56 | (uint64_t)b[1] << 48 | (uint64_t)b[2] << 40 |
           (uint64_t)b[3] << 32 | (uint64_t)b[4] << 24 | (uint64_t)b[5] << 16 |
           (uint64_t)b[6] << 8 | b[7];
}

#endif
