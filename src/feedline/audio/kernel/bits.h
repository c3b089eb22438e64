/* Reads bits, the highest first. Past the end it reads zeros, which the caller checks for later. */
#ifndef FEEDLINE_BITS_H
#define FEEDLINE_BITS_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

typedef struct {
    const uint8_t *bytes;
    size_t size, bit;
} Bits;

enum { PEEKED = 57 }; /* A peek holds at least so many bits. */

INLINE bool is_overrun(const Bits *bits) { return bits->bit > 8 * bits->size; }

INLINE uint64_t peek(const Bits *bits)
{
    size_t at = bits->bit >> 3;
    uint64_t word = 0;
    if (__builtin_expect(at + 8 <= bits->size, 1)) {
        memcpy(&word, bits->bytes + at, 8);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
        word = __builtin_bswap64(word);
#endif
    } else
        for (size_t n = at; n < at + 8; n++)
            word = word << 8 | (n < bits->size ? bits->bytes[n] : 0);
    return word << (bits->bit & 7);
}

/* From 0 to 32 bits. */
INLINE uint32_t take(Bits *bits, int count)
{
    uint64_t word = peek(bits);
    bits->bit += count;
    return (uint32_t)(word >> 1 >> (63 - count));
}

INLINE int32_t take_signed(Bits *bits, int count)
{
    int64_t word = (int64_t)peek(bits);
    bits->bit += count;
    return count ? (int32_t)(word >> (64 - count)) : 0;
}

/* How many zeros come before the next one. */
INLINE uint32_t take_unary(Bits *bits)
{
    uint32_t zeros = 0;
    for (; !(peek(bits) >> 32) && !is_overrun(bits); bits->bit += 32)
        zeros += 32;
    int more = __builtin_clzll(peek(bits) | 1);
    bits->bit += more + 1;
    return zeros + more;
}

#endif
