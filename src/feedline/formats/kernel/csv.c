#include "csv.h"

static bool is_break(uint8_t byte)
{
    return byte == '\n' || byte == '\r';
}

static bool is_blank(uint8_t byte)
{
    return byte == ' ' || byte == '\t';
}

static bool has(Span rest, size_t place, uint8_t byte)
{
    return place < span_size(rest) && rest.at[place] == byte;
}

static Span plain_cell(Span *rest, uint8_t delimiter)
{
    const uint8_t *start = rest->at, *at = start;
    while (at < rest->end && *at != delimiter && !is_break(*at))
        at++;
    rest->at = at;
    return (Span){start, at};
}

/* False if the text ends before the closing quote. */
static bool quoted_cell(Span *rest, Span *cell, int64_t *line_breaks)
{
    for (Span left = {rest->at + 1, rest->end}; left.at < left.end; left.at++) {
        if (*left.at > '"')
            continue;
        if (*left.at != '"') {
            *line_breaks += *left.at == '\n' || (*left.at == '\r' && !has(left, 1, '\n'));
        } else if (has(left, 1, '"')) {
            left.at++;
        } else {
            *cell = (Span){rest->at + 1, left.at};
            rest->at = left.at + 1;
            return true;
        }
    }
    return false;
}

static Span trimmed(Span cell)
{
    while (cell.at < cell.end && is_blank(*cell.at))
        cell.at++;
    while (cell.at < cell.end && is_blank(cell.end[-1]))
        cell.end--;
    return cell;
}

Cut cut_row(Span text, int64_t start, bool is_last, Dialect dialect, Row *row, Cell *cells,
            int64_t width)
{
    Span rest = {text.at + start, text.end}, cell;
    if (rest.at == rest.end)
        return UNFINISHED;
    /* Files that were joined with `cat` have their marks in the middle. */
    if (span_size(rest) >= 3 && memcmp(rest.at, "\xEF\xBB\xBF", 3) == 0)
        rest.at += 3;
    for (*row = (Row){.line_breaks = 1};; rest.at++) {
        while (dialect.is_spaced && has(rest, 0, ' '))
            rest.at++;
        if (!dialect.has_quotes || !has(rest, 0, '"'))
            cell = plain_cell(&rest, dialect.delimiter);
        else if (!quoted_cell(&rest, &cell, &row->line_breaks))
            return is_last ? BAD_QUOTE : UNFINISHED;
        cell = trimmed(cell);
        if (row->cells < width)
            cells[row->cells] = (Cell){cell.at - text.at, cell.end - text.at};
        row->cells++;
        row->filled = span_size(cell) ? row->cells : row->filled;
        if (!has(rest, 0, dialect.delimiter))
            break;
    }
    if (span_size(rest) && !is_break(*rest.at))
        return BAD_QUOTE;
    if (span_size(rest) <= has(rest, 0, '\r') && !is_last) /* An LF may follow that CR. */
        return UNFINISHED;
    rest.at += has(rest, 0, '\r');
    row->stop = rest.at + has(rest, 0, '\n') - text.at;
    return WHOLE;
}

static bool skip(Span *rest, uint8_t byte)
{
    bool is_there = has(*rest, 0, byte);
    rest->at += is_there;
    return is_there;
}

static size_t skip_digits(Span *rest)
{
    const uint8_t *start = rest->at;
    while (rest->at < rest->end && '0' <= *rest->at && *rest->at <= '9')
        rest->at++;
    return (size_t)(rest->at - start);
}

int number_form(Span cell)
{
    int is_negative = skip(&cell, '-'), has_zero_first = has(cell, 0, '0');
    size_t whole = skip_digits(&cell), fraction = skip(&cell, '.') ? 1 + skip_digits(&cell) : 0;
    /* With more digits, their value decides whether a float can hold them. */
    if (span_size(cell) || whole >= 16 || fraction >= 32)
        return -1;
    return ((is_negative * 2 + has_zero_first) * 16 + (int)whole) * 32 + (int)fraction;
}
