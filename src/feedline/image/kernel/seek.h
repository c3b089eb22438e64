/* A seek table says where every few units of a JPEG start, so that reading can begin there. */
#ifndef FEEDLINE_SEEK_H
#define FEEDLINE_SEEK_H

#include "baseline.h"

/* Just after the unit before `unit`, and before any restart marker between the two. */
typedef struct {
    int64_t unit, levels[MAX_CHANNELS];
    Bits bits;
    uint8_t *point;      /* If it makes a table as it goes: where the next point will be stored, */
    int64_t due, stride; /* at which unit, and how many units apart the points are. */
} Cursor;

size_t seek_table_size(const Baseline *jpeg);

/* At the first unit. Unless `made` is NULL, it writes a table there as it passes every unit. */
Cursor cursor_at_start(const Baseline *jpeg, uint8_t *made);

/* Made only if every block is sound and the data ends with the last, so libjpeg would not warn. */
Bytes seek_table_make(const Baseline *jpeg);

/* Moves forward, through every block if the table is NULL. A wrong table gives false or a wrong
 * place, but always one within the data. */
bool seek(Cursor *cursor, int64_t unit, const Baseline *jpeg, const uint8_t *table);

/* Whether the remaining blocks are sound, and the data ends with the last. */
bool ends_soundly(Cursor *cursor, const Baseline *jpeg);

/* Passes the restart marker before the cursor's unit, if there is one. */
bool begin_unit(Cursor *cursor, const Baseline *jpeg);

/* After its blocks. False if a point was due, and cannot hold their levels. */
bool end_unit(Cursor *cursor);

#endif
