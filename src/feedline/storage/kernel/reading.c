#define _DEFAULT_SOURCE
#include "reading.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "guard.h"

/* Ranges are merged across a gap that costs less to read than another call does. */
enum { MAX_GAP = 2 * 1024, MAX_READ = 1 << 30 };
enum { MAX_MAPPED_ROW = 8 * 1024 };

static int read_exactly(int descriptor, char *bytes, int64_t start, int64_t stop)
{
    while (start < stop) {
        size_t size = (size_t)(stop - start < MAX_READ ? stop - start : MAX_READ);
        ssize_t count = pread(descriptor, bytes, size, start);
        if (count < 0 && errno == EINTR)
            continue;
        if (count <= 0)
            return count ? errno : CHANGED;
        bytes += count;
        start += count;
    }
    return 0;
}

static bool is_near(int64_t start, int64_t stop, const Range *next)
{
    return next->start >= start && next->start - stop <= MAX_GAP;
}

static int read_ranges(int descriptor, const Range *range, const Range *end, char *scratch)
{
    while (range < end) {
        int64_t start = range->start, stop = range->stop;
        const Range *next = range + 1;
        for (; next < end && is_near(start, stop, next); next++) {
            int64_t further = next->stop > stop ? next->stop : stop;
            if (further - start > SCRATCH_BYTES)
                break;
            stop = further;
        }
        bool is_merged = next > range + 1;
        int outcome = read_exactly(descriptor, is_merged ? scratch : range->bytes, start, stop);
        if (outcome)
            return outcome;
        for (; is_merged && range < next; range++)
            memcpy(range->bytes, scratch + (range->start - start),
                   (size_t)(range->stop - range->start));
        range = next;
    }
    return 0;
}

static uint64_t nanoseconds(struct timespec time)
{
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static bool is_version(const struct stat *status, const File *file)
{
    return status->st_size == file->size && nanoseconds(status->st_mtim) == file->written &&
           nanoseconds(status->st_ctim) == file->changed;
}

static int check_version(int descriptor, const File *file)
{
    struct stat status;
    return fstat(descriptor, &status) < 0 ? errno : is_version(&status, file) ? 0 : CHANGED;
}

static int open_file(const File *file)
{
    int descriptor;
    do
        descriptor = open(file->name, O_RDONLY | O_CLOEXEC);
    while (descriptor < 0 && errno == EINTR);
    return descriptor;
}

/* A mapping is read from the disk a page at a time, so ranges in a row are better read by calls:
 * a whole block's, or each of a rank's slices. */
static bool is_scattered(const Range *first, const Range *end)
{
    int64_t rows = 0, bytes = 0;
    for (const Range *range = first; range < end; range++) {
        rows += range == first || !is_near(range[-1].start, range[-1].stop, range);
        bytes += range->stop - range->start;
    }
    return (rows > 1 || end - first == 1) && bytes / rows <= MAX_MAPPED_ROW;
}

static bool copy_mapped(const File *file)
{
    struct stat status;
    if (!file->mapping || !is_scattered(file->first, file->end))
        return false;
    return copy_guarded(file->mapping, file->first, file->end) && stat(file->name, &status) == 0 &&
           is_version(&status, file);
}

/* The version is checked last, so that it vouches for every byte that was read. */
int read_file(const File *file, char *scratch)
{
    if (copy_mapped(file)) /* If that fails, reading says why. */
        return 0;
    int descriptor = open_file(file);
    if (descriptor < 0)
        return errno;
    int outcome = read_ranges(descriptor, file->first, file->end, scratch);
    outcome = outcome ? outcome : check_version(descriptor, file);
    close(descriptor);
    return outcome;
}

const char *map_file(const File *file)
{
    void *bytes = MAP_FAILED;
    int descriptor = open_file(file);
    if (descriptor < 0)
        return NULL;
    if (check_version(descriptor, file) == 0)
        bytes = mmap(NULL, (size_t)file->size, PROT_READ, MAP_SHARED, descriptor, 0);
    close(descriptor);
    if (bytes == MAP_FAILED)
        return NULL;
    madvise(bytes, (size_t)file->size, MADV_RANDOM); /* Or each range would read far around it. */
    return bytes;
}
