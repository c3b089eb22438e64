/* Decodes a part of a JPEG to exactly the pixels that libjpeg-turbo gives, in about half its time.
 * It takes only grey, 4:4:4, 4:2:2 and 4:2:0, and needs AVX2. The rest is left to the splice. */
#ifndef FEEDLINE_DECODE_H
#define FEEDLINE_DECODE_H

#include "baseline.h"

bool can_decode(void); /* On this processor. */

/* Fills `out`, which has just the box's size, with grey or RGB. The box lies in the picture as
 * shrunk by `pitch`: 1, 2, 4 or 8. A seek table vouches for the file; with NULL in its place, the
 * whole scan is checked, and `made` gets its table unless that is NULL too. False leaves the
 * verdict to libjpeg. */
bool decode_box(const Baseline *jpeg, const uint8_t *table, size_t table_size, Box box, int pitch,
                Bytes out, uint8_t *made);

#endif
