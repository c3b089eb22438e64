#include "huffman.h"

#include <stdbool.h>

static int peek_16(const Bits *bits)
{
    int window = 0;
    for (int64_t at = bits->bit >> 3, stop = at + 3; at < stop; at++)
        window = window << 8 | (at < bits->size ? bits->bytes[at] : 0);
    return window >> (8 - (bits->bit & 7)) & 0xffff;
}

/* Passes a code and the value after it. Gives the code's symbol, or -1 if there is none. */
static int next_symbol(Bits *bits, const Table *table)
{
    int window = peek_16(bits), first = 0, index = 0;
    for (int length = 1; length <= 16; length++) {
        /* Codes of one length are consecutive, and follow those of the length before. */
        int rank = (window >> (16 - length)) - first, count = table->counts[length - 1];
        if (rank < count) {
            if (index + rank > 255)
                return -1;
            int symbol = table->symbols[index + rank];
            bits->bit += length + (symbol & 15);
            return bits->bit <= 8 * bits->size ? symbol : -1;
        }
        first = 2 * (first + count);
        index += count;
    }
    return -1;
}

static bool pass_block(Bits *bits, const Block *block)
{
    if (next_symbol(bits, &block->dc) < 0)
        return false;
    int coefficients = 1;
    while (coefficients < 64) {
        int symbol = next_symbol(bits, &block->ac);
        if (symbol <= 0) /* Zero ends the block. */
            return symbol == 0;
        coefficients += (symbol >> 4) + 1;
    }
    return coefficients == 64; /* libjpeg lets a run of zeros leave the block, with no warning. */
}

int64_t walk(Bits *bits, const Block *blocks, int64_t count, int64_t limit)
{
    for (int64_t done = 0; done < limit; done++) {
        Bits ahead = *bits;
        for (int64_t i = 0; i < count; i++)
            if (!pass_block(&ahead, &blocks[i]))
                return done;
        *bits = ahead;
    }
    return limit;
}
