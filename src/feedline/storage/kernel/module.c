/* The kernel as a Python module: arguments are checked here. _kernel.pyi describes the calls. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>
#include <sys/mman.h>

#include "guard.h"
#include "mapped.h"
#include "reading.h"
#include "whole.h"

/* For the whole process: well within the system's limit, and 128 MB of page tables at the most. */
static const int64_t MAX_MAPPINGS = 8192, MAX_MAPPED_BYTES = (int64_t)1 << 36;
static const char MAPPING[] = "feedline mapping";

static int64_t mappings, mapped_bytes;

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

/* The file's name lives in `*path`, which the caller releases. */
static bool parse_file(PyObject *object, File *file, PyObject **path)
{
    PyObject *text;
    long long size;
    const char *version;
    if (!PyArg_Parse(object, "(OLs)", &text, &size, &version) ||
        !PyUnicode_FSConverter(text, path))
        return false;
    file->name = PyBytes_AsString(*path);
    file->size = size;
    parse_date(parse_date(version, &file->written), &file->changed);
    return true;
}

static void unmap(Mapping *mapping)
{
    if (mapping->bytes)
        munmap((void *)mapping->bytes, (size_t)mapping->size);
    mappings--;
    mapped_bytes -= mapping->size;
    PyMem_Free(mapping);
}

static void release(PyObject *capsule)
{
    unmap(PyCapsule_GetPointer(capsule, MAPPING));
}

static PyObject *mapped(const File *file)
{
    if (file->size <= 0 || mappings >= MAX_MAPPINGS ||
        file->size > MAX_MAPPED_BYTES - mapped_bytes)
        Py_RETURN_NONE;
    Mapping *mapping = PyMem_Malloc(sizeof *mapping);
    if (!mapping)
        return PyErr_NoMemory();
    mappings++;
    mapped_bytes += file->size;
    PyThreadState *thread = PyEval_SaveThread();
    *mapping = (Mapping){map_file(file), file->size};
    PyEval_RestoreThread(thread);
    PyObject *result =
        mapping->bytes ? PyCapsule_New(mapping, MAPPING, release) : Py_NewRef(Py_None);
    if (!result || result == Py_None)
        unmap(mapping);
    return result;
}

static PyObject *py_map(PyObject *Py_UNUSED(module), PyObject *object)
{
    File file = {0};
    PyObject *path = NULL;
    PyObject *result = parse_file(object, &file, &path) ? mapped(&file) : NULL;
    Py_XDECREF(path);
    return result;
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

static bool parse_files(PyObject *objects, PyObject *capsules, File *files, PyObject **paths)
{
    bool may_copy = can_guard();
    for (Py_ssize_t n = 0; n < PyTuple_Size(objects); n++) {
        PyObject *capsule = PyTuple_GetItem(capsules, n);
        if (!capsule || !parse_file(PyTuple_GetItem(objects, n), &files[n], &paths[n]))
            return false;
        if (may_copy && capsule != Py_None &&
            !(files[n].mapping = PyCapsule_GetPointer(capsule, MAPPING)))
            return false;
    }
    return true;
}

static bool deal_ranges(Numbers counts, File *files, const Range *range, const Range *end)
{
    for (Py_ssize_t n = 0; n < counts.size / 8; n++) {
        int64_t count = number_at(counts, n);
        if (count < 0 || count > end - range)
            return refuse("the counts are more than the ranges");
        files[n].first = range;
        files[n].end = range += count;
    }
    return range == end || refuse("the counts are fewer than the ranges");
}

static bool parse_ranges(Numbers offsets, Numbers sizes, Range *ranges)
{
    int64_t room = PY_SSIZE_T_MAX;
    for (Py_ssize_t n = 0; n < offsets.size / 8; n++) {
        int64_t offset = number_at(offsets, n), size = number_at(sizes, n);
        if (offset < 0 || size < 0 || size > INT64_MAX - offset || (room -= size) < 0)
            return refuse("a range lies outside every file");
        ranges[n] = (Range){offset, offset + size, NULL};
    }
    return true;
}

/* These two give the ranges their room. No one else sees it until it is filled. */
static PyObject *make_chunks(Range *ranges, Py_ssize_t count)
{
    PyObject *chunks = PyList_New(count);
    for (Py_ssize_t n = 0; chunks && n < count; n++) {
        PyObject *chunk = PyBytes_FromStringAndSize(NULL, ranges[n].stop - ranges[n].start);
        if (chunk && PyList_SetItem(chunks, n, chunk) == 0)
            ranges[n].bytes = PyBytes_AsString(chunk);
        else
            Py_CLEAR(chunks);
    }
    return chunks;
}

static PyObject *make_joined(Range *ranges, Py_ssize_t count)
{
    int64_t total = 0;
    for (Py_ssize_t n = 0; n < count; n++)
        total += ranges[n].stop - ranges[n].start;
    PyObject *joined = PyBytes_FromStringAndSize(NULL, total);
    char *bytes = joined ? PyBytes_AsString(joined) : NULL;
    for (Py_ssize_t n = 0; joined && n < count; n++) {
        ranges[n].bytes = bytes;
        bytes += ranges[n].stop - ranges[n].start;
    }
    return joined;
}

static PyObject *fill(PyObject *chunks, const File *files, Py_ssize_t count, char *scratch)
{
    Py_ssize_t done = 0;
    int outcome = 0;
    bool is_mapped = false;
    for (Py_ssize_t n = 0; n < count; n++)
        is_mapped = is_mapped || files[n].mapping;
    if (is_mapped)
        begin_guard();
    PyThreadState *thread = PyEval_SaveThread();
    while (done < count && !(outcome = read_file(&files[done], scratch)))
        done++;
    PyEval_RestoreThread(thread);
    if (is_mapped)
        end_guard();
    return outcome ? Py_BuildValue("ni", done, outcome) : Py_NewRef(chunks);
}

static PyObject *py_read(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *objects, *capsules, *chunks = NULL, *result = NULL;
    Numbers counts, offsets, sizes;
    int joins;
    if (!PyArg_ParseTuple(args, "O!O!y#y#y#p", &PyTuple_Type, &objects, &PyTuple_Type, &capsules,
                          &counts.bytes, &counts.size, &offsets.bytes, &offsets.size, &sizes.bytes,
                          &sizes.size, &joins))
        return NULL;
    Py_ssize_t file_count = PyTuple_Size(objects), range_count = offsets.size / 8;
    if (counts.size != 8 * file_count || sizes.size != offsets.size) {
        refuse("each file needs a count, and each offset a size");
        return NULL;
    }
    PyObject **paths = PyMem_Calloc((size_t)file_count, sizeof *paths);
    File *files = PyMem_Calloc((size_t)file_count, sizeof *files);
    Range *ranges = PyMem_Calloc((size_t)range_count, sizeof *ranges);
    char *scratch = PyMem_Malloc(SCRATCH_BYTES);
    if (!paths || !files || !ranges || !scratch)
        PyErr_NoMemory();
    else if (parse_files(objects, capsules, files, paths) &&
             deal_ranges(counts, files, ranges, ranges + range_count) &&
             parse_ranges(offsets, sizes, ranges))
        chunks = (joins ? make_joined : make_chunks)(ranges, range_count);
    if (chunks)
        result = fill(chunks, files, file_count, scratch);
    for (Py_ssize_t n = 0; paths && n < file_count; n++)
        Py_XDECREF(paths[n]);
    Py_XDECREF(chunks);
    PyMem_Free(paths);
    PyMem_Free(files);
    PyMem_Free(ranges);
    PyMem_Free(scratch);
    return result;
}

static PyMethodDef METHODS[] = {
    {"map", py_map, METH_O, NULL},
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
    if (module && (PyModule_AddIntConstant(module, "CHANGED", CHANGED) < 0 || add_mapped(module) ||
                   add_whole(module)))
        Py_CLEAR(module);
    return module;
}
