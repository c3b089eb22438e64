/* Reads the coefficients of a baseline scan's blocks. It needs AVX2. */
#ifndef FEEDLINE_COEFFICIENTS_H
#define FEEDLINE_COEFFICIENTS_H

#include "pixels.h"
#include "seek.h"

enum { STEP_BITS = 11 }; /* AC codes up to this long are found by one look-up. */

/* What each value of the next STEP_BITS bits means. Apart, they are one cycle nearer. */
typedef struct {
    uint8_t bits[1 << STEP_BITS];   /* Of a code and its value. */
    uint8_t places[1 << STEP_BITS]; /* By which it advances in the block. */
    uint16_t masks[1 << STEP_BITS]; /* Of the value's bits. */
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
