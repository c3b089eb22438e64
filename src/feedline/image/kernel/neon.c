/* The inner loops for 64-bit ARM. */
#include "paths.h"

#ifdef HAVE_NEON
#include <arm_neon.h>

static inline int16x8_t widen(uint8x8_t bytes) { return vreinterpretq_s16_u16(vmovl_u8(bytes)); }

/* Round, shift right and clamp eight sums. */
static inline uint8x8_t to_bytes(int32x4_t a, int32x4_t b, int shift)
{
    int32x4_t by = vdupq_n_s32(-shift);
    return vqmovun_s16(vcombine_s16(vqmovn_s32(vrshlq_s32(a, by)), vqmovn_s32(vrshlq_s32(b, by))));
}

/* One output, as (r, g, b, unused). */
static inline int32x4_t sum_pixel(const uint8_t *line, const Weights *table, ptrdiff_t x)
{
    int32x4_t sums = vdupq_n_s32(0);
    for (ptrdiff_t tap = 0; tap < table->taps; tap += GROUP) {
        uint8x16_t bytes = vld1q_u8(line + 3 * (table->starts[x] + tap));
        int16x8_t low = widen(vget_low_u8(bytes)), high = widen(vget_high_u8(bytes));
        int16x4_t weights = vld1_s16(weights_at(table, x, tap));
        sums = vmlal_lane_s16(sums, vget_low_s16(low), weights, 0);
        sums = vmlal_lane_s16(sums, vget_low_s16(vextq_s16(low, high, 3)), weights, 1);
        sums = vmlal_lane_s16(sums, vget_low_s16(vextq_s16(low, high, 6)), weights, 2);
        sums = vmlal_lane_s16(sums, vget_low_s16(vextq_s16(high, high, 1)), weights, 3);
    }
    return sums;
}

static inline void across(uint8_t *restrict out, const uint8_t *line, const Weights *table)
{
    const uint8x8_t colours = {0, 1, 2, 4, 5, 6, 7, 7};
    for (ptrdiff_t x = 0; x < table->count; x += 2) {
        uint8x8_t bytes =
            to_bytes(sum_pixel(line, table, x), sum_pixel(line, table, x + 1), table->shift);
        vst1_u8(out + 3 * x, vtbl1_u8(bytes, colours));
    }
}

void neon_across_rgb(uint8_t *const outs[2], const uint8_t *const lines[2], const Weights *table)
{
    for (int row = 0; row < 2; row++)
        across(outs[row], lines[row], table);
}

static inline void add_row(int32x4_t sums[4], uint8x16_t bytes, int16_t weight)
{
    int16x8_t low = widen(vget_low_u8(bytes)), high = widen(vget_high_u8(bytes));
    sums[0] = vmlal_n_s16(sums[0], vget_low_s16(low), weight);
    sums[1] = vmlal_high_n_s16(sums[1], low, weight);
    sums[2] = vmlal_n_s16(sums[2], vget_low_s16(high), weight);
    sums[3] = vmlal_high_n_s16(sums[3], high, weight);
}

void neon_down(uint8_t *restrict out, ptrdiff_t size, const uint8_t *const *rows,
               const Weights *table, ptrdiff_t output)
{
    if (size < 16) {
        portable_down(out, size, rows, table, output);
        return;
    }
    const int32x4_t zero = vdupq_n_s32(0);

    for (ptrdiff_t next = 0; next < size; next += 16) {
        ptrdiff_t x = next < size - 16 ? next : size - 16; /* The last vector overlaps. */
        int32x4_t sums[4] = {zero, zero, zero, zero};
        for (ptrdiff_t tap = 0; tap < table->taps; tap += GROUP) {
            const int16_t *weights = weights_at(table, output, tap);
            for (int k = 0; k < GROUP; k++)
                add_row(sums, vld1q_u8(rows[tap + k] + x), weights[k]);
        }
        vst1q_u8(out + x, vcombine_u8(to_bytes(sums[0], sums[1], table->shift),
                                      to_bytes(sums[2], sums[3], table->shift)));
    }
}

#endif
