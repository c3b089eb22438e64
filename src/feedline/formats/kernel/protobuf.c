#include "protobuf.h"

#include <string.h>

static const char OVERRUN[] = "a field runs past the end of its message";

static uint64_t take_varint(Span *span, Problem *problem)
{
    uint64_t number = 0;
    for (int shift = 0; shift < 64; shift += 7) {
        if (span->at == span->end) {
            *problem = "it ends inside a number";
            return 0;
        }
        uint8_t byte = *span->at++;
        number |= (uint64_t)(byte & 127) << shift;
        if (byte < 128)
            return number;
    }
    *problem = "a number has more than ten bytes";
    return 0;
}

static Span take_value(Span *message, int wire, Problem *problem)
{
    const uint8_t *start = message->at;
    uint64_t size = wire == FIXED64 ? 8 : wire == FIXED32 ? 4 : 0;
    if (wire == VARINT) {
        take_varint(message, problem);
        return (Span){start, message->at};
    }
    if (wire == SIZED)
        size = take_varint(message, problem);
    if (size > span_size(*message)) {
        *problem = OVERRUN;
        size = 0;
    }
    message->at += size;
    return (Span){message->at - size, message->at};
}

bool next_field(Span *message, Field *field, Problem *problem)
{
    size_t depth = 0; /* Groups are obsolete, so whatever is inside one is unknown. */
    while (!*problem && message->at < message->end) {
        field->tag = take_varint(message, problem);
        int wire = field->tag & 7;
        if (*problem)
            break;
        if (field->tag < TAG(1, 0))
            *problem = "a field has the number 0";
        else if (wire > FIXED32 || (wire == GROUP_END && !depth))
            *problem = "a field has no valid wire type";
        else
            field->value = take_value(message, wire, problem);
        depth = wire == GROUP ? depth + 1 : wire == GROUP_END ? depth - 1 : depth;
        if (!depth)
            return !*problem;
    }
    if (depth && !*problem)
        *problem = OVERRUN;
    return false;
}

/* Closes the gaps that the top bit of each byte leaves. */
static uint64_t squeeze(uint64_t word)
{
    word = (word & 0x007F007F007F007F) | (word & 0x7F007F007F007F00) >> 1;
    word = (word & 0x00003FFF00003FFF) | (word & 0x3FFF00003FFF0000) >> 2;
    return (word & 0x000000000FFFFFFF) | (word & 0x0FFFFFFF00000000) >> 4;
}

size_t read_varints(Span packed, uint64_t *numbers, Problem *problem)
{
    size_t count = 0;
    Problem found = NULL;
    while (packed.at < packed.end && !found) {
        /* A word at a time: a branch on each byte would be mispredicted for every other token. */
        uint64_t word = span_size(packed) >= 8 ? load_little_endian(packed.at) : UINT64_MAX;
        uint64_t last_bytes = ~word & 0x8080808080808080;
        if (last_bytes) {
            numbers[count++] = squeeze(word & (last_bytes ^ (last_bytes - 1)));
            packed.at += (unsigned)__builtin_ctzll(last_bytes) / 8 + 1;
        } else {
            numbers[count++] = take_varint(&packed, &found);
        }
    }
    if (found)
        *problem = found;
    return count;
}
