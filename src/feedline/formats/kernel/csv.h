/* Cuts a CSV into rows and cells, by the rules of Python's csv module when it is strict. */
#pragma once
#include "span.h"

typedef struct {
    uint8_t delimiter;
    bool has_quotes;
    bool is_spaced; /* Whether spaces may come before a cell's opening quote. */
} Dialect;

/* As offsets in the text, without its quotes and without the spaces and tabs around it. */
typedef struct {
    int64_t start, stop;
} Cell;

typedef struct {
    int64_t stop, line_breaks;
    int64_t cells, filled; /* How many it has, and how many up to the last that is not blank. */
} Row;

typedef enum { WHOLE, UNFINISHED, BAD_QUOTE } Cut;

/* Cuts the row at an offset, and keeps its first `width` cells. More text follows unless `is_last`. */
Cut cut_row(Span text, int64_t start, bool is_last, Dialect dialect, Row *row, Cell *cells,
            int64_t width);

enum { NUMBER_FORMS = 2 * 2 * 16 * 32 };

/* Plain numbers of one form differ only in digits that cannot change their column's type.
 * Any other cell gives -1. */
int number_form(Span cell);
