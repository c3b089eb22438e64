/* The framing of TFRecord files. */
#pragma once
#include "span.h"

enum { TFRECORD_HEADER = 12, TFRECORD_FOOTER = 4 };

/* Once, before any other call. */
void tfrecord_prepare(void);

/* The size of the first record with its frame, or 0 unless it is whole, sound and within `limit`.
   The checksum of its data is not looked at. */
size_t first_tfrecord(Span text, uint64_t limit);
