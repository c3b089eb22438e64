#include "pixels.h"

#include "paths.h"

#ifdef HAVE_AVX2
#include <immintrin.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum { PLAUSIBLE = 1 << 13 }; /* Twice what a picture reaches between the transform's passes. */

/* Cosines times 2^13 * sqrt(2), each as libjpeg's "slow" integer transform happens to round it. For
 * outputs 0 to 3, the weights of inputs 1, 3, 5 and 7. Outputs 7 to 4 have their opposites. */
static const int16_t ODD[4][4] = {
    {11363, 9633, 6437, 2260},
    {9633, -2259, -11362, -6436},
    {6437, -11362, 2261, 9633},
    {2260, -6436, 9633, -11363},
};

/* Their sums over two and over four neighbouring outputs, for blocks that shrink. */
static const int16_t ODD_BY_TWOS[2][4] = {
    {20995, 7373, -4926, -4176},
    {8697, -17799, 11893, -1730},
};
static const int16_t ODD_BY_FOURS[1][4] = {{29692, -10426, 6967, -5906}};

AVX2 static inline __m256i weighed(__m256i pairs, int16_t first, int16_t second)
{
    uint32_t both = (uint32_t)(uint16_t)second << 16 | (uint16_t)first;
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32((int32_t)both));
}

/* `side` outputs of 32 bits, from inputs that are interleaved two by two. */
AVX2 INLINE void combine(__m256i out[8], __m256i in04, __m256i in26, __m256i in13, __m256i in57,
                         int shift, int side)
{
    shift += side == 8 ? 0 : side == 4 ? 1 : 2; /* So a sum becomes a mean. */
    __m256i half = _mm256_set1_epi32(1 << (shift - 1)), even[4];
    if (side == 8) {
        __m256i sum = _mm256_add_epi32(weighed(in04, 8192, 8192), half);
        __m256i difference = _mm256_add_epi32(weighed(in04, 8192, -8192), half);
        __m256i outer = weighed(in26, 10703, 4433), inner = weighed(in26, 4433, -10704);
        even[0] = _mm256_add_epi32(sum, outer);
        even[1] = _mm256_add_epi32(difference, inner);
        even[2] = _mm256_sub_epi32(difference, inner);
        even[3] = _mm256_sub_epi32(sum, outer);
    } else if (side == 4) {
        __m256i level = _mm256_add_epi32(weighed(in04, 16384, 0), half);
        even[0] = _mm256_add_epi32(level, weighed(in26, 15137, -6270));
        even[1] = _mm256_sub_epi32(level, weighed(in26, 15137, -6270));
    } else {
        even[0] = _mm256_sub_epi32(half, weighed(in04, -32768, 0));
    }
    for (int i = 0; i < side / 2; i++) {
        const int16_t *by = side == 8 ? ODD[i] : side == 4 ? ODD_BY_TWOS[i] : ODD_BY_FOURS[i];
        __m256i odd = _mm256_add_epi32(weighed(in13, by[0], by[1]), weighed(in57, by[2], by[3]));
        out[i] = _mm256_srai_epi32(_mm256_add_epi32(even[i], odd), shift);
        out[side - 1 - i] = _mm256_srai_epi32(_mm256_sub_epi32(even[i], odd), shift);
    }
}

/* Transforms the first `columns` columns of two blocks, and makes them the rows. */
AVX2 INLINE void pass(__m256i v[8], int shift, int columns, int side)
{
    __m256i low[8] = {0}, high[8] = {0}, twos[8], fours[8];
    combine(low, _mm256_unpacklo_epi16(v[0], v[4]), _mm256_unpacklo_epi16(v[2], v[6]),
            _mm256_unpacklo_epi16(v[1], v[3]), _mm256_unpacklo_epi16(v[5], v[7]), shift, side);
    if (columns > 4)
        combine(high, _mm256_unpackhi_epi16(v[0], v[4]), _mm256_unpackhi_epi16(v[2], v[6]),
                _mm256_unpackhi_epi16(v[1], v[3]), _mm256_unpackhi_epi16(v[5], v[7]), shift, side);
    for (int i = 0; i < 8; i += 2) {
        __m256i a = _mm256_packs_epi32(low[i], high[i]);
        __m256i b = _mm256_packs_epi32(low[i + 1], high[i + 1]);
        twos[i] = _mm256_unpacklo_epi16(a, b);
        twos[i + 1] = _mm256_unpackhi_epi16(a, b);
    }
    for (int i = 0; i < 4; i++) {
        int from = i / 2 * 4 + i % 2;
        fours[2 * i] = _mm256_unpacklo_epi32(twos[from], twos[from + 2]);
        fours[2 * i + 1] = _mm256_unpackhi_epi32(twos[from], twos[from + 2]);
    }
    for (int i = 0; i < 4; i++) {
        v[2 * i] = _mm256_unpacklo_epi64(fours[i], fours[i + 4]);
        v[2 * i + 1] = _mm256_unpackhi_epi64(fours[i], fours[i + 4]);
    }
}

/* Each half of `lines` holds two lines of a block, 8 bytes apart. */
AVX2 INLINE void store(uint8_t *out, ptrdiff_t stride, __m256i lines, int side)
{
    lines = _mm256_xor_si256(lines, _mm256_set1_epi8(-128)); /* Adds 128. */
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
        __m256i v[8];
        for (int i = 0; i < 8; i++) {
            __m256i factors = _mm256_loadu_si256((const void *)(quantisers->values + 16 * i));
            void *row = pair->values + 16 * i;
            v[i] = _mm256_mullo_epi16(_mm256_loadu_si256(row), factors);
            _mm256_storeu_si256(row, _mm256_setzero_si256());
        }
        pass(v, 11, 8, side);
        for (int i = 0; i < 8; i++)
            reached = _mm256_or_si256(reached, _mm256_abs_epi16(v[i]));
        pass(v, 18, side, side);
        for (int i = 0; i < side; i += 2) {
            __m256i lines = _mm256_packs_epi16(v[i], v[i + 1]);
            store(out + i * 16 * count, 16 * count, lines, side);
        }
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
