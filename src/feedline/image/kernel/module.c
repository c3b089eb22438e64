/* The kernel as a Python module: arguments are checked here. _kernel.pyi describes the calls. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "decode.h"
#include "resample.h"
#include "seek.h"
#include "splice.h"

static PyObject *refuse(const char *reason)
{
    PyErr_SetString(PyExc_ValueError, reason);
    return NULL;
}

/* As Python's bytes, or None. */
static PyObject *hand_over(Bytes bytes)
{
    PyObject *result = Py_BuildValue("y#", (const char *)bytes.start, (Py_ssize_t)bytes.size);
    free(bytes.start);
    return result;
}

/* These two are converters for the "O&" format. */
static int parse_axis(PyObject *object, void *result)
{
    long long length, scaled, first, count, pitch = 1, phase = 0;
    if (!PyTuple_Check(object)) {
        refuse("an axis must be a tuple");
        return 0;
    }
    if (!PyArg_ParseTuple(object, "LLLL|LL", &length, &scaled, &first, &count, &pitch, &phase))
        return 0;
    Axis axis = *(Axis *)result = (Axis){length, scaled, first, count, pitch, phase};
    if (axis_is_valid(axis))
        return 1;
    refuse("an axis needs sides from 1 to MAX_SIDE, some outputs within the scaled side, and a "
           "pitch no coarser than theirs");
    return 0;
}

static int parse_filter(PyObject *object, void *result)
{
    const char *name;
    if (!PyArg_Parse(object, "s", &name))
        return 0;
    bool cubic = strcmp(name, "bicubic") == 0;
    *(Filter *)result = cubic ? BICUBIC : BILINEAR;
    if (cubic || strcmp(name, "bilinear") == 0)
        return 1;
    refuse("the filter must be 'bilinear' or 'bicubic'");
    return 0;
}

static const Path *find_path(const char *name)
{
    for (const Path *path = usable_paths(); path->name; path++)
        if (!name || strcmp(name, path->name) == 0)
            return path;
    return NULL;
}

/* Whether a buffer holds that many pixels of 1, 3 or 4 bytes, with no gaps within a row. */
static bool is_image(const Py_buffer *view, int64_t height, int64_t width)
{
    if (view->ndim != 3 || !view->strides || (view->format && strcmp(view->format, "B") != 0))
        return false;
    Py_ssize_t channels = view->shape[2];
    return view->shape[0] == height && view->shape[1] == width &&
           (channels == 1 || ((channels == 3 || channels == 4) && view->strides[2] == 1)) &&
           (width == 1 || view->strides[1] == channels);
}

static PyObject *run(Job job, const Path *path, const Py_buffer *source, const Py_buffer *target)
{
    Span ys = axis_reach(job.y, job.filter), xs = axis_reach(job.x, job.filter);
    if (!is_image(source, ys.stop - ys.start, xs.stop - xs.start))
        return refuse("the source must be uint8 (height, width, 1, 3 or 4), packed within each "
                      "row, and as large as the reach of the axes");
    if (!is_image(target, job.y.count, job.x.count) || target->shape[2] != source->shape[2])
        return refuse("the target must be uint8, packed within each row, with the counts of the "
                      "axes and the channels of the source");
    job.source = source->buf;
    job.source_stride = source->strides[0];
    job.target = target->buf;
    job.target_stride = target->strides[0];
    job.channels = (int)source->shape[2];

    PyThreadState *thread = PyEval_SaveThread();
    bool done = resample(&job, path);
    PyEval_RestoreThread(thread);
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *py_resample(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *source_object, *target_object, *result = NULL;
    Job job = {0};
    int flip;
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "OOO&O&O&p|z", &source_object, &target_object, parse_axis, &job.y,
                          parse_axis, &job.x, parse_filter, &job.filter, &flip, &name))
        return NULL;
    job.flip = flip;
    const Path *path = find_path(name);
    if (!path)
        return refuse("this processor cannot run that path");

    Py_buffer source, target;
    if (PyObject_GetBuffer(source_object, &source, PyBUF_RECORDS_RO) == 0) {
        if (PyObject_GetBuffer(target_object, &target, PyBUF_RECORDS) == 0) {
            result = run(job, path, &source, &target);
            PyBuffer_Release(&target);
        }
        PyBuffer_Release(&source);
    }
    return result;
}

/* A converter for "O&", which leaves the buffer to be released if a later argument is refused. */
static int parse_array(PyObject *object, void *view)
{
    if (!object) {
        PyBuffer_Release(view);
        return 1;
    }
    return PyObject_GetBuffer(object, view, PyBUF_RECORDS_RO) ? 0 : Py_CLEANUP_SUPPORTED;
}

/* Whether a buffer is (height, width, bytes), with no gaps within a row. */
static bool as_grid(const Py_buffer *view, Grid *grid)
{
    if (view->ndim != 3 || view->itemsize != 1 || !view->len || view->shape[0] > MAX_SIDE ||
        view->shape[1] > MAX_SIDE)
        return false;
    *grid = (Grid){view->buf, view->shape[0], view->shape[1], view->strides[0]};
    return (view->shape[2] == 1 || view->strides[2] == 1) &&
           (view->shape[1] == 1 || view->strides[1] == view->shape[2]);
}

static bool as_grids(const Py_buffer *source, const Py_buffer *target, Grid *from, Grid *to)
{
    return as_grid(source, from) && as_grid(target, to) && !target->readonly &&
           source->shape[2] == target->shape[2];
}

/* False unless the target has the source's shape, and is packed or has a plane for each channel. */
static bool aim(Retouch *job, const Py_buffer *source, const Py_buffer *target, Py_ssize_t levels)
{
    Grid grid;
    if (!as_grid(source, &grid) || !is_image(source, grid.height, grid.width) ||
        target->readonly || target->ndim != 3 ||
        memcmp(source->shape, target->shape, 3 * sizeof *source->shape))
        return false;
    Py_ssize_t channels = source->shape[2], depth = target->itemsize, *strides = target->strides;
    job->source = grid.pixels, job->source_stride = grid.stride;
    job->height = grid.height, job->width = grid.width, job->channels = (int)channels;
    job->target = target->buf, job->target_stride = strides[0], job->depth = (int)depth;
    bool is_planar = grid.width == 1 || strides[1] == depth;
    job->plane_stride = is_planar ? strides[2] : 0;
    return (is_planar ? channels == 1 || strides[2]
                      : strides[1] == channels * depth && strides[2] == depth) &&
           levels == channels * (depth == 1 ? 0 : depth == 2 ? 512 : depth == 4 ? 8 : -1) &&
           ((uintptr_t)target->buf | strides[0] | strides[2]) % depth == 0;
}

static PyObject *run_retouch(Retouch *job, const Path *path)
{
    ptrdiff_t count = count_edits(job->edits, job->length);
    if (count < 0)
        return refuse("an edit is not valid");
    PyObject *seconds = PyBytes_FromStringAndSize(NULL, count * sizeof(double));
    if (!seconds)
        return NULL;
    job->seconds = (double *)PyBytes_AsString(seconds);
    PyThreadState *thread = PyEval_SaveThread();
    bool done = path->retouch(job);
    PyEval_RestoreThread(thread);
    if (done)
        return seconds;
    Py_DECREF(seconds);
    return PyErr_NoMemory();
}

static PyObject *py_retouch(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer source, target;
    PyObject *edits, *levels;
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "O&O&SS|z", parse_array, &source, parse_array, &target, &edits,
                          &levels, &name))
        return NULL;
    Retouch job = {.edits = (const int32_t *)PyBytes_AsString(edits),
                   .length = PyBytes_Size(edits) / sizeof(int32_t),
                   .levels = PyBytes_AsString(levels)};
    const Path *path = find_path(name);
    PyObject *result = path && aim(&job, &source, &target, PyBytes_Size(levels))
                           ? run_retouch(&job, path)
                           : refuse("retouching needs two images of one shape, levels for the "
                                    "target's type, and a path that this processor can run");
    PyBuffer_Release(&source);
    PyBuffer_Release(&target);
    return result;
}

static PyObject *py_warp(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer source, target;
    unsigned long long x[3], y[3];
    Warp job;
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "O&O&(KKK)(KKK)iy#|z", parse_array, &source, parse_array, &target,
                          x, x + 1, x + 2, y, y + 1, y + 2, &job.radius, &job.fill, &job.channels,
                          &name))
        return NULL;
    for (int i = 0; i < 3; i++)
        job.x[i] = x[i], job.y[i] = y[i];
    const Path *path = find_path(name);
    bool done = false, is_valid = path && as_grids(&source, &target, &job.source, &job.target) &&
                                  job.channels == source.shape[2] && 0 <= job.radius &&
                                  job.radius <= (job.channels <= 4 ? 2 : 0);
    if (is_valid) {
        PyThreadState *thread = PyEval_SaveThread();
        done = path->warp(&job);
        PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&source);
    PyBuffer_Release(&target);
    if (!is_valid)
        return refuse("a warp needs two images and a fill with the same channels, a radius from 0 "
                      "to 2, and a path that this processor can run");
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *py_pick(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer source, target;
    PyObject *rows, *columns;
    if (!PyArg_ParseTuple(args, "O&O&SS", parse_array, &source, parse_array, &target, &rows,
                          &columns))
        return NULL;
    Grid from, to;
    bool is_valid = as_grids(&source, &target, &from, &to) && PyBytes_Size(rows) == 8 * to.height &&
                    PyBytes_Size(columns) == 8 * to.width;
    if (is_valid)
        pick_pixels(from, to, source.shape[2], (const int64_t *)PyBytes_AsString(rows),
                    (const int64_t *)PyBytes_AsString(columns));
    PyBuffer_Release(&source);
    PyBuffer_Release(&target);
    return is_valid ? Py_NewRef(Py_None)
                    : refuse("picking needs two images with the same channels, and an int64 for "
                             "each row and each column of the target");
}

static PyObject *py_reach(PyObject *Py_UNUSED(module), PyObject *args)
{
    Axis axis;
    Filter filter;
    if (!PyArg_ParseTuple(args, "O&O&", parse_axis, &axis, parse_filter, &filter))
        return NULL;
    Span span = axis_reach(axis, filter);
    return Py_BuildValue("LL", (long long)span.start, (long long)(span.stop - span.start));
}

static PyObject *py_walk(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *bytes, *tables;
    Py_ssize_t size, tables_size, pair = 2 * sizeof(Table);
    long long bit, limit;
    if (!PyArg_ParseTuple(args, "y#y#LL", &bytes, &size, &tables, &tables_size, &bit, &limit))
        return NULL;
    if (!tables_size || tables_size % pair || bit < 0 || bit > 8 * (long long)size || limit < 0)
        return refuse("a walk needs two whole tables for each block, a bit within the data, and "
                      "a limit that is not negative");
    Bits bits = {(const uint8_t *)bytes, size, bit};

    PyThreadState *thread = PyEval_SaveThread();
    long long done = walk(&bits, (const Table *)tables, tables_size / pair, limit);
    PyEval_RestoreThread(thread);
    return done < 0 ? PyErr_NoMemory() : Py_BuildValue("LL", done, (long long)bits.bit);
}

static PyObject *py_outline(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *file;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#", &file, &size))
        return NULL;
    Outline found = outline_of((const uint8_t *)file, (size_t)size);
    return Py_BuildValue("nnii", (Py_ssize_t)found.frame, (Py_ssize_t)found.scan, found.interval,
                         found.channels);
}

/* A splice of the box or, without a table, the file's table; or None. */
static PyObject *made_of(const char *file, Py_ssize_t size, const char *table, Py_ssize_t table_size,
                         Box box)
{
    PyThreadState *thread = PyEval_SaveThread();
    Baseline *jpeg = baseline_open((const uint8_t *)file, (size_t)size);
    Bytes made = {0};
    if (jpeg)
        made = table ? splice_box(jpeg, (const void *)table, (size_t)table_size, box)
                     : seek_table_make(jpeg);
    baseline_close(jpeg);
    PyEval_RestoreThread(thread);
    return hand_over(made);
}

static PyObject *py_seek_table(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *file;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#", &file, &size))
        return NULL;
    return made_of(file, size, NULL, 0, (Box){0});
}

static PyObject *py_splice(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *file, *table;
    Py_ssize_t size, table_size;
    Box box;
    if (!PyArg_ParseTuple(args, "y#y#(iiii)", &file, &size, &table, &table_size, &box.top,
                          &box.left, &box.height, &box.width))
        return NULL;
    return made_of(file, size, table, table_size, box);
}

static PyObject *py_decode(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *file, *table;
    Py_ssize_t size, table_size;
    Box box;
    Py_buffer out;
    int pitch = 1;
    if (!PyArg_ParseTuple(args, "y#z#(iiii)w*|i", &file, &size, &table, &table_size, &box.top,
                          &box.left, &box.height, &box.width, &out, &pitch))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    Baseline *jpeg = baseline_open((const uint8_t *)file, (size_t)size);
    size_t made_size = jpeg && !table ? seek_table_size(jpeg) : 0;
    Bytes made = {made_size ? malloc(made_size) : NULL, made_size};
    bool done = jpeg && decode_box(jpeg, (const void *)table, (size_t)table_size, box, pitch,
                                   (Bytes){out.buf, (size_t)out.len}, made.start);
    baseline_close(jpeg);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&out);
    if (done && !table)
        return hand_over(made);
    free(made.start);
    return Py_NewRef(done ? PyTuple_GetItem(args, 1) : Py_None);
}

static PyObject *py_paths(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    PyObject *names = PyList_New(0);
    for (const Path *path = usable_paths(); names && path->name; path++) {
        PyObject *name = PyUnicode_FromString(path->name);
        if (!name || PyList_Append(names, name) < 0)
            Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyMethodDef METHODS[] = {
    {"resample", py_resample, METH_VARARGS, NULL},
    {"retouch", py_retouch, METH_VARARGS, NULL},
    {"warp", py_warp, METH_VARARGS, NULL},
    {"pick", py_pick, METH_VARARGS, NULL},
    {"reach", py_reach, METH_VARARGS, NULL},
    {"walk", py_walk, METH_VARARGS, NULL},
    {"outline", py_outline, METH_VARARGS, NULL},
    {"seek_table", py_seek_table, METH_VARARGS, NULL},
    {"splice", py_splice, METH_VARARGS, NULL},
    {"decode", py_decode, METH_VARARGS, NULL},
    {"paths", py_paths, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef MODULE = {
    PyModuleDef_HEAD_INIT,
    .m_name = "feedline.image._kernel",
    .m_methods = METHODS,
};

PyMODINIT_FUNC PyInit__kernel(void)
{
    PyObject *module = PyModule_Create(&MODULE);
    if (module && (PyModule_AddIntConstant(module, "MAX_SIDE", MAX_SIDE) < 0 ||
                   PyModule_AddIntConstant(module, "DECODES", can_decode()) < 0))
        Py_CLEAR(module);
    return module;
}
