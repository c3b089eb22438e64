/* Runs the kernel without Python, under sanitizers or an emulator.
 *
 * Reads jobs from standard input: fifteen int64 (the two axes, channels, filter, flip), then the
 * source. Writes each target. Buffers have their exact size, so any overrun is seen.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "resample.h"

int main(int argc, char **argv)
{
    const Path *path = usable_paths();
    while (argc == 2 && path->name && strcmp(path->name, argv[1]) != 0)
        path++;
    if (argc != 2 || !path->name)
        return 2;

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
