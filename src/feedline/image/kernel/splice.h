/* Copies the blocks of a part of a JPEG into a smaller JPEG, without decoding them. */
#ifndef FEEDLINE_SPLICE_H
#define FEEDLINE_SPLICE_H

#include "baseline.h"

/* The box must lie within the picture and start at a unit's corner. */
Bytes splice_box(const Baseline *jpeg, const uint8_t *table, size_t table_size, Box box);

#endif
