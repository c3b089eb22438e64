/* Protobuf's wire format, as far as reading needs it. */
#pragma once
#include "span.h"

/* A tag is a field's number times eight, plus one of these. */
enum { VARINT, FIXED64, SIZED, GROUP, GROUP_END, FIXED32 };
#define TAG(number, wire) ((uint64_t)(number) << 3 | (wire))

typedef struct {
    uint64_t tag;
    Span value; /* A number's own bytes, or what follows a size. */
} Field;

/* Why the input is bad, or NULL while it is not. Once it is set, no more fields are found. */
typedef const char *Problem;

/* Takes the first field off a message. False at its end, or if there is a problem. */
bool next_field(Span *message, Field *field, Problem *problem);

/* Decodes varints that lie end to end, and says how many. There are at most as many as bytes. */
size_t read_varints(Span packed, uint64_t *numbers, Problem *problem);
