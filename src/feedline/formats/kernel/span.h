/* Some bytes of another's buffer. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef struct {
    const uint8_t *at, *end;
} Span;

static inline size_t span_size(Span span)
{
    return (size_t)(span.end - span.at);
}

/* One of some int64, which need not be aligned. */
static inline int64_t number_at(const char *numbers, int64_t place)
{
    int64_t number;
    memcpy(&number, numbers + place * 8, 8);
    return number;
}

static inline uint64_t load_little_endian(const uint8_t *bytes)
{
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? __builtin_bswap64(word) : word;
}
