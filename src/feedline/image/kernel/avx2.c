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

/* Four outputs at a time, each summed as (r, g, b, unused) in half a vector. */
AVX2 static inline void across(uint8_t *restrict out, const uint8_t *line, const Weights *table,
                               ptrdiff_t taps)
{
    const __m256i taps01 = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
    const __m256i taps23 = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
    const __m128i colours = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    const __m256i half = _mm256_set1_epi32(1 << (table->shift - 1));
    const __m256i shift = _mm256_set1_epi32(table->shift);

    for (ptrdiff_t x = 0; x < table->count; x += GROUP) {
        const int32_t *starts = table->starts + x;
        __m256i even = half, odd = half; /* Outputs 0 and 2; outputs 1 and 3. */
        for (ptrdiff_t tap = 0; tap < taps; tap += GROUP) {
            const uint8_t *from = line + 3 * tap;
            __m256i w = load(weights_at(table, x, tap));
            __m256i a = load_halves(from + 3L * starts[0], from + 3L * starts[2]);
            __m256i b = load_halves(from + 3L * starts[1], from + 3L * starts[3]);
            even = add_products(even, pick(a, taps01), _mm256_shuffle_epi32(w, 0x00));
            odd = add_products(odd, pick(b, taps01), _mm256_shuffle_epi32(w, 0xAA));
            if (taps == 2)
                break;
            even = add_products(even, pick(a, taps23), _mm256_shuffle_epi32(w, 0x55));
            odd = add_products(odd, pick(b, taps23), _mm256_shuffle_epi32(w, 0xFF));
        }
        __m256i words = narrow(even, odd, shift);
        __m128i bytes =
            _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
        _mm_storeu_si128((void *)(out + 3 * x), _mm_shuffle_epi8(bytes, colours));
    }
}

/* The usual numbers of taps are compiled apart, which leaves no inner loop. */
AVX2 WHOLE void avx2_across_rgb(uint8_t *restrict out, const uint8_t *line, const Weights *table)
{
    Weights own = *table;
    if (own.is_short)
        across(out, line, &own, 2);
    else if (own.taps == GROUP)
        across(out, line, &own, GROUP);
    else
        across(out, line, &own, own.taps);
}

/* Add 32 bytes of two rows to 32 sums. Packing later undoes the order that unpacking gives them. */
AVX2 static inline void add_rows(__m256i sums[4], __m256i a, __m256i b, const int16_t *weights)
{
    const __m256i zero = _mm256_setzero_si256();
    int32_t both;
    memcpy(&both, weights, sizeof both);
    __m256i w = _mm256_set1_epi32(both);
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
        for (ptrdiff_t tap = 0; tap < taps; tap += GROUP) {
            const int16_t *weights = weights_at(table, output, tap);
            add_rows(sums, load(rows[tap] + x), load(rows[tap + 1] + x), weights);
            if (taps == 2)
                break;
            add_rows(sums, load(rows[tap + 2] + x), load(rows[tap + 3] + x), weights + 2);
        }
        __m256i low = narrow(sums[0], sums[1], shift), high = narrow(sums[2], sums[3], shift);
        _mm256_storeu_si256((void *)(out + x), _mm256_packus_epi16(low, high));
    }
}

AVX2 WHOLE void avx2_down(uint8_t *restrict out, ptrdiff_t size, const uint8_t *const *rows,
                          const Weights *table, ptrdiff_t output)
{
    if (size < 32) {
        portable_down(out, size, rows, table, output);
    } else if (table->is_short || table->taps == GROUP) {
        /* Copies, which a store of bytes cannot change, stay in registers. */
        const uint8_t *own_rows[GROUP];
        int16_t weights[GROUP];
        memcpy(own_rows, rows, sizeof own_rows);
        memcpy(weights, weights_at(table, output, 0), sizeof weights);
        Weights own = {.shift = table->shift, .weights = weights};
        if (table->is_short)
            down(out, size, own_rows, &own, 0, 2);
        else
            down(out, size, own_rows, &own, 0, GROUP);
    } else {
        down(out, size, rows, table, output, table->taps);
    }
}

#endif
