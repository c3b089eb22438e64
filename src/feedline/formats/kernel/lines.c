#include "lines.h"

#include <string.h>

Line first_line(Span chunk)
{
    const uint8_t *ending = memchr(chunk.at, '\n', span_size(chunk));
    int64_t length = (ending ? ending : chunk.end) - chunk.at;
    uint8_t sum = ending ? '\n' : 0;
    for (int64_t n = 0; n < length; n++)
        sum += chunk.at[n];
    return (Line){length, sum};
}

bool trim_line(Span *line)
{
    /* Files that were joined with `cat` have their marks in the middle. */
    if (span_size(*line) >= 3 && memcmp(line->at, "\xEF\xBB\xBF", 3) == 0)
        line->at += 3;
    while (line->end > line->at && line->end[-1] == '\r')
        line->end--;
    return !memchr(line->at, 0, span_size(*line));
}
