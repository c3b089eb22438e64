/* Runs the kernel without Python, under sanitizers or an emulator.
 *
 * Its argument is "splice", "decode" or a path, which "retouch" or "warp" may follow. It reads jobs
 * from standard input, and writes their results.
 *
 * Buffers have their exact size, so any overrun is seen.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "decode.h"
#include "resample.h"
#include "seek.h"
#include "splice.h"

static void hand_over(Bytes bytes)
{
    if (bytes.start)
        fwrite(bytes.start, 1, bytes.size, stdout);
    free(bytes.start);
}

static void splice(const Baseline *jpeg, const uint8_t *table, size_t table_size, Box box)
{
    hand_over(seek_table_make(jpeg));
    hand_over(splice_box(jpeg, table, table_size, box));
}

/* At each pitch: with the table, and then without. */
static void decode(const Baseline *jpeg, const uint8_t *table, size_t table_size, Box full)
{
    for (int pitch = 1; pitch <= 8; pitch *= 2) {
        Box box = {full.top / pitch, full.left / pitch, (full.height + pitch - 1) / pitch,
                   (full.width + pitch - 1) / pitch};
        size_t size = (size_t)box.height * box.width * jpeg->channels;
        Bytes out = {malloc(size), size};
        uint8_t *made = malloc(seek_table_size(jpeg));
        for (int i = 0; i < 2; i++)
            if (decode_box(jpeg, i ? NULL : table, table_size, box, pitch, out, made))
                fwrite(out.start, 1, size, stdout);
        free(out.start);
        free(made);
    }
}

/* A job is six int64 (a box, two sizes), a file and a table. */
static int crop_all(void crop(const Baseline *, const uint8_t *, size_t, Box))
{
    int64_t n[6];
    while (fread(n, sizeof n, 1, stdin) == 1) {
        size_t size = n[4], table_size = n[5];
        uint8_t *file = malloc(size), *table = malloc(table_size);
        if (fread(file, 1, size, stdin) != size || fread(table, 1, table_size, stdin) != table_size)
            return 1;
        if (outline_of(file, size).scan > size)
            return 1;
        Baseline *jpeg = baseline_open(file, size);
        if (jpeg)
            crop(jpeg, table, table_size, (Box){n[0], n[1], n[2], n[3]});
        baseline_close(jpeg);
        free(file);
        free(table);
    }
    return 0;
}

/* A job is fifteen int64 (the two axes, channels, filter, flip) and the source. */
static int resample_all(const Path *path)
{
    int64_t n[15];
    while (fread(n, sizeof n, 1, stdin) == 1) {
        Job job = {.y = {n[0], n[1], n[2], n[3], n[4], n[5]},
                   .x = {n[6], n[7], n[8], n[9], n[10], n[11]},
                   .channels = (int)n[12], .filter = (Filter)n[13], .flip = n[14]};
        Span ys = axis_reach(job.y, job.filter), xs = axis_reach(job.x, job.filter);
        job.source_stride = (xs.stop - xs.start) * job.channels;
        job.target_stride = job.x.count * job.channels;
        size_t source_size = (ys.stop - ys.start) * job.source_stride;
        size_t target_size = job.y.count * job.target_stride;
        uint8_t *source = malloc(source_size);
        job.source = source;
        job.target = malloc(target_size);
        if (fread(source, source_size, 1, stdin) != 1 || !resample(&job, path))
            return 1;
        fwrite(job.target, target_size, 1, stdout);
        free(source);
        free(job.target);
    }
    return 0;
}

static void *read_exactly(size_t size)
{
    void *bytes = malloc(size ? size : 1);
    if (fread(bytes, 1, size, stdin) != size)
        exit(1);
    return bytes;
}

/* A job is seven int64 (the shape, depth, planar, two sizes), the source, edits and levels. */
static int retouch_all(const Path *path)
{
    int64_t n[7];
    while (fread(n, sizeof n, 1, stdin) == 1) {
        size_t size = n[0] * n[1] * n[2];
        void *source = read_exactly(size), *edits = read_exactly(n[5]), *levels = read_exactly(n[6]);
        Retouch job = {source, malloc(size * n[3]), n[0], n[1], n[1] * n[2],
                       n[1] * n[3] * (n[4] ? 1 : n[2]), n[4] * n[0] * n[1] * n[3], (int)n[2],
                       (int)n[3], levels, edits, n[5] / 4, NULL};
        job.seconds = calloc(count_edits(edits, job.length) + 1, sizeof(double));
        if (!path->retouch(&job))
            return 1;
        hand_over((Bytes){job.target, size * n[3]});
        free(source), free(edits), free(levels), free(job.seconds);
    }
    return 0;
}

/* A job is twelve int64 (two sizes, channels, radius, the map), the source, the fill, and rows and
 * columns to pick. */
static int warp_all(const Path *path)
{
    int64_t n[12];
    while (fread(n, sizeof n, 1, stdin) == 1) {
        size_t size = n[2] * n[3] * n[4];
        uint8_t *source = read_exactly(n[0] * n[1] * n[4]), *fill = read_exactly(n[4]);
        int64_t *rows = read_exactly(8 * n[2]), *columns = read_exactly(8 * n[3]);
        Warp job = {{source, n[0], n[1], n[1] * n[4]}, {malloc(size), n[2], n[3], n[3] * n[4]},
                    n[4], (int)n[5], {n[6], n[7], n[8]}, {n[9], n[10], n[11]}, fill};
        if (!path->warp(&job))
            return 1;
        fwrite(job.target.pixels, 1, size, stdout);
        pick_pixels(job.source, job.target, job.channels, rows, columns);
        hand_over((Bytes){job.target.pixels, size});
        free(source), free(fill), free(rows), free(columns);
    }
    return 0;
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "splice") == 0)
        return crop_all(splice);
    if (argc == 2 && strcmp(argv[1], "decode") == 0)
        return crop_all(decode);
    for (const Path *path = usable_paths(); argc >= 2 && path->name; path++)
        if (strcmp(path->name, argv[1]) == 0)
            return (argc == 2 ? resample_all : *argv[2] == 'r' ? retouch_all : warp_all)(path);
    return 2;
}
