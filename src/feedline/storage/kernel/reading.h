/* Many ranges of a file on a disk. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

/* An outcome is 0, an errno, or one of these. */
enum { CHANGED = -1, TOO_LARGE = -2 };
enum { SCRATCH_BYTES = 64 * 1024 };

typedef struct {
    int64_t start, stop;
    char *bytes;
} Range;

typedef struct {
    const char *bytes;
    int64_t size;
} Mapping;

typedef struct {
    const char *name;
    int64_t size;
    uint64_t written, changed; /* Nanoseconds, which may wrap. */
    const Mapping *mapping;    /* If it has one, SIGBUS must be guarded against. */
    const Range *first, *end;
} File;

int read_file(const File *file, char *scratch);

/* NULL if the file cannot be mapped, or is no longer that version. */
const char *map_file(const File *file);
