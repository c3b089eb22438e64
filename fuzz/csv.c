/* Any bytes as a CSV, after one that chooses the dialect. Cells must lie in order in their row. */
#include <stdlib.h>

#include "csv.h"

enum { WIDTH = 3 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!size)
        return 0;
    Dialect dialect = {(uint8_t)",\t ;"[data[0] & 3], data[0] & 4, data[0] & 8};
    Span text = {data + 1, data + size};
    Cell cells[WIDTH];
    Row row;
    for (int64_t at = 0; cut_row(text, at, data[0] & 16, dialect, &row, cells, WIDTH) == WHOLE;) {
        if (row.stop <= at || row.stop > (int64_t)span_size(text) || row.filled > row.cells)
            abort();
        for (int64_t n = 0; n < row.cells && n < WIDTH; at = cells[n++].stop) {
            if (cells[n].start < at || cells[n].stop < cells[n].start || cells[n].stop > row.stop)
                abort();
            Span cell = {text.at + cells[n].start, text.at + cells[n].stop};
            if (number_form(cell) >= NUMBER_FORMS)
                abort();
        }
        at = row.stop;
    }
    return 0;
}
