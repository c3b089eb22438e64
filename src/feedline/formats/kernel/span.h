/* Some bytes of another's buffer. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    const uint8_t *at, *end;
} Span;

static inline size_t span_size(Span span)
{
    return (size_t)(span.end - span.at);
}
