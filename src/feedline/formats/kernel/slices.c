#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "csv.h"
#include "lines.h"
#include "message_pack.h"
#include "slices.h"

enum { AHEAD = 8, CACHE_LINE = 64, PREFETCHED = 512 };

typedef struct {
    Py_buffer data;
    const char *starts, *stops;
    Py_ssize_t count;
} Slices;

/* If it succeeds, the caller releases the data. */
static bool parse_slices(PyObject *args, Slices *slices)
{
    Py_ssize_t size, stops_size;
    if (!PyArg_ParseTuple(args, "y*y#y#", &slices->data, &slices->starts, &size, &slices->stops,
                          &stops_size))
        return false;
    bool fit = size == stops_size;
    slices->count = size / 8;
    for (Py_ssize_t n = 0; fit && n < slices->count; n++) {
        int64_t start = number_at(slices->starts, n), stop = number_at(slices->stops, n);
        fit = 0 <= start && start <= stop && stop <= slices->data.len;
    }
    if (!fit) {
        PyBuffer_Release(&slices->data);
        PyErr_SetString(PyExc_IndexError, "a slice lies outside its buffer");
    }
    return fit;
}

static Span slice_at(const Slices *slices, Py_ssize_t n)
{
    const uint8_t *data = slices->data.buf;
    return (Span){data + number_at(slices->starts, n), data + number_at(slices->stops, n)};
}

/* Shuffled slices lie all over their buffer, where the processor cannot foresee them. */
static void prefetch(Span span)
{
    for (size_t at = 0; at < span_size(span) && at < PREFETCHED; at += CACHE_LINE)
        __builtin_prefetch(span.at + at);
    __builtin_prefetch(span.end);
}

static PyObject *each_slice(PyObject *args, PyObject *(*convert)(Span))
{
    Slices slices;
    if (!parse_slices(args, &slices))
        return NULL;
    PyObject *list = PyList_New(slices.count);
    for (Py_ssize_t n = 0; list && n < slices.count; n++) {
        if (n + AHEAD < slices.count)
            prefetch(slice_at(&slices, n + AHEAD));
        PyObject *item = convert(slice_at(&slices, n));
        if (!item || PyList_SetItem(list, n, item) < 0)
            Py_CLEAR(list);
    }
    PyBuffer_Release(&slices.data);
    return list;
}

static PyObject *as_bytes(Span span)
{
    return PyBytes_FromStringAndSize((const char *)span.at, (Py_ssize_t)span_size(span));
}

static PyObject *as_text(Span line)
{
    if (!trim_line(&line))
        return PyErr_Format(PyExc_ValueError, "a line holds a NUL");
    return PyUnicode_DecodeUTF8((const char *)line.at, (Py_ssize_t)span_size(line), NULL);
}

PyObject *py_strings(PyObject *Py_UNUSED(module), PyObject *args)
{
    return each_slice(args, as_bytes);
}

PyObject *py_texts(PyObject *Py_UNUSED(module), PyObject *args)
{
    return each_slice(args, as_text);
}

PyObject *py_first_lines(PyObject *Py_UNUSED(module), PyObject *args)
{
    Slices slices;
    if (!parse_slices(args, &slices))
        return NULL;
    Py_ssize_t width = sizeof(Line);
    PyObject *measures = PyBytes_FromStringAndSize(NULL, slices.count * width);
    if (measures) {
        char *room = PyBytes_AsString(measures);
        PyThreadState *thread = PyEval_SaveThread();
        for (Py_ssize_t n = 0; n < slices.count; n++) {
            Line line = first_line(slice_at(&slices, n));
            memcpy(room + n * width, &line, sizeof line);
        }
        PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&slices.data);
    return measures;
}

PyObject *py_new_forms(PyObject *Py_UNUSED(module), PyObject *args)
{
    Slices slices;
    if (!parse_slices(args, &slices))
        return NULL;
    PyObject *flags = PyBytes_FromStringAndSize(NULL, slices.count);
    char *are_new = flags ? PyBytes_AsString(flags) : NULL;
    bool is_seen[NUMBER_FORMS] = {0};
    for (Py_ssize_t n = 0; flags && n < slices.count; n++) {
        int form = number_form(slice_at(&slices, n));
        are_new[n] = form < 0 || !is_seen[form];
        if (form >= 0)
            is_seen[form] = true;
    }
    PyBuffer_Release(&slices.data);
    return flags;
}

static uint8_t *put_records(uint8_t *out, const Slices *slices, const char *labels, size_t tail)
{
    out = put_count(out, (uint32_t)slices->count);
    for (Py_ssize_t n = 0; n < slices->count; n++)
        out = put_record(out, (uint64_t)number_at(labels, n), slice_at(slices, n), tail);
    return out;
}

PyObject *py_message_pack(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *three, *result = NULL;
    const char *labels;
    Py_ssize_t labels_size, tail;
    Slices slices;
    if (!PyArg_ParseTuple(args, "O!y#n", &PyTuple_Type, &three, &labels, &labels_size, &tail) ||
        !parse_slices(three, &slices))
        return NULL;
    bool fit = labels_size == slices.count * 8 && tail >= 0;
    size_t room = MOST_TAGS;
    for (Py_ssize_t n = 0; fit && n < slices.count; n++) {
        size_t size = span_size(slice_at(&slices, n));
        fit = size >= (size_t)tail && size <= UINT32_MAX && number_at(labels, n) >= 0;
        room += MOST_TAGS + size;
    }
    if (!fit) {
        PyErr_SetString(PyExc_ValueError, "a label or a slice is out of range");
    } else if ((result = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)room))) {
        uint8_t *start = (uint8_t *)PyByteArray_AsString(result);
        if (PyByteArray_Resize(result, put_records(start, &slices, labels, (size_t)tail) - start))
            Py_CLEAR(result);
    }
    PyBuffer_Release(&slices.data);
    return result;
}
