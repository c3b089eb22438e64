/* The inner loops for AVX2. Both set the bytes of two taps side by side, as 16-bit numbers, so that
 * one multiply-add applies two weights. */
#include "paths.h"

#ifdef HAVE_AVX2
#include <immintrin.h>
#include <string.h>

AVX2 static inline __m256i load(const void *bytes) { return _mm256_loadu_si256(bytes); }

AVX2 static inline __m256i load_halves(const void *low, const void *high)
{
    return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128(low)),
                                   _mm_loadu_si128(high), 1);
}

AVX2 static inline __m256i pick(__m256i bytes, __m256i places)
{
    return _mm256_shuffle_epi8(bytes, places);
}

AVX2 static inline __m256i add_products(__m256i sums, __m256i pairs, __m256i weights)
{
    return _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, weights));
}

AVX2 static inline __m256i narrow(__m256i a, __m256i b, __m256i shift)
{
    return _mm256_packs_epi32(_mm256_srav_epi32(a, shift), _mm256_srav_epi32(b, shift));
}

AVX2 static inline __m256i two_weights(const int16_t *weights)
{
    int32_t both;
    memcpy(&both, weights, sizeof both);
    return _mm256_set1_epi32(both);
}

/* Each half of a vector belongs to one row, and sums an output as (r, g, b, unused). */
AVX2 static inline void across(uint8_t *const outs[2], const uint8_t *const lines[2],
                               const Weights *table, ptrdiff_t taps)
{
    const __m256i taps01 = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
    const __m256i taps23 = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
    const __m256i colours = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1));
    const __m256i half = _mm256_set1_epi32(1 << (table->shift - 1));
    const __m256i shift = _mm256_set1_epi32(table->shift);
    const uint8_t *upper = lines[0], *lower = lines[1];
    uint8_t *upper_out = outs[0], *lower_out = outs[1];

    for (ptrdiff_t x = 0; x < table->count; x += GROUP) {
        __m256i sums[GROUP] = {half, half, half, half};
        for (ptrdiff_t tap = 0; tap < taps; tap += GROUP) {
            for (int i = 0; i < GROUP; i++) {
                ptrdiff_t from = 3 * (table->starts[x + i] + tap);
                const int16_t *weights = weights_at(table, x + i, tap);
                __m256i bytes = load_halves(upper + from, lower + from);
                sums[i] = add_products(sums[i], pick(bytes, taps01), two_weights(weights));
                if (tap + 2 < taps)
                    sums[i] = add_products(sums[i], pick(bytes, taps23), two_weights(weights + 2));
            }
        }
        __m256i bytes =
            _mm256_packus_epi16(narrow(sums[0], sums[1], shift), narrow(sums[2], sums[3], shift));
        _mm256_storeu2_m128i((void *)(lower_out + 3 * x), (void *)(upper_out + 3 * x),
                             pick(bytes, colours));
    }
}

/* The usual numbers of taps are compiled apart, which leaves no inner loop. */
AVX2 WHOLE void avx2_across_rgb(uint8_t *const outs[2], const uint8_t *const lines[2],
                                const Weights *table)
{
    Weights own = *table;
    if (own.used == 2)
        across(outs, lines, &own, 2);
    else if (own.used == 4)
        across(outs, lines, &own, 4);
    else if (own.used == 6)
        across(outs, lines, &own, 6);
    else if (own.used == 8)
        across(outs, lines, &own, 8);
    else
        across(outs, lines, &own, own.taps);
}

/* Add 32 bytes of two rows to 32 sums. Packing later undoes the order that unpacking gives them. */
AVX2 static inline void add_rows(__m256i sums[4], __m256i a, __m256i b, const int16_t *weights)
{
    const __m256i zero = _mm256_setzero_si256();
    __m256i w = two_weights(weights);
    __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
    sums[0] = add_products(sums[0], _mm256_unpacklo_epi8(low, zero), w);
    sums[1] = add_products(sums[1], _mm256_unpackhi_epi8(low, zero), w);
    sums[2] = add_products(sums[2], _mm256_unpacklo_epi8(high, zero), w);
    sums[3] = add_products(sums[3], _mm256_unpackhi_epi8(high, zero), w);
}

AVX2 static inline void down(uint8_t *restrict out, ptrdiff_t size, const uint8_t *const *rows,
                             const Weights *table, ptrdiff_t output, ptrdiff_t taps)
{
    const __m256i half = _mm256_set1_epi32(1 << (table->shift - 1));
    const __m256i shift = _mm256_set1_epi32(table->shift);

    for (ptrdiff_t next = 0; next < size; next += 32) {
        ptrdiff_t x = next < size - 32 ? next : size - 32; /* The last vector overlaps. */
        __m256i sums[4] = {half, half, half, half};
        for (ptrdiff_t tap = 0; tap < taps; tap += 2)
            add_rows(sums, load(rows[tap] + x), load(rows[tap + 1] + x),
                     weights_at(table, output, tap & -GROUP) + tap % GROUP);
        __m256i low = narrow(sums[0], sums[1], shift), high = narrow(sums[2], sums[3], shift);
        _mm256_storeu_si256((void *)(out + x), _mm256_packus_epi16(low, high));
    }
}

/* With copies, which a store of bytes cannot change, and which so stay in registers. */
AVX2 static inline void down_few(uint8_t *restrict out, ptrdiff_t size, const uint8_t *const *rows,
                                 const Weights *table, ptrdiff_t output, ptrdiff_t taps)
{
    const uint8_t *own_rows[2 * GROUP];
    int16_t weights[2 * GROUP];
    memcpy(own_rows, rows, taps * sizeof *rows);
    for (ptrdiff_t tap = 0; tap < taps; tap += GROUP)
        memcpy(weights + tap, weights_at(table, output, tap), GROUP * sizeof *weights);
    down(out, size, own_rows, &(Weights){.count = 1, .shift = table->shift, .weights = weights}, 0,
         taps);
}

AVX2 WHOLE void avx2_down(uint8_t *restrict out, ptrdiff_t size, const uint8_t *const *rows,
                          const Weights *table, ptrdiff_t output)
{
    ptrdiff_t taps = table->used;
    const int16_t *last = weights_at(table, output, (taps - 2) & -GROUP) + (taps - 2) % GROUP;
    taps -= taps > 2 && !last[0] && !last[1] ? 2 : 0; /* Many rows have one tap fewer. */
    if (size < 32)
        portable_down(out, size, rows, table, output);
    else if (taps == 2)
        down_few(out, size, rows, table, output, 2);
    else if (taps == 4)
        down_few(out, size, rows, table, output, 4);
    else if (taps == 6)
        down_few(out, size, rows, table, output, 6);
    else
        down(out, size, rows, table, output, taps);
}

#endif
