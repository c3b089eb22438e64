/* The kernel as a Python module: arguments are checked here. _kernel.pyi describes the calls. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "csv.h"
#include "example.h"
#include "highway.h"
#include "picks.h"
#include "runs.h"
#include "slices.h"
#include "tar.h"
#include "tfrecord.h"

/* An entry, as offsets within the record in a row. */
typedef struct {
    int64_t row, start, stop;
} Place;

static PyObject *blame(Problem problem, int64_t row)
{
    if (problem == NO_MEMORY)
        return PyErr_NoMemory();
    PyObject *arguments = Py_BuildValue("sL", problem, (long long)row);
    if (arguments)
        PyErr_SetObject(PyExc_ValueError, arguments);
    Py_XDECREF(arguments);
    return NULL;
}

/* The records are a tuple of bytes, so nothing can change them while the GIL is released. */
static bool record_at(PyObject *records, int64_t row, Span *span)
{
    char *bytes;
    Py_ssize_t size;
    PyObject *record = PyTuple_GetItem(records, (Py_ssize_t)row);
    if (!record || PyBytes_AsStringAndSize(record, &bytes, &size) < 0)
        return false;
    *span = (Span){(uint8_t *)bytes, (uint8_t *)bytes + size};
    return true;
}

/* The places of a key so far, which the map keeps alive. */
static PyObject *places_of(PyObject *map, Span key, int64_t row)
{
    PyObject *name = PyUnicode_DecodeUTF8((const char *)key.at, (Py_ssize_t)span_size(key), NULL);
    if (!name) {
        if (!PyErr_ExceptionMatches(PyExc_UnicodeDecodeError))
            return NULL;
        PyErr_Clear();
        return blame("a key is not UTF-8", row);
    }
    PyObject *places = PyDict_GetItem(map, name);
    if (!places) {
        PyObject *fresh = PyByteArray_FromStringAndSize(NULL, 0);
        places = fresh && PyDict_SetItem(map, name, fresh) == 0 ? fresh : NULL;
        Py_XDECREF(fresh);
    }
    Py_DECREF(name);
    return places;
}

static bool add_place(PyObject *places, Place place)
{
    Py_ssize_t size = PyByteArray_Size(places), width = sizeof place;
    Place last = {.row = -1};
    if (size)
        memcpy(&last, PyByteArray_AsString(places) + size - width, sizeof last);
    /* The last entry with a key wins. */
    if (last.row != place.row && PyByteArray_Resize(places, size += width) < 0)
        return false;
    memcpy(PyByteArray_AsString(places) + size - width, &place, sizeof place);
    return true;
}

static bool add_record(PyObject *maps, PyObject *records, int64_t row, Vector *found)
{
    Span record;
    if (!record_at(records, row, &record))
        return false;
    found->size = 0;
    Problem problem = find_entries(record, found);
    if (problem) {
        blame(problem, row);
        return false;
    }
    for (size_t n = 0; n < found->size / sizeof(Entry); n++) {
        Entry entry = ((Entry *)found->data)[n];
        Place place = {row, entry.message.at - record.at, entry.message.end - record.at};
        PyObject *places = places_of(PyTuple_GetItem(maps, entry.is_list), entry.key, row);
        if (!places || !add_place(places, place))
            return false;
    }
    return true;
}

static PyObject *py_entries(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *records;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &records))
        return NULL;
    Vector found = {0};
    PyObject *maps = Py_BuildValue("{}{}");
    for (Py_ssize_t row = 0; maps && row < PyTuple_Size(records); row++)
        if (!add_record(maps, records, row, &found))
            Py_CLEAR(maps);
    free(found.data);
    return maps;
}

static PyObject *as_bytearray(Vector vector)
{
    return PyByteArray_FromStringAndSize(vector.data, (Py_ssize_t)vector.size);
}

static PyObject *as_strings(Vector spans)
{
    Py_ssize_t count = (Py_ssize_t)(spans.size / sizeof(Span));
    PyObject *strings = PyList_New(count);
    for (Py_ssize_t n = 0; strings && n < count; n++) {
        Span span = ((Span *)spans.data)[n];
        PyObject *string = PyBytes_FromStringAndSize((char *)span.at, (Py_ssize_t)span_size(span));
        if (!string || PyList_SetItem(strings, n, string) < 0)
            Py_CLEAR(strings);
    }
    return strings;
}

typedef struct {
    int64_t row;
    Span message;
} Located;

static bool locate(PyObject *records, const char *bytes, Located *located)
{
    Place place;
    Span record;
    memcpy(&place, bytes, sizeof place);
    if (!record_at(records, place.row, &record))
        return false;
    if (place.start < 0 || place.start > place.stop || (uint64_t)place.stop > span_size(record)) {
        PyErr_SetString(PyExc_IndexError, "a place lies outside its record");
        return false;
    }
    *located = (Located){place.row, {record.at + place.start, record.at + place.stop}};
    return true;
}

static PyObject *read_column(const Located *entries, size_t count, bool is_list)
{
    Column column = {0};
    Problem problem = NULL;
    size_t done = 0;
    PyThreadState *thread = PyEval_SaveThread();
    while (done < count && !(problem = read_entry(entries[done].message, is_list, &column)))
        done++;
    PyEval_RestoreThread(thread);

    PyObject *result = problem ? blame(problem, entries[done].row)
                               : Py_BuildValue("NNNNN", as_bytearray(column.steps),
                                               as_bytearray(column.forms),
                                               as_strings(column.items[STRINGS]),
                                               as_bytearray(column.items[FLOATS]),
                                               as_bytearray(column.items[INTS]));
    free_column(&column);
    return result;
}

static PyObject *py_column(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *records, *places;
    int is_list;
    if (!PyArg_ParseTuple(args, "O!Yp", &PyTuple_Type, &records, &places, &is_list))
        return NULL;
    size_t count = (size_t)PyByteArray_Size(places) / sizeof(Place), done = 0;
    Located *entries = PyMem_Calloc(count, sizeof *entries);
    if (!entries)
        return PyErr_NoMemory();
    const char *bytes = PyByteArray_AsString(places);
    while (done < count && locate(records, bytes + done * sizeof(Place), &entries[done]))
        done++;
    PyObject *result = done == count ? read_column(entries, count, is_list) : NULL;
    PyMem_Free(entries);
    return result;
}

static PyObject *py_parse_runs(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *text;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "s#", &text, &size))
        return NULL;
    int64_t *runs = PyMem_Calloc(size, sizeof *runs);
    if (!runs)
        return PyErr_NoMemory();
    ptrdiff_t count = parse_runs((const uint8_t *)text, size, runs);
    PyObject *result = count < 0 ? PyErr_Format(PyExc_ValueError, "its run lengths are cut short")
                                 : PyBytes_FromStringAndSize((char *)runs, count * sizeof *runs);
    PyMem_Free(runs);
    return result;
}

static PyObject *py_draw_runs(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *runs;
    Py_buffer mask;
    Py_ssize_t height;
    if (!PyArg_ParseTuple(args, "Sw*n", &runs, &mask, &height))
        return NULL;
    bool done = height > 0 && draw_runs((const int64_t *)PyBytes_AsString(runs),
                                        PyBytes_Size(runs) / 8, mask.buf, height, mask.len / height);
    PyBuffer_Release(&mask);
    return PyBool_FromLong(done);
}

static PyObject *py_riegeli_hash(PyObject *Py_UNUSED(module), PyObject *argument)
{
    Py_buffer data;
    if (PyObject_GetBuffer(argument, &data, PyBUF_SIMPLE) < 0)
        return NULL;
    uint64_t hash = riegeli_hash((Span){data.buf, (uint8_t *)data.buf + data.len});
    PyBuffer_Release(&data);
    return PyLong_FromUnsignedLongLong(hash);
}

static PyObject *py_csv_rows(PyObject *Py_UNUSED(module), PyObject *args)
{
    const uint8_t *data;
    char delimiter;
    int is_last, has_quotes, is_spaced;
    Py_ssize_t size, start, width, most, count = 0;
    if (!PyArg_ParseTuple(args, "y#npcppnn", &data, &size, &start, &is_last, &delimiter,
                          &has_quotes, &is_spaced, &width, &most))
        return NULL;
    if (start < 0 || start > size || width < 0 || most < 1 || width >= INT32_MAX / most)
        return PyErr_Format(PyExc_ValueError, "the start or a count is out of range");
    Row *rows = PyMem_Calloc((size_t)most, sizeof *rows);
    Cell *cells = PyMem_Calloc((size_t)(most * width), sizeof *cells);
    Dialect dialect = {(uint8_t)delimiter, has_quotes, is_spaced};
    Span text = {data, data + size};
    Cut cut = WHOLE;
    while (rows && cells && count < most) {
        cut = cut_row(text, start, is_last, dialect, rows + count, cells + count * width, width);
        if (cut != WHOLE)
            break;
        start = rows[count++].stop;
    }
    PyObject *result = rows && cells
                           ? Py_BuildValue("y#y#N", rows, count * (Py_ssize_t)sizeof *rows, cells,
                                           count * width * (Py_ssize_t)sizeof *cells,
                                           PyBool_FromLong(cut == BAD_QUOTE))
                           : PyErr_NoMemory();
    PyMem_Free(rows);
    PyMem_Free(cells);
    return result;
}

static PyObject *py_tfrecord_sizes(PyObject *Py_UNUSED(module), PyObject *args)
{
    const uint8_t *data;
    Py_ssize_t size, limit, count = 0;
    if (!PyArg_ParseTuple(args, "y#n", &data, &size, &limit))
        return NULL;
    int64_t *sizes = PyMem_Malloc(((size_t)size / TFRECORD_HEADER + 1) * sizeof *sizes);
    if (!sizes)
        return PyErr_NoMemory();
    Span text = {data, data + size};
    while ((sizes[count] = (int64_t)first_tfrecord(text, (uint64_t)limit)))
        text.at += sizes[count++];
    PyObject *result = PyBytes_FromStringAndSize((char *)sizes, count * (Py_ssize_t)sizeof *sizes);
    PyMem_Free(sizes);
    return result;
}

static PyMethodDef METHODS[] = {
    {"entries", py_entries, METH_VARARGS, NULL},
    {"column", py_column, METH_VARARGS, NULL},
    {"strings", py_strings, METH_VARARGS, NULL},
    {"texts", py_texts, METH_VARARGS, NULL},
    {"first_lines", py_first_lines, METH_VARARGS, NULL},
    {"new_forms", py_new_forms, METH_VARARGS, NULL},
    {"message_pack", py_message_pack, METH_VARARGS, NULL},
    {"tfrecord_sizes", py_tfrecord_sizes, METH_VARARGS, NULL},
    {"csv_rows", py_csv_rows, METH_VARARGS, NULL},
    {"array_lengths", py_array_lengths, METH_VARARGS, NULL},
    {"pick_numbers", py_pick_numbers, METH_VARARGS, NULL},
    {"pick_strings", py_pick_strings, METH_VARARGS, NULL},
    {"parse_runs", py_parse_runs, METH_VARARGS, NULL},
    {"draw_runs", py_draw_runs, METH_VARARGS, NULL},
    {"riegeli_hash", py_riegeli_hash, METH_O, NULL},
    {"tar_header", py_tar_header, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef MODULE = {
    PyModuleDef_HEAD_INIT,
    .m_name = "feedline.formats._kernel",
    .m_methods = METHODS,
};

PyMODINIT_FUNC PyInit__kernel(void)
{
    tfrecord_prepare();
    return PyModule_Create(&MODULE);
}
