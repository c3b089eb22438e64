#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdio.h>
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

/* An array's name: as a dict's key, and as it stands in a serialised table's header. */
typedef struct {
    PyObject *key;
    char quoted[64];
    size_t size;
    /* Where the last such table had its entry and its items. Files of a set are much alike. */
    int64_t entry, items;
} Name;

/* One array of a table. `length` is -1 if it is absent, and `width` 0 if it holds no integers. */
typedef struct {
    const char *items;
    int64_t length, size;
    Py_ssize_t width;
    bool is_signed;
    Py_buffer view; /* Keeps the items where they are. */
} Column;

static bool parse_name(PyObject *key, Name *name)
{
    const char *text = PyUnicode_AsUTF8AndSize(key, NULL);
    if (!text)
        return false;
    *name = (Name){.key = key};
    name->size = (size_t)snprintf(name->quoted, sizeof name->quoted, "\"%.48s\": [\"", text);
    return true;
}

static bool in_dict(PyObject *table, Name *name, Column *column)
{
    PyObject *array = PyDict_GetItemWithError(table, name->key);
    if (!array)
        return !PyErr_Occurred();
    Py_buffer *view = &column->view;
    if (PyObject_GetBuffer(array, view, PyBUF_FORMAT | PyBUF_ND) < 0)
        return false;
    char code = view->format[strspn(view->format, "@=<")];
    column->items = view->buf;
    column->size = view->len;
    column->length = view->itemsize ? view->len / view->itemsize : 0;
    column->width = code && strchr("bBiIlLqQ", code) ? view->itemsize : 0;
    column->is_signed = code >= 'a';
    return true;
}

/* The next number in the text, which is then left just after it. */
static int64_t next_number(const char **text, const char *end)
{
    int64_t number = 0;
    while (*text < end && (**text < '0' || **text > '9'))
        ++*text;
    for (; *text < end && **text >= '0' && **text <= '9' && number <= INT32_MAX; ++*text)
        number = number * 10 + (**text - '0');
    return number;
}

/* Quicker than `memmem`, which first makes a table of its own. */
static const char *search(const char *header, int64_t size, Name *name)
{
    int64_t last = size - (int64_t)name->size;
    if (name->entry <= last && !memcmp(header + name->entry, name->quoted, name->size))
        return header + name->entry;
    for (const char *at = header; at - header < last; at++) {
        if (!(at = memchr(at + 1, name->quoted[1], (size_t)(last - (at - header)))))
            break;
        if (!memcmp(--at, name->quoted, name->size)) {
            name->entry = at - header;
            return at;
        }
    }
    return NULL;
}

/* As storage/cache/tables.py writes it: a prefix, then entries such as "a": ["<i8", 16, 3]. */
static bool in_bytes(PyObject *table, Name *name, Column *column)
{
    enum { PREFIX = 24 };
    char *bytes;
    Py_ssize_t whole;
    if (PyBytes_AsStringAndSize(table, &bytes, &whole) < 0)
        return false;
    int64_t size = whole - PREFIX, header = size < 0 ? -1 : number_at(bytes, 2);
    if (header < 0 || header > size)
        return outside();
    const char *end = bytes + PREFIX + header;
    const char *text = search(bytes + PREFIX, header, name);
    if (!text || end - (text += name->size) < 3)
        return true;
    bool is_integer = text[0] != '>' && (text[1] == 'i' || text[1] == 'u');
    column->is_signed = text[1] == 'i';
    int64_t width = next_number(&text, end), offset = next_number(&text, end);
    int64_t length = next_number(&text, end);
    if (width < 1 || offset > size - header || length > (size - header - offset) / width)
        return outside();
    name->items = header + offset;
    column->items = end + offset;
    column->size = length * width;
    column->length = length;
    column->width = is_integer && (width == 1 || width == 4 || width == 8) ? width : 0;
    return true;
}

/* Whatever the outcome, the caller releases the column's view. */
static bool find(PyObject *tables, Py_ssize_t number, Name *name, bool is_optional, Column *column)
{
    /* Thousands of tables do not fit in the processor's cache, so a later one is sent for now. */
    enum { AHEAD = 8, LINE = 64, BEFORE_HEADER = 56 };
    if (number + AHEAD < PyTuple_Size(tables)) {
        uintptr_t later = (uintptr_t)PyTuple_GetItem(tables, number + AHEAD);
        const int64_t places[] = {0, BEFORE_HEADER + name->entry, BEFORE_HEADER + name->items};
        for (int n = 0; n < 3; n++) {
            __builtin_prefetch((void *)(later + (uintptr_t)places[n]));
            __builtin_prefetch((void *)(later + (uintptr_t)places[n] + LINE - 1));
        }
    }
    PyObject *table = PyTuple_GetItem(tables, number);
    column->length = -1;
    column->view.obj = NULL;
    if (!(PyBytes_CheckExact(table) ? in_bytes : in_dict)(table, name, column))
        return false;
    if (column->length < 0 && !is_optional)
        PyErr_SetObject(PyExc_KeyError, name->key);
    return column->length >= 0 || is_optional;
}

PyObject *py_array_lengths(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *tables, *key;
    Name name;
    if (!PyArg_ParseTuple(args, "O!U", &PyTuple_Type, &tables, &key) || !parse_name(key, &name))
        return NULL;
    PyObject *lengths = PyByteArray_FromStringAndSize(NULL, PyTuple_Size(tables) * 8);
    for (Py_ssize_t n = 0; lengths && n < PyTuple_Size(tables); n++) {
        Column column;
        if (find(tables, n, &name, true, &column))
            memcpy(PyByteArray_AsString(lengths) + n * 8, &column.length, 8);
        else
            Py_CLEAR(lengths);
        PyBuffer_Release(&column.view);
    }
    return lengths;
}

static bool copy_numbers(const Column *column, const char *places, int64_t count, char *room)
{
    if (column->length < 0) {
        memset(room, 0xFF, (size_t)count * 8); /* That makes each -1. */
        return true;
    }
    if (!column->width) {
        PyErr_SetString(PyExc_TypeError, "an index has no array of that type");
        return false;
    }
    for (int64_t n = 0; n < count; n++) {
        int64_t place = number_at(places, n);
        if (place < 0 || place >= column->length)
            return outside();
        const char *item = column->items + place * column->width;
        int64_t number = widened(item, column->width, column->is_signed);
        memcpy(room + n * 8, &number, 8);
    }
    return true;
}

PyObject *py_pick_numbers(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *tables, *key;
    Name name;
    int is_optional;
    const char *counts, *places;
    Py_ssize_t counts_size, size;
    if (!PyArg_ParseTuple(args, "O!Upy#y#", &PyTuple_Type, &tables, &key, &is_optional, &counts,
                          &counts_size, &places, &size) ||
        !parse_name(key, &name) || !counts_fit(tables, counts, counts_size, size))
        return NULL;
    PyObject *numbers = PyByteArray_FromStringAndSize(NULL, size / 8 * 8);
    for (Py_ssize_t n = 0, done = 0; numbers && n < PyTuple_Size(tables); n++) {
        Column column;
        int64_t count = number_at(counts, n);
        char *room = PyByteArray_AsString(numbers) + done * 8;
        if (!find(tables, n, &name, is_optional, &column) ||
            !copy_numbers(&column, places + done * 8, count, room))
            Py_CLEAR(numbers);
        PyBuffer_Release(&column.view);
        done += count;
    }
    return numbers;
}

static bool copy_strings(const Column *column, const char *starts, const char *stops,
                         Py_ssize_t first, Py_ssize_t end, PyObject *strings)
{
    for (Py_ssize_t n = first; n < end; n++) {
        int64_t start = number_at(starts, n), stop = number_at(stops, n);
        if (start < 0 || start > stop || stop > column->size)
            return outside();
        PyObject *string = PyBytes_FromStringAndSize(column->items + start, stop - start);
        if (!string || PyList_SetItem(strings, n, string) < 0)
            return false;
    }
    return true;
}

PyObject *py_pick_strings(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *tables, *key;
    Name name;
    const char *counts, *starts, *stops;
    Py_ssize_t counts_size, size, stops_size;
    if (!PyArg_ParseTuple(args, "O!Uy#y#y#", &PyTuple_Type, &tables, &key, &counts, &counts_size,
                          &starts, &size, &stops, &stops_size) ||
        !parse_name(key, &name) || !counts_fit(tables, counts, counts_size, size) ||
        !counts_fit(tables, counts, counts_size, stops_size))
        return NULL;
    PyObject *strings = PyList_New(size / 8);
    for (Py_ssize_t n = 0, done = 0; strings && n < PyTuple_Size(tables); n++) {
        Column column;
        Py_ssize_t end = done + number_at(counts, n);
        if (!find(tables, n, &name, false, &column) ||
            !copy_strings(&column, starts, stops, done, end, strings))
            Py_CLEAR(strings);
        PyBuffer_Release(&column.view);
        done = end;
    }
    return strings;
}
