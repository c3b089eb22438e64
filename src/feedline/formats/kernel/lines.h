/* Lines of text. Only LF ends one. */
#pragma once
#include "span.h"

typedef struct {
    int64_t length; /* Without the LF. */
    int64_t sum;    /* Of its bytes, with the LF, modulo 256. */
} Line;

Line first_line(Span chunk);

/* Drops a BOM at its start and CRs at its end. False if it holds a NUL. */
bool trim_line(Span *line);
