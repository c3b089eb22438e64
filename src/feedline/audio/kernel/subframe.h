#ifndef FEEDLINE_SUBFRAME_H
#define FEEDLINE_SUBFRAME_H

#include "bits.h"

/* One channel of a FLAC frame: `count` samples of `width` bits. False if it breaks the format. */
bool read_subframe(Bits *bits, int width, int count, int32_t *samples);

#endif
