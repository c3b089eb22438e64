/* Most of a decoder's time goes here, and most of that to branches that cannot be foreseen. So the
 * inner loop has only one: the end of a block and a long code both step far past the last place.
 */
#include "coefficients.h"

#include "paths.h"

#ifdef HAVE_AVX2
#include <string.h>

#include "reader.h"

enum { LAST = 63, ENDED = 96, UNKNOWN = 192, MAX_LEVEL = 2047 };

/* From a place in the scan's zigzag to one in a pair. Those past the block lead to the DC's. */
static const uint8_t PLACES[UNKNOWN + LAST] = {
    0,   1,   16,  32,  17,  2,  3,  18, 33,  48,  64,  49,  34,  19,  4,   5,
    20,  35,  50,  65,  80,  96, 81, 66, 51,  36,  21,  6,   7,   22,  37,  52,
    67,  82,  97,  112, 113, 98, 83, 68, 53,  38,  23,  39,  54,  69,  84,  99,
    114, 115, 100, 85,  70,  55, 71, 86, 101, 116, 117, 102, 87,  103, 118, 119,
};

static uint8_t places_of(int symbol)
{
    if (symbol >= 0 && is_coefficient(symbol))
        return (uint8_t)((symbol >> 4) + 1);
    return symbol == END_OF_BLOCK ? ENDED : UNKNOWN;
}

AVX2 void steps_build(Steps *steps, const Table *table)
{
    const uint8_t *symbol = table->symbols;
    size_t next = 0;
    memset(steps, 0, sizeof *steps);
    memset(steps->places, UNKNOWN, sizeof steps->places);
    for (int length = 1; length <= STEP_BITS; length++) {
        size_t span = 1 << (STEP_BITS - length);
        for (int n = table->counts[length - 1]; n--; symbol++, next += span) {
            uint8_t places = places_of(*symbol), size = *symbol & 15;
            for (size_t i = next; places != UNKNOWN && i < next + span; i++) {
                steps->bits[i] = (uint8_t)(length + size);
                steps->places[i] = places;
                steps->masks[i] = (uint16_t)((1 << size) - 1);
            }
        }
    }
}

void spread_quantisers(Pair *pair, const uint8_t *quantisers)
{
    for (int i = 0; i <= LAST; i++)
        pair->values[PLACES[i]] = pair->values[PLACES[i] + 8] = quantisers[i];
}

/* Passes `bits` bits, and gives the value that those under the mask stand for. */
AVX2 static inline int16_t read_value(Reader *reader, unsigned bits, int mask)
{
    int value = (int)(reader->window >> (-bits & 63)) & mask;
    drop(reader, bits);
    return (int16_t)(value - (mask & (2 * value - mask) >> 31)); /* A first 0 makes it negative. */
}

AVX2 static inline size_t take_step(Reader *reader, const Steps *steps, uint64_t window,
                                    int16_t *block, size_t place)
{
    size_t ahead = window >> (64 - STEP_BITS);
    place += steps->places[ahead];
    block[PLACES[place]] = read_value(reader, steps->bits[ahead], steps->masks[ahead]);
    return place;
}

/* It spoils the DC coefficient. */
AVX2 static inline bool read_ac(Reader *reader, const Code *code, const Steps *steps, int16_t *block)
{
    size_t place = 0;
    while (place < LAST) {
        /* A refill makes all 64 bits true, and two steps take at most 52. So STEP_BITS are left,
         * and the look-up need not wait for the next refill. */
        uint64_t window = reader->window;
        refill(reader);
        place = take_step(reader, steps, window, block, place);
        if (place < LAST)
            place = take_step(reader, steps, reader->window, block, place);
        if (place >= UNKNOWN) {
            refill(reader);
            int symbol = read_symbol(reader, code), size = symbol & 15;
            place = place - UNKNOWN + places_of(symbol);
            block[PLACES[place]] = read_value(reader, (unsigned)size, (1 << size) - 1);
        }
    }
    return place == LAST || (ENDED <= place && place < UNKNOWN);
}

AVX2 bool read_units(Cursor *cursor, const Baseline *jpeg, const Target *targets, int count)
{
    for (int n = 0; n < count; n++, cursor->unit++) {
        if (!begin_unit(cursor, jpeg))
            return false;
        Reader reader = reader_at(&cursor->bits);
        for (int i = 0; i < jpeg->count; i++) {
            const Block *coded = &jpeg->blocks[i];
            unsigned number = (unsigned)(targets[i].first + n * targets[i].stride);
            int16_t *block = targets[i].row[number / 2].values + number % 2 * 8;
            int64_t *level = &cursor->levels[coded->channel];
            if (!read_dc(&reader, coded->dc, level) || *level < -MAX_LEVEL || *level > MAX_LEVEL ||
                !read_ac(&reader, coded->ac, targets[i].steps, block) ||
                !catch_up(&cursor->bits, &reader))
                return false;
            block[0] = (int16_t)*level;
        }
    }
    return true;
}
#endif
