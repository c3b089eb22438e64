/* The inner loops, once for each instruction set. All compute exactly what portable.c does. */
#ifndef FEEDLINE_PATHS_H
#define FEEDLINE_PATHS_H

#include "retouch.h"
#include "warp.h"
#include "weights.h"

/* With all that it calls compiled into it, and so for its own instruction set. */
#define WHOLE __attribute__((flatten))

enum { SLACK = 32 }; /* How many bytes `Across` may overrun its padded input and output by. */

/* Resize two rows: table->count pixels, padding included, from `lines` into `outs`. */
typedef void Across(uint8_t *const outs[2], const uint8_t *const lines[2], const Weights *table);

/* Blend table->taps rows into exactly `size` bytes of the row numbered `output`. */
typedef void Down(uint8_t *out, ptrdiff_t size, const uint8_t *const *rows, const Weights *table,
                  ptrdiff_t output);

typedef struct {
    const char *name;
    Across *across_rgb;
    Down *down;
    Retoucher *retouch;
    Warper *warp;
} Path;

Across portable_across_gray, portable_across_rgb, portable_across_rgba;
Down portable_down;
Retoucher portable_retouch; /* On Arm, the compiler makes NEON of this. */
Warper portable_warp;

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_AVX2
#define AVX2 __attribute__((target("avx2,bmi2")))
Across avx2_across_rgb;
Down avx2_down;
Retoucher avx2_retouch;
Warper avx2_warp;
#elif defined(__aarch64__) && defined(__AARCH64EL__)
#define HAVE_NEON
Across neon_across_rgb;
Down neon_down;
Warper neon_warp;
#endif

/* The paths that this processor can run, fastest first, up to one without a name. */
const Path *usable_paths(void);

#endif
