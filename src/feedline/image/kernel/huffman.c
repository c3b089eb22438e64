/* To pass an AC symbol, only its counts of zeros and of bits matter. So a "skip" sums them over all
 * the symbols whose codes end within the next SKIP_BITS bits: the bits in its low 6 bits, and the
 * coefficients above. Where a skip would leave the block, the symbols are taken one at a time.
 */
#include "huffman.h"

#include <stdlib.h>
#include <string.h>

#include "reader.h"

enum {
    PLACES = 6,    /* Where a skip's coefficients start. */
    ENDED = 256,   /* Added to the coefficients of a skip whose last symbol ends the block. */
    UNKNOWN = 512, /* The coefficients of a skip that holds no symbol. */
};

/* The skips for `width` bits, from those for fewer, which lie at `narrower + (1 << fewer)`. */
static void build_skips(uint16_t *skips, int width, const uint16_t *narrower, const Table *table)
{
    const uint8_t *symbol = table->symbols;
    uint16_t *stop = skips + (1 << width);
    for (int length = 1; length <= width; length++) {
        for (int n = table->counts[length - 1]; n--; symbol++) {
            int span = 1 << (width - length), bits = length + (*symbol & 15);
            int places = is_coefficient(*symbol) ? (*symbol >> 4) + 1 : ENDED;
            uint16_t own = (uint16_t)(places << PLACES | bits);
            if (is_coefficient(*symbol) && bits < width) {
                int rest = 1 << (width - bits);
                for (int value = 0; value < span; value += rest)
                    for (int i = 0; i < rest; i++)
                        skips[value + i] = own + narrower[rest + i];
            } else {
                own = is_coefficient(*symbol) || *symbol == END_OF_BLOCK ? own : 0;
                for (int i = 0; i < span; i++)
                    skips[i] = own;
            }
            skips += span;
        }
    }
    memset(skips, 0, (size_t)(stop - skips) * sizeof *skips);
}

bool code_build(Code *code, const Table *table, bool is_ac)
{
    code->table = *table;
    memset(code->shorts, 0, sizeof code->shorts);
    int next = 0, index = 0;
    for (int length = 1; length <= 16; length++, next *= 2) {
        /* Codes of one length are consecutive, and follow those of the length before. */
        int count = table->counts[length - 1], spare = SHORT_BITS - length;
        if (next + count >= 1 << length || index + count > 256)
            return false;
        code->offsets[length] = index - next;
        for (; count--; next++, index++)
            for (int i = 0; spare >= 0 && i < 1 << spare; i++)
                code->shorts[next << spare | i] = (uint16_t)(length << 8 | table->symbols[index]);
        code->limits[length] = (uint32_t)next << (16 - length);
    }
    if (is_ac) {
        uint16_t narrower[1 << SKIP_BITS];
        for (int width = 1; width < SKIP_BITS; width++)
            build_skips(narrower + (1 << width), width, narrower, table);
        build_skips(code->skips, SKIP_BITS, narrower, table);
        for (int i = 0; i < 1 << SKIP_BITS; i++)
            code->skips[i] = code->skips[i] ? code->skips[i] : UNKNOWN << PLACES;
    }
    return true;
}

static inline bool read_ac(Reader *reader, const Code *code)
{
    unsigned done = 1;
    while (done < 64) {
        /* No step leaves fewer than SKIP_BITS, so the look-up need not wait for the refill. */
        unsigned skip = code->skips[reader->window >> (64 - SKIP_BITS)];
        unsigned next = done + (skip >> PLACES);
        refill(reader);
        if (next <= 64) {
            drop(reader, skip & 63);
            done = next;
        } else if (next - ENDED < 64) {
            drop(reader, skip & 63);
            return true;
        } else {
            int symbol = read_symbol(reader, code);
            if (symbol < 0 || !is_coefficient(symbol))
                return symbol == END_OF_BLOCK;
            drop(reader, symbol & 15);
            done += (unsigned)(symbol >> 4) + 1;
        }
    }
    return done == 64; /* libjpeg lets a run of zeros leave the block, with no warning. */
}

bool pass_dc(Bits *bits, const Code *code, int64_t *level)
{
    Reader reader = reader_at(bits);
    return read_dc(&reader, code, level) && catch_up(bits, &reader);
}

bool pass_ac(Bits *bits, const Code *code)
{
    Reader reader = reader_at(bits);
    return read_ac(&reader, code) && catch_up(bits, &reader);
}

bool pass_unit(Bits *bits, const Block *blocks, int64_t count, int64_t *levels)
{
    Reader reader = reader_at(bits);
    for (const Block *block = blocks; block < blocks + count; block++)
        if (!read_dc(&reader, block->dc, &levels[block->channel]) ||
            !read_ac(&reader, block->ac) || !catch_up(bits, &reader))
            return false;
    return true;
}

int64_t walk(Bits *bits, const Table *tables, int64_t count, int64_t limit)
{
    uint8_t *padded = calloc((size_t)bits->size + OVERRUN, 1);
    Code *codes = malloc(2 * (size_t)count * sizeof *codes);
    Block *blocks = malloc((size_t)count * sizeof *blocks);
    int64_t done = padded && codes && blocks ? 0 : -1, level = 0;
    bool is_sound = done == 0;
    for (int64_t i = 0; is_sound && i < count; i++) {
        blocks[i] = (Block){&codes[2 * i], &codes[2 * i + 1], 0};
        is_sound = code_build(&codes[2 * i], &tables[2 * i], false) &&
                   code_build(&codes[2 * i + 1], &tables[2 * i + 1], true);
    }
    if (is_sound) {
        Bits ahead = {memcpy(padded, bits->bytes, (size_t)bits->size), bits->size, bits->bit};
        for (; done < limit && pass_unit(&ahead, blocks, count, &level); done++)
            bits->bit = ahead.bit;
    }
    free(padded);
    free(codes);
    free(blocks);
    return done;
}
