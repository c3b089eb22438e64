#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "picks.h"
#include "span.h"

/* Whether the counts, one for each array, add up to the number of rows. All sizes are in bytes. */
static bool counts_fit(PyObject *arrays, const char *counts, Py_ssize_t size, Py_ssize_t rows_size)
{
    int64_t left = rows_size / 8;
    bool fit = size / 8 == PyTuple_Size(arrays);
    for (Py_ssize_t n = 0; fit && n < size / 8; n++) {
        int64_t count = number_at(counts, n);
        if ((fit = 0 <= count && count <= left))
            left -= count;
    }
    if (fit && !left)
        return true;
    PyErr_SetString(PyExc_ValueError, "the counts do not fit the arrays and the rows");
    return false;
}

static bool outside(void)
{
    PyErr_SetString(PyExc_IndexError, "a pick lies outside its array");
    return false;
}

static int64_t widened(const char *item, Py_ssize_t width, bool is_signed)
{
    if (width == 8)
        return number_at(item, 0);
    if (width == 1)
        return is_signed ? (int8_t)*item : (uint8_t)*item;
    uint32_t number;
    memcpy(&number, item, 4);
    return is_signed ? (int64_t)(int32_t)number : (int64_t)number;
}

static bool copy_numbers(PyObject *array, const char *places, int64_t count, char *room)
{
    Py_buffer view;
    if (array == Py_None) {
        memset(room, 0xFF, (size_t)count * 8); /* That makes each -1. */
        return true;
    }
    if (PyObject_GetBuffer(array, &view, PyBUF_FORMAT | PyBUF_ND) < 0)
        return false;
    char code = view.format[strspn(view.format, "@=<")];
    bool fine = code && strchr("bBiIlLqQ", code), is_signed = code >= 'a';
    if (!fine)
        PyErr_Format(PyExc_TypeError, "an array of '%s' is no index's", view.format);
    int64_t length = fine ? view.len / view.itemsize : 0;
    for (int64_t n = 0; fine && n < count; n++) {
        int64_t place = number_at(places, n);
        if ((fine = (0 <= place && place < length) || outside())) {
            const char *item = (const char *)view.buf + place * view.itemsize;
            int64_t number = widened(item, view.itemsize, is_signed);
            memcpy(room + n * 8, &number, 8);
        }
    }
    PyBuffer_Release(&view);
    return fine;
}

PyObject *py_pick_numbers(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *arrays;
    const char *counts, *places;
    Py_ssize_t counts_size, size;
    if (!PyArg_ParseTuple(args, "O!y#y#", &PyTuple_Type, &arrays, &counts, &counts_size, &places,
                          &size) ||
        !counts_fit(arrays, counts, counts_size, size))
        return NULL;
    PyObject *numbers = PyByteArray_FromStringAndSize(NULL, size / 8 * 8);
    for (Py_ssize_t n = 0, done = 0; numbers && n < PyTuple_Size(arrays); n++) {
        int64_t count = number_at(counts, n);
        char *room = PyByteArray_AsString(numbers) + done * 8;
        if (!copy_numbers(PyTuple_GetItem(arrays, n), places + done * 8, count, room))
            Py_CLEAR(numbers);
        done += count;
    }
    return numbers;
}

static bool copy_strings(PyObject *array, const char *starts, const char *stops, Py_ssize_t first,
                         Py_ssize_t end, PyObject *strings)
{
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_SIMPLE) < 0)
        return false;
    bool fine = true;
    for (Py_ssize_t n = first; fine && n < end; n++) {
        int64_t start = number_at(starts, n), stop = number_at(stops, n);
        if ((fine = (0 <= start && start <= stop && stop <= view.len) || outside())) {
            PyObject *string = PyBytes_FromStringAndSize((char *)view.buf + start, stop - start);
            fine = string && PyList_SetItem(strings, n, string) == 0;
        }
    }
    PyBuffer_Release(&view);
    return fine;
}

PyObject *py_pick_strings(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *arrays;
    const char *counts, *starts, *stops;
    Py_ssize_t counts_size, size, stops_size;
    if (!PyArg_ParseTuple(args, "O!y#y#y#", &PyTuple_Type, &arrays, &counts, &counts_size, &starts,
                          &size, &stops, &stops_size) ||
        !counts_fit(arrays, counts, counts_size, size) ||
        !counts_fit(arrays, counts, counts_size, stops_size))
        return NULL;
    PyObject *strings = PyList_New(size / 8);
    for (Py_ssize_t n = 0, done = 0; strings && n < PyTuple_Size(arrays); n++) {
        Py_ssize_t end = done + number_at(counts, n);
        if (!copy_strings(PyTuple_GetItem(arrays, n), starts, stops, done, end, strings))
            Py_CLEAR(strings);
        done = end;
    }
    return strings;
}
