/* A sample is a prediction from those before it, plus a residual in Rice's code. Each of the two is
 * a chain of steps that wait for each other, so one loop does both, and the processor overlaps them.
 *
 * Sums are made unsigned or wide, since a damaged file may overflow them. */
#include "subframe.h"

enum { MAX_ORDER = 32 };

typedef struct {
    int order, shift;
    int64_t weights[MAX_ORDER]; /* The first is the latest sample's. */
} Predictor;

static const int FIXED_WEIGHTS[5][4] = {{0}, {1}, {2, -1}, {3, -3, 1}, {4, -6, 4, -1}};

INLINE int32_t restored(const Predictor *predictor, int order, const int32_t *sample, int32_t last,
                        uint32_t residual)
{
    int64_t sum = 0;
#pragma GCC unroll 12
    for (int n = order - 1; n > 0; n--)
        sum += predictor->weights[n] * sample[-1 - n];
    sum += predictor->weights[0] * last; /* Last, as it alone waits for the sample before. */
    return (int32_t)((uint32_t)(sum >> predictor->shift) + residual);
}

INLINE uint32_t unfolded(uint32_t code) { return code >> 1 ^ -(code & 1); }

INLINE void read_rice(Bits *from, const Predictor *predictor, int order, int low, int32_t *sample,
                      const int32_t *end)
{
    Bits bits = *from; /* A copy stays in registers. */
    int32_t last = order ? sample[-1] : 0;
    while (sample < end) {
        /* Two codes from each load, if they fit in it. */
        uint64_t word = peek(&bits);
        int zeros = __builtin_clzll(word | 1), size = zeros + 1 + low;
        uint64_t next = word << (size & 63);
        int next_zeros = __builtin_clzll(next | 1), next_size = next_zeros + 1 + low;
        if (__builtin_expect(size + next_size <= PEEKED && sample + 1 < end, 1)) {
            /* The one that ends the zeros is read along with the low bits, hence the -1. */
            uint32_t code = (uint32_t)(word >> (64 - size)) + ((zeros - 1u) << low);
            uint32_t next_code = (uint32_t)(next >> (64 - next_size)) + ((next_zeros - 1u) << low);
            bits.bit += size + next_size;
            sample[0] = last = restored(predictor, order, sample, last, unfolded(code));
            sample[1] = last = restored(predictor, order, sample + 1, last, unfolded(next_code));
            sample += 2;
        } else {
            uint32_t code = take_unary(&bits) << low;
            code |= take(&bits, low);
            *sample = last = restored(predictor, order, sample, last, unfolded(code));
            sample++;
        }
    }
    *from = bits;
}

INLINE bool read_partitions(Bits *bits, const Predictor *predictor, int count, int32_t *samples)
{
    int method = take(bits, 2), halvings = take(bits, 4), order = predictor->order;
    int each = count >> halvings, escape = method ? 31 : 15;
    if (method > 1 || each << halvings != count || each < order)
        return false;
    int32_t *sample = samples + order;
    for (int done = each; done <= count; done += each) {
        int32_t *end = samples + done;
        int low = take(bits, 4 + method);
        if (low == escape)
            for (int width = take(bits, 5); sample < end; sample++)
                *sample = restored(predictor, order, sample, order ? sample[-1] : 0,
                                   take_signed(bits, width));
        /* The orders that encoders choose each get a loop that is unrolled. */
#define UNROLLED(n) else if (order == n) read_rice(bits, predictor, n, low, sample, end);
        UNROLLED(1) UNROLLED(2) UNROLLED(3) UNROLLED(4) UNROLLED(5) UNROLLED(6)
        UNROLLED(7) UNROLLED(8) UNROLLED(9) UNROLLED(10) UNROLLED(11) UNROLLED(12)
        else
            read_rice(bits, predictor, order, low, sample, end);
        sample = end;
    }
    return true;
}

#ifdef __x86_64__
__attribute__((target("bmi,bmi2,lzcnt,movbe")))
static bool read_with_bmi(Bits *bits, const Predictor *predictor, int count, int32_t *samples)
{
    return read_partitions(bits, predictor, count, samples);
}
#endif

static bool read_predicted(Bits *bits, const Predictor *predictor, int count, int32_t *samples)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("bmi2") && __builtin_cpu_supports("avx2")) /* They imply the rest. */
        return read_with_bmi(bits, predictor, count, samples);
#endif
    return read_partitions(bits, predictor, count, samples);
}

static bool read_samples(Bits *bits, int kind, int width, int count, int32_t *samples)
{
    bool is_constant = kind == 0, is_verbatim = kind == 1, is_fixed = kind >= 8 && kind <= 12;
    if (!(is_constant || is_verbatim || is_fixed || kind >= 32))
        return false;
    int stated = is_constant ? 1 : is_verbatim ? count : is_fixed ? kind - 8 : kind - 31;
    if (stated > count)
        return false;
    for (int n = 0; n < stated; n++)
        samples[n] = take_signed(bits, width);
    for (int n = 1; is_constant && n < count; n++)
        samples[n] = samples[0];
    if (is_constant || is_verbatim)
        return true;

    Predictor predictor = {.order = stated};
    int precision = is_fixed ? 0 : take(bits, 4) + 1;
    predictor.shift = is_fixed ? 0 : take_signed(bits, 5);
    if (precision == 16 || predictor.shift < 0)
        return false;
    for (int n = 0; n < stated; n++)
        predictor.weights[n] = is_fixed ? FIXED_WEIGHTS[stated][n] : take_signed(bits, precision);
    return read_predicted(bits, &predictor, count, samples);
}

bool read_subframe(Bits *bits, int width, int count, int32_t *samples)
{
    int kind = take(bits, 7);
    uint32_t wasted = take(bits, 1) ? take_unary(bits) + 1 : 0; /* Low bits that are always 0. */
    if (kind >= 64 || wasted >= (uint32_t)width ||
        !read_samples(bits, kind, width - (int)wasted, count, samples))
        return false;
    for (int n = 0; wasted && n < count; n++)
        samples[n] = (int32_t)((uint32_t)samples[n] << wasted);
    return !is_overrun(bits);
}
