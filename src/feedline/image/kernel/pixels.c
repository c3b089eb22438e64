#include "pixels.h"

#include "paths.h"

#ifdef HAVE_AVX2
#include <immintrin.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum { PLAUSIBLE = 1 << 13 }; /* Twice what a picture reaches between the transform's passes. */

/* Cosines times 2^13 * sqrt(2), each as libjpeg's "slow" integer transform happens to round it. For
 * the first half of the outputs, these are the weights of the inputs 0, 4, 2, 6, 1, 3, 5 and 7. The
 * second half mirrors them, with the opposite weights for odd inputs. A block that shrinks has their
 * sums over neighbouring outputs. All are negated, since 16 bits hold -32768 but not 32768. */
static const int16_t TO_EIGHT[4][8] = {
    {-8192, -8192, -10703, -4433, -11363, -9633, -6437, -2260},
    {-8192, 8192, -4433, 10704, -9633, 2259, 11362, 6436},
    {-8192, 8192, 4433, -10704, -6437, 11362, -2261, -9633},
    {-8192, -8192, 10703, 4433, -2260, 6436, -9633, 11363},
};
static const int16_t TO_FOUR[4][8] = {
    {-16384, 0, -15137, 6270, -20995, -7373, 4926, 4176},
    {-16384, 0, 15137, -6270, -8697, 17799, -11893, 1730},
};
static const int16_t TO_TWO[4][8] = {{-32768, 0, 0, 0, -29692, 10426, -6967, 5906}};

INLINE const int16_t *weights_of(int output, int side)
{
    return (side == 8 ? TO_EIGHT : side == 4 ? TO_FOUR : TO_TWO)[output];
}

/* So a sum over neighbours becomes their mean. */
INLINE int extra_shift(int side) { return side == 8 ? 0 : side == 4 ? 1 : 2; }

AVX2 static inline __m256i weighed(__m256i pairs, int16_t first, int16_t second)
{
    uint32_t both = (uint32_t)(uint16_t)second << 16 | (uint16_t)first;
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32((int32_t)both));
}

/* Transforms four columns of each block into `side` rows of 32 bits. It leaves zeros behind. */
AVX2 INLINE void columns(__m256i rows[8], int16_t *values, const int16_t *quantisers, int side)
{
    __m256i in[4];
    for (int i = 0; i < 4; i++) {
        void *place = values + 16 * i;
        __m256i factors = _mm256_loadu_si256((const void *)(quantisers + 16 * i));
        in[i] = _mm256_mullo_epi16(_mm256_loadu_si256(place), factors);
        _mm256_storeu_si256(place, _mm256_setzero_si256());
    }
    int shift = 11 + extra_shift(side);
    for (int i = 0, last = side / 2 - 1; i <= last; i++) {
        /* Two outputs differ only in the sign of what the inputs 2 and 6 add. */
        const int16_t *by = weights_of(i, side), *twin = weights_of(last - i, side);
        __m256i even = _mm256_sub_epi32(_mm256_set1_epi32(1 << (shift - 1)),
                                        weighed(in[0], by[0], by[1]));
        even = 2 * i <= last ? _mm256_sub_epi32(even, weighed(in[1], by[2], by[3]))
                             : _mm256_add_epi32(even, weighed(in[1], twin[2], twin[3]));
        __m256i odd = _mm256_add_epi32(weighed(in[2], by[4], by[5]), weighed(in[3], by[6], by[7]));
        rows[i] = _mm256_srai_epi32(_mm256_sub_epi32(even, odd), shift);
        rows[side - 1 - i] = _mm256_srai_epi32(_mm256_add_epi32(even, odd), shift);
    }
}

/* From four inputs of each row, two outputs: one with the weights `a`, and one with `b`. */
AVX2 INLINE __m256i two_sums(__m256i in, const int16_t *a, const int16_t *b)
{
    __m256i straight = _mm256_setr_epi16(a[0], a[1], b[2], b[3], a[0], a[1], b[2], b[3], //
                                         a[0], a[1], b[2], b[3], a[0], a[1], b[2], b[3]);
    __m256i crossed = _mm256_setr_epi16(a[2], a[3], b[0], b[1], a[2], a[3], b[0], b[1], //
                                        a[2], a[3], b[0], b[1], a[2], a[3], b[0], b[1]);
    return _mm256_add_epi32(_mm256_madd_epi16(in, straight),
                            _mm256_madd_epi16(_mm256_shuffle_epi32(in, 0xb1), crossed));
}

/* Transforms two rows of each block where they lie, which needs no transposition. Each half of the
 * result has the two lines of a block, 8 bytes apart. */
AVX2 INLINE __m256i two_lines(__m256i evens, __m256i odds, int side)
{
    int shift = 18 + extra_shift(side);
    __m256i middle = _mm256_set1_epi32(257 << (shift - 1)), front[2] = {0}, back[2] = {0};
    for (int i = 0; 4 * i < side; i++) {
        const int16_t *a = weights_of(2 * i, side), *b = weights_of(2 * i + 1, side);
        __m256i even = _mm256_sub_epi32(middle, two_sums(evens, a, b));
        __m256i odd = two_sums(odds, a + 4, b + 4);
        front[i] = _mm256_srai_epi32(_mm256_sub_epi32(even, odd), shift);
        back[i] = _mm256_srai_epi32(_mm256_add_epi32(even, odd), shift);
    }
    __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(front[0], front[1]),
                                        _mm256_packs_epi32(back[0], back[1]));
    int64_t order = side == 8 ? 0x08090c0d05040100 : side == 4 ? 0x08090100 : 0x0800;
    int64_t below = order + 0x0202020202020202;
    return _mm256_shuffle_epi8(bytes, _mm256_setr_epi64x(order, below, order, below));
}

AVX2 INLINE void store(uint8_t *out, ptrdiff_t stride, __m256i lines, int side)
{
    if (side == 8) {
        lines = _mm256_permute4x64_epi64(lines, 0xd8);
        _mm256_storeu2_m128i((void *)(out + stride), (void *)out, lines);
        return;
    }
    uint8_t bytes[32];
    _mm256_storeu_si256((void *)bytes, lines);
    for (int i = 0; i < 4; i++)
        memcpy(out + i % 2 * stride + i / 2 * side, bytes + 8 * i, (size_t)side);
}

AVX2 INLINE bool to_side(uint8_t *out, Pair *pairs, ptrdiff_t count, const Pair *quantisers,
                         int side)
{
    __m256i reached = _mm256_setzero_si256();
    for (Pair *pair = pairs; pair < pairs + count; pair++, out += 2 * side) {
        __m256i rows[8], packed[2][4]; /* The even columns of two rows at a time, then the odd. */
        for (int half = 0; half < 2; half++) {
            columns(rows, pair->values + 64 * half, quantisers->values + 64 * half, side);
            for (int i = 0; i < side / 2; i++) {
                packed[half][i] = _mm256_packs_epi32(rows[2 * i], rows[2 * i + 1]);
                reached = _mm256_or_si256(reached, _mm256_abs_epi16(packed[half][i]));
            }
        }
        for (int i = 0; i < side / 2; i++)
            store(out + i * 32 * count, 16 * count, two_lines(packed[0][i], packed[1][i], side),
                  side);
    }
    return _mm256_testz_si256(reached, _mm256_set1_epi16(-PLAUSIBLE));
}

static bool to_means(uint8_t *out, Pair *pairs, ptrdiff_t count, const Pair *quantisers)
{
    int reached = 0;
    for (ptrdiff_t i = 0; i < 2 * count; i++) {
        int level = pairs[i / 2].values[i % 2 * 8] * quantisers->values[0];
        int sample = 128 + ((level + 4) >> 3);
        out[i] = (uint8_t)(sample < 0 ? 0 : sample > 255 ? 255 : sample);
        reached |= 4 * abs(level);
    }
    memset(pairs, 0, (size_t)count * sizeof *pairs);
    return reached < PLAUSIBLE;
}

AVX2 bool transform(uint8_t *out, Pair *pairs, ptrdiff_t count, const Pair *quantisers, int side)
{
    switch (side) { /* Each is compiled apart. */
    case 8:
        return to_side(out, pairs, count, quantisers, 8);
    case 4:
        return to_side(out, pairs, count, quantisers, 4);
    case 2:
        return to_side(out, pairs, count, quantisers, 2);
    default:
        return to_means(out, pairs, count, quantisers);
    }
}

/* Each new sample is three quarters of the nearest old one and a quarter of the next, on each
 * axis. Neighbours are rounded differently, so that there is no bias. Compilers vectorise this. */
AVX2 void widen(uint8_t *restrict out, const uint8_t *near, const uint8_t *far, ptrdiff_t count)
{
    uint16_t even_bias = far ? 8 : 4, odd_bias = far ? 7 : 8;
    far = far ? far : near;
    out[0] = (uint8_t)((4 * (3 * near[0] + far[0]) + even_bias) >> 4);
    for (ptrdiff_t i = 0; i < count - 1; i++) {
        uint16_t left = 3 * near[i] + far[i], right = 3 * near[i + 1] + far[i + 1];
        out[2 * i + 1] = (uint8_t)((uint16_t)(3 * left + right + odd_bias) >> 4);
        out[2 * i + 2] = (uint8_t)((uint16_t)(3 * right + left + even_bias) >> 4);
    }
    out[2 * count - 1] = (uint8_t)((4 * (3 * near[count - 1] + far[count - 1]) + odd_bias) >> 4);
}

AVX2 static inline __m256i words(const uint8_t *bytes, int16_t zero)
{
    __m256i wide = _mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)bytes));
    return _mm256_sub_epi16(wide, _mm256_set1_epi16(zero));
}

/* Times 1 + fraction / 2^15, rounded. */
AVX2 static inline __m256i grown(__m256i values, int16_t fraction)
{
    return _mm256_add_epi16(values, _mm256_mulhrs_epi16(values, _mm256_set1_epi16(fraction)));
}

/* -0.34414 Cb + 0.28586 Cr, rounded. Green takes another whole Cr from that. */
AVX2 static inline __m256i greening(__m256i pairs)
{
    __m256i sum = _mm256_add_epi32(weighed(pairs, -22554, 18734), _mm256_set1_epi32(1 << 15));
    return _mm256_srai_epi32(sum, 16);
}

AVX2 static inline __m256i picked(__m256i a, __m128i from_a, __m256i b, __m128i from_b)
{
    return _mm256_or_si256(_mm256_shuffle_epi8(a, _mm256_broadcastsi128_si256(from_a)),
                           _mm256_shuffle_epi8(b, _mm256_broadcastsi128_si256(from_b)));
}

AVX2 void to_rgb(uint8_t *out, const uint8_t *y, const uint8_t *cb, const uint8_t *cr,
                 ptrdiff_t count)
{
    for (ptrdiff_t x = 0; x < count; x += 16, out += 48) {
        __m256i grey = words(y + x, 0), bluer = words(cb + x, 128), redder = words(cr + x, 128);
        __m256i greener = _mm256_packs_epi32(greening(_mm256_unpacklo_epi16(bluer, redder)),
                                             greening(_mm256_unpackhi_epi16(bluer, redder)));
        __m256i red = _mm256_add_epi16(grey, grown(redder, 13173));
        __m256i green = _mm256_add_epi16(grey, _mm256_sub_epi16(greener, redder));
        __m256i blue = _mm256_add_epi16(grey, grown(bluer, 25297));

        /* Each half of a vector has 8 pixels, whose 24 bytes are made as 16 and then 8. */
        __m256i rg = _mm256_packus_epi16(red, green), b = _mm256_packus_epi16(blue, blue);
        __m256i head =
            picked(rg, _mm_setr_epi8(0, 8, -1, 1, 9, -1, 2, 10, -1, 3, 11, -1, 4, 12, -1, 5), b,
                   _mm_setr_epi8(-1, -1, 0, -1, -1, 1, -1, -1, 2, -1, -1, 3, -1, -1, 4, -1));
        __m256i tail =
            picked(rg, _mm_setr_epi8(13, -1, 6, 14, -1, 7, 15, -1, 0, 0, 0, 0, 0, 0, 0, 0), b,
                   _mm_setr_epi8(-1, 5, -1, -1, 6, -1, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0));
        _mm256_storeu2_m128i((void *)(out + 24), (void *)out, head);
        _mm_storel_epi64((void *)(out + 16), _mm256_castsi256_si128(tail));
        _mm_storel_epi64((void *)(out + 40), _mm256_extracti128_si256(tail, 1));
    }
}
#endif
