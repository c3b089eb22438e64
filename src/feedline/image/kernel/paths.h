/* The inner loops, once for each instruction set. All compute exactly what portable.c does. */
#ifndef FEEDLINE_PATHS_H
#define FEEDLINE_PATHS_H

#include "weights.h"

enum { SLACK = 32 }; /* How many bytes `Across` may overrun its padded input and output by. */

/* Resize one row: table->count pixels, padding included, from `line` into `out`. */
typedef void Across(uint8_t *out, const uint8_t *line, const Weights *table);

/* Blend table->taps rows into exactly `size` bytes of the row numbered `output`. */
typedef void Down(uint8_t *out, ptrdiff_t size, const uint8_t *const *rows, const Weights *table,
                  ptrdiff_t output);

typedef struct {
    const char *name;
    Across *across_rgb;
    Down *down;
} Path;

Across portable_across_gray, portable_across_rgb;
Down portable_down;

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_AVX2
#define AVX2 __attribute__((target("avx2,bmi2")))
Across avx2_across_rgb;
Down avx2_down;
#elif defined(__aarch64__) && defined(__AARCH64EL__)
#define HAVE_NEON
Across neon_across_rgb;
Down neon_down;
#endif

/* The paths that this processor can run, fastest first, up to one without a name. */
const Path *usable_paths(void);

#endif
