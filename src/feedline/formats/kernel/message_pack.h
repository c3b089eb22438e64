/* A list of records in MessagePack. Saved states hold a checksum of these bytes, so they must be
   those that msgspec gives in core/checksum.py. Each call returns the end of what it wrote. */
#pragma once
#include "span.h"

/* No call writes more than this, besides a record's own bytes. */
enum { MOST_TAGS = 20 };

/* The start of a list of so many records. */
uint8_t *put_count(uint8_t *out, uint32_t count);

/* A label and some bytes, of less than 4 GiB. Any last `tail` bytes are a third item. */
uint8_t *put_record(uint8_t *out, uint64_t label, Span record, size_t tail);
