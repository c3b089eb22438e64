/* The commonest kind of JPEG: 8 bits, grey or three channels, one Huffman-coded scan, and nothing
 * odd. Its picture is cut into units of a few blocks, which are coded row by row. */
#ifndef FEEDLINE_BASELINE_H
#define FEEDLINE_BASELINE_H

#include <stddef.h>

#include "huffman.h"

enum {
    MAX_CHANNELS = 3,
    MAX_BLOCKS = 10,     /* In a unit. */
    MAX_CODED = 1 << 25, /* Bytes in the scan. A seek point has room for no more. */
    MAX_LENGTH = 65500,  /* Of a side. libjpeg refuses a longer one, but would take its parts. */
    TABLES = 4,          /* Of each kind. */
};

typedef struct {
    const uint8_t *file;
    size_t size_at, scan_at, coded_at; /* Where the height, the scan's header and its data lie. */
    int height, width, unit_height, unit_width;
    int64_t columns, units;
    int64_t interval; /* Units between restart markers, or 0. */
    int channels, count;
    Block blocks[MAX_BLOCKS];
    /* Each channel's 64 quantisers, in the scan's order. NULL unless libjpeg is sure to take the
     * header as plain grey or YCbCr. */
    const uint8_t *quantisers[MAX_CHANNELS];
    uint8_t sampling[MAX_CHANNELS]; /* Blocks across and down in a unit, a nibble each. */
    Bits bits;                   /* The scan, without stuffing or markers. */
    int64_t *restarts;           /* The byte of `bits` that follows each marker. */
    Code dc[TABLES], ac[TABLES]; /* Only those that `blocks` name are built. */
} Baseline;

typedef struct {
    int top, left, height, width;
} Box;

/* Whoever gets these frees them. */
typedef struct {
    uint8_t *start; /* NULL if they could not be made. */
    size_t size;
} Bytes;

/* Where the parts of any JPEG's header lie. */
typedef struct {
    size_t frame; /* The header of a sequential or progressive frame, or 0. */
    size_t scan;  /* The first scan's data, or 0 if the file ends before that. */
    int interval; /* Units between restart markers, or 0. */
    int channels; /* In that scan. */
} Outline;

/* As libjpeg does, it passes over stray bytes between segments. */
Outline outline_of(const uint8_t *file, size_t size);

/* NULL for any other kind of file, or if memory ran out. The result refers to `file`. */
Baseline *baseline_open(const uint8_t *file, size_t size);
void baseline_close(Baseline *jpeg);

/* Whether the box lies within the picture, and the scan is long enough to hold that picture. */
bool baseline_has(const Baseline *jpeg, Box box);

#endif
