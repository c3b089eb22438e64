/* Most of a decoder's time goes here. So one look-up reads up to two coefficients, and the inner loop
 * has one branch: the end of a block and a long code both step far past the last place.
 */
#include "coefficients.h"

#include "paths.h"

#ifdef HAVE_AVX2
#include "reader.h"

enum { LAST = 63, ENDED = 96, UNKNOWN = 192, MAX_LEVEL = 2047 };

/* From a place in the scan's zigzag to one in a pair. Those past the block lead to the DC's. */
static const uint8_t PLACES[UNKNOWN + LAST] = {
    0,  64,  32, 16,  96,  4,   66,  36, 80,  33, 1,   97, 20,  98, 2,  68,
    34, 82,  37, 65,  48,  17,  112, 5,  99,  18, 100, 6,  70,  38, 84, 35,
    67, 52,  81, 49,  113, 21,  114, 3,  101, 22, 102, 86, 39,  69, 50, 83,
    53, 115, 19, 116, 7,   103, 71,  54, 85,  51, 117, 23, 118, 87, 55, 119,
};

static uint8_t places_of(int symbol)
{
    if (symbol >= 0 && is_coefficient(symbol))
        return (uint8_t)((symbol >> 4) + 1);
    return symbol == END_OF_BLOCK ? ENDED : UNKNOWN;
}

/* A step starts with its move: a byte of bits to pass, and one of places to advance. Then come: */
enum {
    FIRST_MOVE = 16,  /* That of the first symbol alone. A lone symbol is both first and last. */
    FIRST_VALUE = 32, /* If there are two. */
    OFFSET = 48,      /* Added to all the step's bits, as a number, it gives the last value. */
};

static inline Step move(int bits, int places) { return (Step)(places << 8 | bits); }
static inline unsigned bits_in(Step step) { return (uint8_t)step; }
static inline size_t places_in(Step step) { return (uint8_t)(step >> 8); }

/* For each value of `width` bits that follow the number `word`: `first` with the symbol whose code
 * and sign lie within them, or else `alone`. */
static inline void add_symbols(Step *steps, int width, const Table *table, Step word, Step first,
                               Step alone)
{
    const uint8_t *symbol = table->symbols;
    Step *stop = steps + (1 << width);
    for (int length = 1; length <= width; length++) {
        int span = 1 << (width - length);
        word *= 2;
        for (int n = table->counts[length - 1]; n--; symbol++, word++, steps += span) {
            int size = *symbol & 15, places = places_of(*symbol);
            Step positive = alone, negative = alone; /* A value that starts with 0 is negative. */
            if (places != UNKNOWN && (!size || span > 1)) {
                positive = first + move(length + size, places) - (word << size << OFFSET);
                negative = positive - (((Step)1 << size) - 1) * ((Step)1 << OFFSET);
            }
            for (int i = 0; i < span / 2; i++)
                steps[i] = negative;
            for (int i = span / 2; i < span; i++)
                steps[i] = positive;
        }
    }
    while (steps < stop)
        *steps++ = alone;
}

AVX2 WHOLE void steps_build(Steps *steps, const Table *table)
{
    add_symbols(steps->each, STEP_BITS, table, 0, 0, move(0, UNKNOWN));
    for (unsigned i = 0; i < 1 << STEP_BITS;) {
        Step alone = steps->each[i] | (Step)(uint16_t)steps->each[i] << FIRST_MOVE;
        int rest = STEP_BITS - (int)bits_in(alone);
        if (rest > 0 && places_in(alone) < ENDED) {
            Step word = i >> rest, value = (uint16_t)(word + (alone >> OFFSET));
            Step first = (uint32_t)alone | value << FIRST_VALUE;
            add_symbols(steps->each + i, rest, table, word, first, alone);
            i += 1 << rest;
        } else {
            steps->each[i++] = alone;
        }
    }
}

void spread_quantisers(Pair *pair, const uint8_t *quantisers)
{
    for (int i = 0; i <= LAST; i++)
        pair->values[PLACES[i]] = pair->values[PLACES[i] + 8] = quantisers[i];
}

/* For a code that no step holds. Gives the place that it leads to. */
AVX2 static inline size_t read_slowly(Reader *reader, const Code *code, int16_t *block, size_t place)
{
    refill(reader);
    int symbol = read_symbol(reader, code), size = symbol & 15;
    place += places_of(symbol);
    block[PLACES[place]] = (int16_t)read_value(reader, (unsigned)size);
    return place;
}

AVX2 static inline Step look_up(const Steps *steps, const Reader *reader)
{
    return steps->each[reader->window >> (64 - STEP_BITS)];
}

AVX2 static inline void store(int16_t *block, size_t place, Step step, uint64_t window)
{
    size_t first = PLACES[place + places_in(step >> FIRST_MOVE)];
    size_t last = PLACES[place + places_in(step)];
    block[first] = (int16_t)(step >> FIRST_VALUE);
    block[last] = (int16_t)((window >> (-step & 63)) + (step >> OFFSET));
}

/* Gives the next step, whose look-up is begun first, since all else waits for it. */
AVX2 static inline Step take(Reader *reader, const Steps *steps, Step step, int16_t *block,
                             size_t *place)
{
    uint64_t window = reader->window;
    reader->window <<= step & 63;
    reader->count -= bits_in(step);
    Step next = look_up(steps, reader);
    store(block, *place, step, window);
    *place += places_in(step);
    return next;
}

/* It spoils the DC coefficient. */
AVX2 static inline bool read_ac(Reader *reader, const Code *code, const Steps *steps, int16_t *block)
{
    size_t place = 0;
    while (place < LAST) {
        Step step = look_up(steps, reader);
        for (;;) {
            /* A refill makes all 64 bits true, and two steps take at most 48. So STEP_BITS are
             * left, and a look-up need not wait for the next refill. */
            refill(reader);
            if (place + places_in(step) >= LAST)
                break;
            step = take(reader, steps, step, block, &place);
            if (place + places_in(step) >= LAST)
                break;
            step = take(reader, steps, step, block, &place);
        }
        if (places_in(step) == UNKNOWN) {
            place = read_slowly(reader, code, block, place);
            continue;
        }
        store(block, place, step, reader->window);
        /* Once the block is full, what seemed a second symbol belongs to the next block. */
        step >>= FIRST_MOVE * (place + places_in(step >> FIRST_MOVE) >= LAST);
        drop(reader, bits_in(step));
        place += places_in(step);
    }
    return place == LAST || (ENDED <= place && place < UNKNOWN);
}

AVX2 bool read_units(Cursor *cursor, const Baseline *jpeg, const Target *targets, int count)
{
    for (int n = 0; n < count; n++) {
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
        if (!end_unit(cursor))
            return false;
    }
    return true;
}
#endif
