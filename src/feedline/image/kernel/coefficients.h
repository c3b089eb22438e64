/* Reads the coefficients of a baseline scan's blocks. It needs AVX2. */
#ifndef FEEDLINE_COEFFICIENTS_H
#define FEEDLINE_COEFFICIENTS_H

#include "pixels.h"
#include "seek.h"

enum { STEP_BITS = 10 }; /* More would take longer to build than they save. */

/* What a value of the next STEP_BITS bits means: one AC symbol, or two if the second's code and
 * sign lie within them. Its fields share a register, and coefficients.c explains them. */
typedef uint64_t Step;

typedef struct {
    Step each[1 << STEP_BITS];
} Steps;

/* Where one of a unit's blocks goes: for the unit numbered n, to block `first + n * stride`. */
typedef struct {
    const Steps *steps;
    Pair *row;
    int first, stride;
} Target;

/* The table must have passed `code_build`. */
void steps_build(Steps *steps, const Table *table);

/* From the scan's order, into both blocks of the pair. */
void spread_quantisers(Pair *pair, const uint8_t *quantisers);

/* Into blocks of zeros. False if the data is cut short or no encoder could have written it. */
bool read_units(Cursor *cursor, const Baseline *jpeg, const Target *targets, int count);

#endif
