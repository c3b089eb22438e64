/* Steps through the blocks of a baseline JPEG scan, without decoding them. */
#ifndef FEEDLINE_HUFFMAN_H
#define FEEDLINE_HUFFMAN_H

#include <stdint.h>

typedef struct {
    uint8_t counts[16]; /* Of the codes of each length, as in the file. */
    uint8_t symbols[256];
} Table;

typedef struct {
    Table dc, ac;
} Block;

typedef struct {
    const uint8_t *bytes; /* With no zeros stuffed after 0xff. */
    int64_t size, bit;
} Bits;

/* Passes at most `limit` units of `count` blocks, and tells how many. It stops before a unit that
 * is cut short or that no encoder could have written. */
int64_t walk(Bits *bits, const Block *blocks, int64_t count, int64_t limit);

#endif
