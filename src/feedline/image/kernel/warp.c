/* All in integers, so every instruction set gives the same bytes. */
#include <stdlib.h>
#include <string.h>

#include "paths.h"

#if defined(HAVE_AVX2)
#include <immintrin.h>
#elif defined(HAVE_NEON)
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline)) /* So that `weigh` is no call. */

enum { PHASES = 256, MARGIN = 2 };

/* For a place between two pixels: the weights of four in a row, with 14 bits after the point. Each
 * is there once for each of a pixel's four bytes, as a vector needs it. */
typedef struct {
    int16_t of[16];
} Taps;

/* With sizes that compilers know, a copy is a move or two, and no call. */
static inline void copy_pixel(uint8_t *to, const uint8_t *from, ptrdiff_t channels)
{
    if (channels == 1)
        *to = *from;
    else if (channels == 3)
        memcpy(to, from, 3);
    else if (channels == 4)
        memcpy(to, from, 4);
    else
        memcpy(to, from, channels);
}

static inline bool is_inside(Grid grid, uint64_t x, uint64_t y)
{
    return x >> 32 < (uint64_t)grid.width && y >> 32 < (uint64_t)grid.height;
}

static inline void nearest(const Warp job)
{
    for (ptrdiff_t row = 0; row < job.target.height; row++) {
        uint64_t x = job.x[0] + row * job.x[2], y = job.y[0] + row * job.y[2];
        uint8_t *out = job.target.pixels + row * job.target.stride;
        for (ptrdiff_t i = 0; i < job.target.width; i++, x += job.x[1], y += job.y[1]) {
            const uint8_t *from = job.fill;
            if (is_inside(job.source, x, y))
                from = job.source.pixels + (ptrdiff_t)(y >> 32) * job.source.stride +
                       (ptrdiff_t)(x >> 32) * job.channels;
            copy_pixel(out + i * job.channels, from, job.channels);
        }
    }
}

/* Pillow's cubic for warps has a = -1, unlike the one with which it resizes. */
static inline void fill_taps(Taps *taps, int radius)
{
    for (int t = 0; t < PHASES; t++) {
        int u = PHASES - t;
        int before = radius == 2 ? -(t * u * u >> 10) : 0;
        int after = radius == 2 ? -(t * t * u >> 10) : 0;
        int weights[4] = {before, 64 * u - before, 64 * t - after, after};
        for (int i = 0; i < 16; i++)
            taps[t].of[i] = (int16_t)weights[i / 4];
    }
}

/* Four bytes to a pixel, and the outermost repeated, so that no tap needs a check. */
static inline void widen(uint8_t *restrict wide, Grid source, ptrdiff_t channels)
{
    for (ptrdiff_t y = -MARGIN; y < source.height + MARGIN; y++) {
        ptrdiff_t row = y < 0 ? 0 : y < source.height ? y : source.height - 1;
        const uint8_t *in = source.pixels + row * source.stride;
        uint8_t *out = wide + 4 * ((y + MARGIN) * (source.width + 2 * MARGIN) + MARGIN);
        ptrdiff_t x = 0;
        for (; x * channels + 4 <= source.width * channels; x++)
            memcpy(out + 4 * x, in + x * channels, 4); /* Bytes past the pixel are never kept. */
        for (; x < source.width; x++)
            copy_pixel(memset(out + 4 * x, 0, 4), in + x * channels, channels);
        for (int k = 1; k <= MARGIN; k++) {
            memcpy(out - 4 * k, out, 4);
            memcpy(out + 4 * (source.width - 1 + k), out + 4 * (source.width - 1), 4);
        }
    }
}

/* One pixel's four sums, from the 4 x 4 pixels at `corner`. 4 bits follow the point. */
typedef void Weigh(int16_t *sums, const uint8_t *corner, ptrdiff_t stride, const Taps *down,
                   const Taps *across);

static inline void portable_weigh(int16_t *sums, const uint8_t *corner, ptrdiff_t stride,
                                  const Taps *down, const Taps *across)
{
    int totals[4] = {0};
    for (int i = 0; i < 16; i++) {
        int column = 0;
        for (int k = 0; k < 4; k++)
            column += corner[k * stride + i] * down->of[4 * k] >> 9;
        totals[i % 4] += column * across->of[i] >> 15;
    }
    for (int c = 0; c < 4; c++)
        sums[c] = (int16_t)totals[c];
}

#if defined(HAVE_AVX2)
AVX2 static inline void avx2_weigh(int16_t *sums, const uint8_t *corner, ptrdiff_t stride,
                                   const Taps *down, const Taps *across)
{
    __m256i columns = _mm256_setzero_si256();
    for (int k = 0; k < 4; k++) {
        __m256i row = _mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)(corner + k * stride)));
        __m256i weight = _mm256_broadcastd_epi32(_mm_loadu_si64(down->of + 4 * k));
        columns = _mm256_add_epi16(columns, _mm256_mulhi_epi16(_mm256_slli_epi16(row, 7), weight));
    }
    __m256i parts = _mm256_mulhi_epi16(_mm256_add_epi16(columns, columns),
                                       _mm256_loadu_si256((const void *)across->of));
    __m128i pairs = _mm_add_epi16(_mm256_castsi256_si128(parts), _mm256_extracti128_si256(parts, 1));
    _mm_storel_epi64((void *)sums, _mm_add_epi16(pairs, _mm_srli_si128(pairs, 8)));
}
#elif defined(HAVE_NEON)
static inline void neon_weigh(int16_t *sums, const uint8_t *corner, ptrdiff_t stride,
                              const Taps *down, const Taps *across)
{
    int16x8_t pairs = vdupq_n_s16(0);
    for (int half = 0; half < 16; half += 8) {
        int16x8_t columns = vdupq_n_s16(0);
        for (int k = 0; k < 4; k++) {
            int16x8_t row = vreinterpretq_s16_u16(vshll_n_u8(vld1_u8(corner + k * stride + half), 6));
            columns = vaddq_s16(columns, vqdmulhq_n_s16(row, down->of[4 * k]));
        }
        pairs = vaddq_s16(pairs, vqdmulhq_s16(columns, vld1q_s16(across->of + half)));
    }
    vst1_s16(sums, vadd_s16(vget_low_s16(pairs), vget_high_s16(pairs)));
}
#endif

/* `sums` and `line` are room for four numbers to a pixel. */
INLINE void blend_row(const Warp job, ptrdiff_t row, const uint8_t *wide, const Taps *taps,
                      int16_t *restrict sums, uint8_t *restrict line, Weigh *weigh)
{
    /* From a centre to the first of its taps, in the widened source, and to the nearest phase. */
    const uint64_t shift = (1ULL << 31) + (1 << 23);
    ptrdiff_t stride = 4 * (job.source.width + 2 * MARGIN), width = job.target.width;
    uint64_t x = job.x[0] + row * job.x[2], y = job.y[0] + row * job.y[2];
    for (ptrdiff_t i = 0; i < width; i++, x += job.x[1], y += job.y[1]) {
        uint64_t left = x + shift, top = y + shift;
        if (is_inside(job.source, x, y))
            weigh(sums + 4 * i, wide + (top >> 32) * stride + (left >> 32) * 4, stride,
                  taps + (uint8_t)(top >> 24), taps + (uint8_t)(left >> 24));
        else
            memcpy(sums + 4 * i, sums + 4 * width, 4 * sizeof *sums);
    }
    /* The products were rounded down, by under 7 units in all. So flat stays flat. */
    for (ptrdiff_t i = 0; i < 4 * width; i++) {
        int16_t level = (int16_t)(sums[i] + 7) >> 4;
        line[i] = (uint8_t)(level < 0 ? 0 : level > 255 ? 255 : level);
    }
    uint8_t *out = job.target.pixels + row * job.target.stride;
    ptrdiff_t i = 0;
    for (; i * job.channels + 4 <= width * job.channels; i++)
        memcpy(out + i * job.channels, line + 4 * i, 4);
    for (; i < width; i++)
        copy_pixel(out + i * job.channels, line + 4 * i, job.channels);
}

INLINE bool warp(const Warp job, Weigh *weigh)
{
    if (!job.radius) {
        nearest(job);
        return true;
    }
    ptrdiff_t width = job.target.width;
    uint8_t *wide = malloc(4 * (job.source.height + 2 * MARGIN) * (job.source.width + 2 * MARGIN));
    uint8_t *line = malloc(4 * width);
    int16_t *sums = calloc(4 * (width + 1), sizeof *sums); /* The last four are the fill. */
    bool has_memory = wide && line && sums;
    if (has_memory) {
        Taps taps[PHASES];
        fill_taps(taps, job.radius);
        widen(wide, job.source, job.channels);
        for (ptrdiff_t c = 0; c < job.channels; c++)
            sums[4 * width + c] = 16 * job.fill[c];
        for (ptrdiff_t row = 0; row < job.target.height; row++)
            blend_row(job, row, wide, taps, sums, line, weigh);
    }
    free(wide);
    free(line);
    free(sums);
    return has_memory;
}

WHOLE bool portable_warp(const Warp *job) { return warp(*job, portable_weigh); }

#if defined(HAVE_AVX2)
AVX2 WHOLE bool avx2_warp(const Warp *job) { return warp(*job, avx2_weigh); }
#elif defined(HAVE_NEON)
WHOLE bool neon_warp(const Warp *job) { return warp(*job, neon_weigh); }
#endif

static inline void pick_row(uint8_t *restrict out, const uint8_t *in, uint64_t length,
                            ptrdiff_t width, ptrdiff_t channels, const int64_t *columns)
{
    memset(out, 0, width * channels);
#pragma GCC unroll 4
    for (ptrdiff_t x = 0; x < width; x++)
        if ((uint64_t)columns[x] < length)
            copy_pixel(out + x * channels, in + columns[x] * channels, channels);
}

void pick_pixels(Grid source, Grid target, ptrdiff_t channels, const int64_t *rows,
                 const int64_t *columns)
{
    const uint8_t *before = NULL; /* What the row above was picked from. */
    for (ptrdiff_t y = 0, size = target.width * channels; y < target.height; y++) {
        uint8_t *out = target.pixels + y * target.stride;
        if ((uint64_t)rows[y] >= (uint64_t)source.height) {
            memset(out, 0, size);
            before = NULL;
            continue;
        }
        const uint8_t *in = source.pixels + rows[y] * source.stride;
        /* Most rows of an object's mask are empty, and enlarging repeats the others. */
        if (before && (in == before || memcmp(in, before, source.width * channels) == 0))
            memcpy(out, out - target.stride, size);
        else if (channels == 1) /* Most masks. */
            pick_row(out, in, source.width, target.width, 1, columns);
        else
            pick_row(out, in, source.width, target.width, channels, columns);
        before = in;
    }
}
