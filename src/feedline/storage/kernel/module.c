/* Many ranges of files on a disk, in one call. _kernel.pyi describes it.
 *
 * It reads and never maps: a mapped file that shrinks would end the process with SIGBUS.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

/* Ranges are merged across a gap that costs less to read than another call does. */
enum { MAX_GAP = 2 * 1024, MAX_MERGED = 64 * 1024, MAX_READ = 1 << 30 };

/* An outcome is 0, an errno, or this. */
enum { CHANGED = -1 };

typedef struct {
    int64_t start, stop;
    char *bytes;
} Range;

typedef struct {
    PyObject *path; /* As bytes. NULL if the caller has opened it, and vouches for it. */
    const char *name;
    int descriptor;
    int64_t size;
    uint64_t written, changed; /* Nanoseconds, which may wrap. */
    Range *first, *end;
} File;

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

static int read_ranges(int descriptor, const Range *range, const Range *end, char *scratch)
{
    while (range < end) {
        int64_t start = range->start, stop = range->stop;
        const Range *next = range + 1;
        for (; next < end && next->start >= start && next->start - stop <= MAX_GAP; next++) {
            int64_t further = next->stop > stop ? next->stop : stop;
            if (further - start > MAX_MERGED)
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

static int check_version(int descriptor, const File *file)
{
    struct stat status;
    if (fstat(descriptor, &status) < 0)
        return errno;
    bool is_same = status.st_size == file->size && nanoseconds(status.st_mtim) == file->written &&
                   nanoseconds(status.st_ctim) == file->changed;
    return is_same ? 0 : CHANGED;
}

/* The version is checked last, so that it vouches for every byte that was read. */
static int read_file(const File *file, char *scratch)
{
    if (!file->path)
        return read_ranges(file->descriptor, file->first, file->end, scratch);
    int descriptor;
    do
        descriptor = open(file->name, O_RDONLY | O_CLOEXEC);
    while (descriptor < 0 && errno == EINTR);
    if (descriptor < 0)
        return errno;
    int outcome = read_ranges(descriptor, file->first, file->end, scratch);
    outcome = outcome ? outcome : check_version(descriptor, file);
    close(descriptor);
    return outcome;
}

/* A number of any length, modulo 2^64. Returns what follows the space after it. */
static const char *parse_date(const char *text, uint64_t *date)
{
    bool is_negative = *text == '-';
    uint64_t number = 0;
    for (text += is_negative; *text >= '0' && *text <= '9'; text++)
        number = number * 10 + (uint64_t)(*text - '0');
    *date = is_negative ? -number : number;
    return text + (*text == ' ');
}

static bool parse_file(PyObject *object, File *file)
{
    if (!PyTuple_Check(object))
        return PyArg_Parse(object, "i", &file->descriptor);
    PyObject *path;
    long long size;
    const char *version;
    if (!PyArg_ParseTuple(object, "OLs", &path, &size, &version) ||
        !PyUnicode_FSConverter(path, &file->path))
        return false;
    file->name = PyBytes_AsString(file->path);
    file->size = size;
    parse_date(parse_date(version, &file->written), &file->changed);
    return true;
}

typedef struct {
    const char *bytes;
    Py_ssize_t size;
} Numbers;

static int64_t number_at(Numbers numbers, Py_ssize_t place)
{
    int64_t number;
    memcpy(&number, numbers.bytes + place * 8, 8);
    return number;
}

static bool refuse(const char *reason)
{
    PyErr_SetString(PyExc_ValueError, reason);
    return false;
}

static bool deal_ranges(PyObject *objects, Numbers counts, File *files, Range *range, Range *end)
{
    for (Py_ssize_t n = 0; n < PyTuple_Size(objects); n++) {
        int64_t count = number_at(counts, n);
        if (count < 0 || count > end - range)
            return refuse("the counts are more than the ranges");
        files[n].first = range;
        files[n].end = range += count;
        if (!parse_file(PyTuple_GetItem(objects, n), &files[n]))
            return false;
    }
    return range == end || refuse("the counts are fewer than the ranges");
}

/* No one else sees these bytes objects until they are filled. */
static bool make_chunks(PyObject *chunks, Numbers offsets, Numbers sizes, Range *ranges)
{
    for (Py_ssize_t n = 0, count = PyList_Size(chunks); n < count; n++) {
        int64_t offset = number_at(offsets, n), size = number_at(sizes, n);
        if (offset < 0 || size < 0 || size > PY_SSIZE_T_MAX - offset)
            return refuse("a range lies outside every file");
        PyObject *chunk = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
        if (!chunk || PyList_SetItem(chunks, n, chunk) < 0)
            return false;
        ranges[n] = (Range){offset, offset + size, PyBytes_AsString(chunk)};
    }
    return true;
}

static PyObject *fill(PyObject *chunks, const File *files, Py_ssize_t count, char *scratch)
{
    Py_ssize_t done = 0;
    int outcome = 0;
    PyThreadState *thread = PyEval_SaveThread();
    while (done < count && !(outcome = read_file(&files[done], scratch)))
        done++;
    PyEval_RestoreThread(thread);
    return outcome ? Py_BuildValue("ni", done, outcome) : Py_NewRef(chunks);
}

static PyObject *py_read(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *objects, *result = NULL;
    Numbers counts, offsets, sizes;
    if (!PyArg_ParseTuple(args, "O!y#y#y#", &PyTuple_Type, &objects, &counts.bytes, &counts.size,
                          &offsets.bytes, &offsets.size, &sizes.bytes, &sizes.size))
        return NULL;
    Py_ssize_t file_count = PyTuple_Size(objects), range_count = offsets.size / 8;
    if (counts.size != 8 * file_count || sizes.size != offsets.size) {
        refuse("each file needs a count, and each offset a size");
        return NULL;
    }
    PyObject *chunks = PyList_New(range_count);
    File *files = PyMem_Calloc((size_t)file_count, sizeof *files);
    Range *ranges = PyMem_Calloc((size_t)range_count, sizeof *ranges);
    char *scratch = PyMem_Malloc(MAX_MERGED);
    if (!chunks || !files || !ranges || !scratch)
        PyErr_NoMemory();
    else if (deal_ranges(objects, counts, files, ranges, ranges + range_count) &&
             make_chunks(chunks, offsets, sizes, ranges))
        result = fill(chunks, files, file_count, scratch);
    for (Py_ssize_t n = 0; files && n < file_count; n++)
        Py_XDECREF(files[n].path);
    Py_XDECREF(chunks);
    PyMem_Free(files);
    PyMem_Free(ranges);
    PyMem_Free(scratch);
    return result;
}

static PyMethodDef METHODS[] = {
    {"read", py_read, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef MODULE = {
    PyModuleDef_HEAD_INIT,
    .m_name = "feedline.storage._kernel",
    .m_methods = METHODS,
};

PyMODINIT_FUNC PyInit__kernel(void)
{
    PyObject *module = PyModule_Create(&MODULE);
    if (module && PyModule_AddIntConstant(module, "CHANGED", CHANGED) < 0)
        Py_CLEAR(module);
    return module;
}
