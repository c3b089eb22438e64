/* Each term is rounded down by itself, as FFmpeg's code for x86 does it. So these are the bytes that
 * PyAV and torchcodec give there, and here they are the same on every processor. */
#include "colour.h"

static inline int term(int level, int factor) { return (level * factor) >> 13; }
static inline uint8_t to_byte(int value) { return value < 0 ? 0 : value > 255 ? 255 : value; }

static void convert_pixels(uint8_t *restrict out, const uint8_t *y, const uint8_t *u,
                           const uint8_t *v, ptrdiff_t start, ptrdiff_t stop, Matrix m)
{
    for (ptrdiff_t x = start; x < stop; x++, out += 3) {
        int luma = term(y[x] - m.black, m.luma), cb = u[x / 2] - 128, cr = v[x / 2] - 128;
        out[0] = to_byte(luma + term(cr, m.red_v));
        out[1] = to_byte(luma + term(cb, m.green_u) + term(cr, m.green_v));
        out[2] = to_byte(luma + term(cb, m.blue_u));
    }
}

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2")))

enum { STEP = 32 }; /* Pixels at a time. */

AVX2 static inline __m256i terms(__m256i levels, int16_t zero, int16_t factor)
{
    __m256i centred = _mm256_sub_epi16(levels, _mm256_set1_epi16(zero));
    return _mm256_mulhi_epi16(_mm256_slli_epi16(centred, 3), _mm256_set1_epi16(factor));
}

/* One channel of 16 pixels in each half of a vector: the even ones, and then the odd ones. */
AVX2 static inline __m256i channel(__m256i even, __m256i odd, __m256i colour)
{
    return _mm256_packus_epi16(_mm256_add_epi16(even, colour), _mm256_add_epi16(odd, colour));
}

/* Where in its channel the byte numbered `i` of 48 lies, or -1 if it belongs to another channel. */
#define PLACE(c, i) ((i) % 3 == (c) ? (i) / 6 + (i) / 3 % 2 * 8 : -1)
#define FOUR(c, i) PLACE(c, i), PLACE(c, i + 1), PLACE(c, i + 2), PLACE(c, i + 3)
#define SIXTEEN(c, i) FOUR(c, i), FOUR(c, i + 4), FOUR(c, i + 8), FOUR(c, i + 12)
#define THIRD(i) {{SIXTEEN(0, i)}, {SIXTEEN(1, i)}, {SIXTEEN(2, i)}}
static const int8_t PLACES[3][3][16] = {THIRD(0), THIRD(16), THIRD(32)};

AVX2 static inline void interleave(uint8_t *out, const __m256i channels[3])
{
    for (int third = 0; third < 3; third++) {
        __m256i bytes = _mm256_setzero_si256();
        for (int c = 0; c < 3; c++) {
            __m256i places = _mm256_broadcastsi128_si256(_mm_loadu_si128((void *)PLACES[third][c]));
            bytes = _mm256_or_si256(bytes, _mm256_shuffle_epi8(channels[c], places));
        }
        _mm_storeu_si128((void *)(out + 16 * third), _mm256_castsi256_si128(bytes));
        _mm_storeu_si128((void *)(out + 48 + 16 * third), _mm256_extracti128_si256(bytes, 1));
    }
}

/* `start` and `stop` are even, and at least a step apart. */
AVX2 static void convert_pairs(uint8_t *restrict out, const uint8_t *y, const uint8_t *u,
                               const uint8_t *v, ptrdiff_t start, ptrdiff_t stop, Matrix m)
{
    for (ptrdiff_t next = start; next < stop; next += STEP) {
        ptrdiff_t x = next < stop - STEP ? next : stop - STEP; /* The last step overlaps. */
        __m256i both = _mm256_loadu_si256((void *)(y + x));
        __m256i even = terms(_mm256_and_si256(both, _mm256_set1_epi16(255)), m.black, m.luma);
        __m256i odd = terms(_mm256_srli_epi16(both, 8), m.black, m.luma);
        __m256i cb = _mm256_cvtepu8_epi16(_mm_loadu_si128((void *)(u + x / 2)));
        __m256i cr = _mm256_cvtepu8_epi16(_mm_loadu_si128((void *)(v + x / 2)));
        __m256i green = _mm256_add_epi16(terms(cb, 128, m.green_u), terms(cr, 128, m.green_v));
        __m256i channels[3] = {channel(even, odd, terms(cr, 128, m.red_v)),
                               channel(even, odd, green),
                               channel(even, odd, terms(cb, 128, m.blue_u))};
        interleave(out + 3 * (x - start), channels);
    }
}
#endif

void convert_row(uint8_t *out, const uint8_t *y, const uint8_t *u, const uint8_t *v, ptrdiff_t left,
                 ptrdiff_t width, Matrix matrix)
{
    ptrdiff_t done = left, right = left + width;
#ifdef AVX2
    ptrdiff_t start = left + left % 2, stop = right - right % 2;
    if (stop - start >= STEP && __builtin_cpu_supports("avx2")) {
        convert_pixels(out, y, u, v, left, start, matrix);
        convert_pairs(out + 3 * (start - left), y, u, v, start, stop, matrix);
        done = stop;
    }
#endif
    convert_pixels(out + 3 * (done - left), y, u, v, done, right, matrix);
}
