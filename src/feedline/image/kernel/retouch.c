/* The pixels are split into planes once, edited there, and written once in their final form. */
#include <stdlib.h>
#include <time.h>

#include "paths.h"
#include "planes.h"

#ifdef HAVE_AVX2
#include <immintrin.h>
#endif

enum { BAND = 16384 }; /* Without edits, this many pixels at a time stay in the cache. */

static bool is_blur(const int32_t *numbers, ptrdiff_t count)
{
    if (numbers[0] < 0 || numbers[0] > MAX_RADIUS)
        return false;
    ptrdiff_t radius_across = count - numbers[0] - 3;
    return 0 <= radius_across && radius_across <= MAX_RADIUS;
}

static bool is_valid(int32_t kind, const int32_t *numbers, ptrdiff_t count)
{
    if (kind == BLUR)
        return is_blur(numbers, count);
    int32_t top = kind < HUE ? MAX_FACTOR << 16 : kind == HUE ? 65535 : kind == POSTERIZE ? 8 : 256;
    return 0 <= kind && kind < BLUR && count == 1 && 0 <= numbers[0] && numbers[0] <= top;
}

ptrdiff_t count_edits(const int32_t *edits, ptrdiff_t length)
{
    ptrdiff_t count = 0;
    for (ptrdiff_t at = 0; at < length; at += 2 + edits[at + 1], count++)
        if (length - at < 3 || edits[at + 1] < 1 || edits[at + 1] > length - at - 2 ||
            !is_valid(edits[at], edits + at + 2, edits[at + 1]))
            return -1;
    return count;
}

static inline void edit_plane(uint8_t *plane, const Planes *image, Kind kind, int32_t amount)
{
    ptrdiff_t size = image->size;
    if (kind == SHARPNESS)
        sharpen(plane, image->spare, image->height, image->width, factor_of(amount));
    else if (kind == AUTOCONTRAST)
        stretch(plane, size);
    else if (kind == EQUALIZE)
        equalize(plane, size);
    else if (kind == POSTERIZE)
        for (ptrdiff_t i = 0; i < size; i++)
            plane[i] &= (uint8_t)(0xFF00 >> amount);
    else if (kind == LIFT)
        for (ptrdiff_t i = 0; i < size; i++)
            plane[i] = (uint8_t)least(plane[i] + (plane[i] < 128 ? (int16_t)amount : 0), 255);
    else if (kind == SOLARIZE && amount < 256)
        for (ptrdiff_t i = 0; i < size; i++)
            plane[i] ^= plane[i] < (uint8_t)amount ? 0 : 255;
}

static inline void edit(Planes *image, Kind kind, const int32_t *numbers, ptrdiff_t count)
{
    uint8_t **planes = image->planes;
    switch (kind) {
    case BRIGHTNESS:
    case CONTRAST:
        blend_with_level(image, kind == CONTRAST ? mean_grey(image) : 0, factor_of(numbers[0]));
        break;
    case SATURATION:
        if (image->colours == 3)
            saturate(planes[0], planes[1], planes[2], image->size, factor_of(numbers[0]));
        break;
    case HUE:
        if (image->colours == 3)
            turn_hue(planes[0], planes[1], planes[2], image->size, (uint16_t)numbers[0]);
        break;
    case BLUR:
        for (int c = 0; c < image->channels; c++)
            blur(image, planes[c], numbers, count);
        break;
    default:
        for (int c = 0; c < image->colours; c++)
            edit_plane(planes[c], image, kind, numbers[0]);
    }
}

/* Where a row of each plane starts. Planes that the image lacks repeat the first. */
#define ROWS(image, at)                                                                            \
    image->planes[0] + at, image->planes[1] + at, image->planes[2] + at, image->planes[3] + at

static inline void split(const uint8_t *restrict row, uint8_t *restrict r, uint8_t *restrict g,
                         uint8_t *restrict b, uint8_t *restrict a, ptrdiff_t width, int channels)
{
    if (channels == 1)
        memcpy(r, row, width);
    else if (channels == 3)
        for (ptrdiff_t x = 0; x < width; x++)
            r[x] = row[3 * x], g[x] = row[3 * x + 1], b[x] = row[3 * x + 2];
    else
        for (ptrdiff_t x = 0; x < width; x++)
            r[x] = row[4 * x], g[x] = row[4 * x + 1], b[x] = row[4 * x + 2], a[x] = row[4 * x + 3];
}

static inline void merge(uint8_t *restrict row, const uint8_t *r, const uint8_t *g,
                         const uint8_t *b, const uint8_t *a, ptrdiff_t width, int channels)
{
    if (channels == 3)
        for (ptrdiff_t x = 0; x < width; x++)
            row[3 * x] = r[x], row[3 * x + 1] = g[x], row[3 * x + 2] = b[x];
    else
        for (ptrdiff_t x = 0; x < width; x++)
            row[4 * x] = r[x], row[4 * x + 1] = g[x], row[4 * x + 2] = b[x], row[4 * x + 3] = a[x];
}

/* `width` pixels of `channels` each, of which the first is the channel `first`. A difference that
 * is then multiplied cannot be fused, so these floats are the same everywhere. */
static inline void convert(void *restrict out, const uint8_t *restrict in, ptrdiff_t width,
                           int channels, int first, const Retouch *job)
{
    if (job->depth == 2) {
        const uint16_t *tables = (const uint16_t *)job->levels + 256 * first;
        for (ptrdiff_t x = 0; x < width; x++)
            for (int c = 0; c < channels; c++)
                ((uint16_t *)out)[channels * x + c] = tables[256 * c + in[channels * x + c]];
        return;
    }
    float pairs[4][2];
    memcpy(pairs, (const float *)job->levels + 2 * first, channels * sizeof *pairs);
    for (ptrdiff_t x = 0; x < width; x++)
        for (int c = 0; c < channels; c++)
            ((float *)out)[channels * x + c] = (in[channels * x + c] - pairs[c][0]) * pairs[c][1];
}

/* Writes `count` normalised numbers of one channel. */
typedef void Normaliser(void *out, const uint8_t *in, ptrdiff_t count, int channel,
                        const Retouch *job);

static void portable_normalise(void *out, const uint8_t *in, ptrdiff_t count, int channel,
                               const Retouch *job)
{
    convert(out, in, count, 1, channel, job);
}

#ifdef HAVE_AVX2
/* A batch of floats is larger than any cache. Written around the cache, it need not be read first,
 * and it displaces nothing. Such stores are fast only for whole lines of 64 bytes. */
AVX2 WHOLE static void avx2_normalise(void *out, const uint8_t *in, ptrdiff_t count, int channel,
                                      const Retouch *job)
{
    if (job->depth != 4 || count < BAND / 4) {
        convert(out, in, count, 1, channel, job);
        return;
    }
    const float *pair = (const float *)job->levels + 2 * channel;
    __m256 centre = _mm256_set1_ps(pair[0]), scale = _mm256_set1_ps(pair[1]);
    ptrdiff_t first = -(uintptr_t)out % 64 / 4, last = count - (count - first) % 16;
    convert(out, in, first, 1, channel, job);
    for (ptrdiff_t i = first; i < last; i += 8) {
        __m256 levels = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(in + i)));
        _mm256_stream_ps((float *)out + i, _mm256_mul_ps(_mm256_sub_ps(levels, centre), scale));
    }
    convert((float *)out + last, in + last, count - last, 1, channel, job);
    _mm_sfence();
}
#endif

static inline void write_packed(const Retouch *job, const Planes *image, ptrdiff_t top)
{
    for (ptrdiff_t y = 0, width = job->width; y < image->height; y++) {
        uint8_t *out = job->target + (top + y) * job->target_stride;
        uint8_t *bytes = job->depth == 1 ? out : (uint8_t *)image->line;
        merge(bytes, ROWS(image, y * width), width, job->channels);
        if (job->depth > 1 && job->channels == 3)
            convert(out, bytes, width, 3, 0, job);
        else if (job->depth > 1)
            convert(out, bytes, width, 4, 0, job);
    }
}

static inline void write_planes(const Retouch *job, const Planes *image, ptrdiff_t top,
                                Normaliser *normalise)
{
    ptrdiff_t width = job->width;
    ptrdiff_t rows = job->target_stride == width * job->depth ? image->height : 1; /* At once. */
    for (int c = 0; c < job->channels; c++)
        for (ptrdiff_t y = 0; y < image->height; y += rows) {
            uint8_t *out = job->target + c * job->plane_stride + (top + y) * job->target_stride;
            if (job->depth == 1)
                memcpy(out, image->planes[c] + y * width, rows * width);
            else
                normalise(out, image->planes[c] + y * width, rows * width, c, job);
        }
}

static double now(void)
{
    struct timespec time;
    timespec_get(&time, TIME_UTC);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static inline void retouch_band(const Retouch *job, Planes *image, ptrdiff_t top,
                                Normaliser *normalise)
{
    for (ptrdiff_t y = 0; y < image->height; y++)
        split(job->source + (top + y) * job->source_stride, ROWS(image, y * job->width), job->width,
              job->channels);
    double *seconds = job->seconds;
    for (const int32_t *at = job->edits; at < job->edits + job->length; at += 2 + at[1]) {
        double start = now();
        edit(image, (Kind)at[0], at + 2, at[1]);
        *seconds++ = now() - start;
    }
    if (job->plane_stride || job->channels == 1)
        write_planes(job, image, top, normalise);
    else
        write_packed(job, image, top);
}

static inline bool retouch(const Retouch *job, Normaliser *normalise)
{
    ptrdiff_t width = job->width, rows = job->length ? job->height : BAND / width + 1;
    ptrdiff_t stride = (rows * width + 2 * RUN) / RUN * RUN;
    uint8_t *memory = malloc((job->channels + 2) * stride);
    Planes image = {.width = width, .channels = job->channels, .spare = memory};
    image.colours = job->channels == 1 ? 1 : 3;
    image.line = calloc(2 * (width + MAX_RADIUS + RUN), sizeof *image.line);
    bool has_memory = memory && image.line;
    for (int c = 0; has_memory && c < 4; c++)
        image.planes[c] = memory + (c < job->channels ? c + 2 : 2) * stride;
    for (ptrdiff_t top = 0; has_memory && top < job->height; top += rows) {
        image.height = rows < job->height - top ? rows : job->height - top;
        image.size = image.height * width;
        retouch_band(job, &image, top, normalise);
    }
    free(memory);
    free(image.line);
    return has_memory;
}

WHOLE bool portable_retouch(const Retouch *job) { return retouch(job, portable_normalise); }

#ifdef HAVE_AVX2
AVX2 WHOLE bool avx2_retouch(const Retouch *job) { return retouch(job, avx2_normalise); }
#endif
