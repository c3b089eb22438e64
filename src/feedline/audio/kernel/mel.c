/* Each lane of a vector holds another frame, so the code reads as if it were for one. */
#include "mel.h"

#include <stdlib.h>

#ifdef __clang__
#pragma clang fp contract(off) /* GCC fuses no product and sum under -std=c11 anyway. */
#endif

#define INLINE static inline __attribute__((always_inline))

enum { LANES = 8 };
typedef float Floats __attribute__((vector_size(4 * LANES)));

typedef struct {
    Floats re, im;
} Complex;

typedef struct {
    size_t start, stop; /* The bins of a filter that are not 0. */
} Span;

INLINE Complex plus(const Complex *a, const Complex *b)
{
    return (Complex){a->re + b->re, a->im + b->im};
}

INLINE Complex minus(const Complex *a, const Complex *b)
{
    return (Complex){a->re - b->re, a->im - b->im};
}

INLINE Complex turned(const Complex *a, const float *turns, size_t n)
{
    float cos = turns[2 * n], sin = turns[2 * n + 1];
    return (Complex){a->re * cos - a->im * sin, a->re * sin + a->im * cos};
}

/* One pass of Stockham's FFT: `stride` transforms of 4 * `count` points each become four. */
INLINE void pass_of_4(const float *turns, size_t count, size_t stride, const Complex *in, Complex *out)
{
    size_t gap = count * stride;
    for (size_t n = 0; n < count; n++)
        for (size_t s = 0; s < stride; s++) {
            const Complex *x = in + n * stride + s;
            Complex a = plus(x, x + 2 * gap), b = minus(x, x + 2 * gap);
            Complex c = plus(x + gap, x + 3 * gap), d = minus(x + gap, x + 3 * gap);
            d = (Complex){d.im, -d.re};
            Complex first = plus(&b, &d), second = minus(&a, &c), third = minus(&b, &d);
            Complex *y = out + 4 * n * stride + s;
            y[0] = plus(&a, &c);
            y[stride] = turned(&first, turns, 2 * n * stride);
            y[2 * stride] = turned(&second, turns, 4 * n * stride);
            y[3 * stride] = turned(&third, turns, 6 * n * stride);
        }
}

/* The same for any other factor, such as the fives in Whisper's 400. */
INLINE void pass_of(size_t radix, const float *turns, size_t count, size_t stride, const Complex *in,
                    Complex *out)
{
    size_t gap = count * stride;
    for (size_t n = 0; n < count; n++)
        for (size_t k = 0; k < radix; k++)
            for (size_t s = 0; s < stride; s++) {
                const Complex *x = in + n * stride + s;
                Complex sum = x[0];
                for (size_t j = 1, turn = 0; j < radix; j++) {
                    turn += turn + k < radix ? k : k - radix;
                    Complex term = turned(x + j * gap, turns, 2 * turn * gap);
                    sum = plus(&sum, &term);
                }
                out[(radix * n + k) * stride + s] = turned(&sum, turns, 2 * k * n * stride);
            }
}

/* The real samples are taken in pairs for complex ones, which halves the transform. The powers of
 * the bins are left in one of the two arrays. */
INLINE const Floats *powers(const Bank *bank, Complex *in, Complex *out)
{
    size_t half = bank->fft / 2;
    for (size_t count = half, stride = 1; count > 1;) {
        size_t radix = count % 4 ? 2 : 4;
        while (count % radix)
            radix++;
        count /= radix;
        if (radix == 4)
            pass_of_4(bank->turns, count, stride, in, out);
        else
            pass_of(radix, bank->turns, count, stride, in, out);
        Complex *used = in;
        in = out, out = used, stride *= radix;
    }
    Floats *power = (Floats *)out;
    for (size_t bin = 0; bin <= half; bin++) {
        const Complex *a = in + (bin < half ? bin : 0), *b = in + (bin ? half - bin : 0);
        Complex even = {a->re + b->re, a->im - b->im}, odd = {a->im + b->im, b->re - a->re};
        odd = turned(&odd, bank->turns, bin);
        Complex twice = plus(&even, &odd);
        power[bin] = (twice.re * twice.re + twice.im * twice.im) * 0.25f;
    }
    return power;
}

/* Lanes beyond the `used` ones repeat the first. */
INLINE void load_frames(const Bank *bank, const float *samples, size_t used, Floats *frame)
{
    size_t starts[LANES];
    for (size_t lane = 0; lane < LANES; lane++)
        starts[lane] = lane < used ? lane * bank->hop : 0;
    Floats mean = {0};
    for (size_t n = 0; n < bank->width; n++) {
        const float *at = samples + n;
        frame[n] = (Floats){at[starts[0]], at[starts[1]], at[starts[2]], at[starts[3]],
                            at[starts[4]], at[starts[5]], at[starts[6]], at[starts[7]]};
        mean += frame[n];
    }
    mean = bank->removes_mean ? mean / (float)bank->width : (Floats){0};
    Floats before = frame[0] - mean;
    for (size_t n = 0; n < bank->width; n++) {
        Floats sample = frame[n] - mean;
        frame[n] = (sample - before * bank->preemphasis) * bank->window[n];
        before = sample;
    }
    for (size_t n = bank->width; n < bank->fft; n++)
        frame[n] = (Floats){0};
}

/* Of a number above 0, to about 1e-7: its exponent, and the series of artanh for the rest. */
INLINE float logarithm(float value, float floor)
{
    union {
        float number;
        int32_t bits;
    } x = {value}, least = {floor};
    x.bits = x.bits > least.bits ? x.bits : least.bits;
    int32_t exponent = (x.bits - 0x3f3504f3) >> 23; /* Leaves from the root of 1/2 to that of 2. */
    x.bits -= exponent * (1 << 23);
    float t = (x.number - 1) / (x.number + 1), u = t * t;
    return t * (2 + u * (2 / 3.f + u * (2 / 5.f + u * (2 / 7.f)))) + (float)exponent * 0.69314718f;
}

INLINE void transform(const Bank *bank, const Span *spans, Complex *room, const float *samples,
                      size_t frames, float *out)
{
    size_t bins = bank->fft / 2 + 1;
    for (size_t first = 0; first < frames; first += LANES) {
        size_t used = frames - first < LANES ? frames - first : LANES;
        load_frames(bank, samples + first * bank->hop, used, (Floats *)room);
        const Floats *power = powers(bank, room, room + bins);
        for (size_t mel = 0; mel < bank->mels; mel++) {
            Floats sum = {0};
            for (size_t bin = spans[mel].start; bin < spans[mel].stop; bin++)
                sum += power[bin] * bank->filters[mel * bins + bin];
            for (size_t lane = 0; lane < used; lane++)
                out[(first + lane) * bank->mels + mel] = sum[lane];
        }
    }
    float floor = bank->floor;
    for (size_t n = 0; n < frames * bank->mels; n++)
        out[n] = logarithm(out[n], floor);
}

#ifdef __x86_64__
__attribute__((target("avx2")))
static void transform_with_avx2(const Bank *bank, const Span *spans, Complex *room,
                                const float *samples, size_t frames, float *out)
{
    transform(bank, spans, room, samples, frames, out);
}
#endif

static Span span_of(const float *filter, size_t bins)
{
    Span span = {0, bins};
    while (span.start < span.stop && filter[span.start] == 0)
        span.start++;
    while (span.start < span.stop && filter[span.stop - 1] == 0)
        span.stop--;
    return span;
}

bool log_mel(const Bank *bank, const float *samples, size_t frames, float *out)
{
    size_t bins = bank->fft / 2 + 1;
    Complex *room = aligned_alloc(sizeof(Complex), 2 * bins * sizeof(Complex));
    Span *spans = malloc(bank->mels * sizeof(Span));
    bool has_memory = room && spans;
    if (has_memory) {
        for (size_t mel = 0; mel < bank->mels; mel++)
            spans[mel] = span_of(bank->filters + mel * bins, bins);
#ifdef __x86_64__
        if (__builtin_cpu_supports("avx2"))
            transform_with_avx2(bank, spans, room, samples, frames, out);
        else
#endif
            transform(bank, spans, room, samples, frames, out);
    }
    free(room);
    free(spans);
    return has_memory;
}
