/* A seek table says where every few units of a JPEG start, so that reading can begin there. */
#ifndef FEEDLINE_SEEK_H
#define FEEDLINE_SEEK_H

#include "baseline.h"

/* Just after the unit before `unit`, and before any restart marker between the two. */
typedef struct {
    int64_t unit, levels[MAX_CHANNELS];
    Bits bits;
} Cursor;

size_t seek_table_size(const Baseline *jpeg);

/* Made only if every block is sound and the data ends with the last, so libjpeg would not warn. */
Bytes seek_table_make(const Baseline *jpeg);

/* Moves forward, through every block if the table is NULL. A wrong table gives false or a wrong
 * place, but always one within the data. */
bool seek(Cursor *cursor, int64_t unit, const Baseline *jpeg, const uint8_t *table);

/* Whether the remaining blocks are sound, and the data ends with the last. */
bool ends_soundly(Cursor *cursor, const Baseline *jpeg);

/* Passes the restart marker before the cursor's unit, if there is one. */
bool begin_unit(Cursor *cursor, const Baseline *jpeg);

#endif
