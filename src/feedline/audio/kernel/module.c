/* The kernel as a Python module: arguments are checked here. _kernel.pyi describes the calls. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>

#include "flac.h"
#include "mel.h"

static PyObject *refuse(const char *reason)
{
    PyErr_SetString(PyExc_ValueError, reason);
    return NULL;
}

/* A converter for the "O&" format. */
static int parse_stream(PyObject *object, void *result)
{
    Stream *stream = result;
    if (!PyArg_Parse(object, "(iii)", &stream->channels, &stream->bits, &stream->max_block))
        return 0;
    if (stream->channels >= 1 && stream->channels <= FLAC_MAX_CHANNELS && stream->bits >= 1 &&
        stream->bits <= FLAC_MAX_BITS && stream->max_block >= 1 &&
        stream->max_block <= FLAC_MAX_BLOCK)
        return 1;
    refuse("a stream needs 1 to 8 channels, 1 to 24 bits, and blocks of 1 to 65535 samples");
    return 0;
}

static int32_t *room_for(Stream stream)
{
    return malloc(sizeof(int32_t) * stream.channels * stream.max_block);
}

static size_t floats_in(const Py_buffer *view) { return (size_t)view->len / sizeof(float); }

static PyObject *py_find_frame(PyObject *Py_UNUSED(module), PyObject *args)
{
    Stream stream;
    const char *bytes;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "O&y#", parse_stream, &stream, &bytes, &size))
        return NULL;
    int32_t *room = room_for(stream);
    if (!room)
        return PyErr_NoMemory();
    Place place;
    bool found = flac_find(stream, (const uint8_t *)bytes, (size_t)size, room, &place);
    free(room);
    if (!found)
        Py_RETURN_NONE;
    return Py_BuildValue("nL", (Py_ssize_t)place.offset, (long long)place.sample);
}

static PyObject *py_decode_frames(PyObject *Py_UNUSED(module), PyObject *args)
{
    Stream stream;
    const char *bytes;
    Py_ssize_t size;
    long long sample, first;
    Py_buffer out;
    if (!PyArg_ParseTuple(args, "O&y#Lw*L", parse_stream, &stream, &bytes, &size, &sample, &out,
                          &first))
        return NULL;
    PyObject *result;
    int32_t *room = room_for(stream);
    if (!room)
        result = PyErr_NoMemory();
    else if (first < 0 || first >> 60)
        result = refuse("the first sample's number is out of range");
    else {
        Target target = {out.buf, first, (int64_t)floats_in(&out) / stream.channels};
        PyThreadState *thread = PyEval_SaveThread();
        Place place = flac_decode(stream, (const uint8_t *)bytes, (size_t)size, room,
                                  (Place){0, sample}, target);
        PyEval_RestoreThread(thread);
        result = Py_BuildValue("nL", (Py_ssize_t)place.offset, (long long)place.sample);
    }
    free(room);
    PyBuffer_Release(&out);
    return result;
}

static PyObject *run(const Bank *bank, const Py_buffer *samples, const Py_buffer *out)
{
    if (!bank->hop || !bank->width || bank->width > bank->fft || bank->fft % 2 || !bank->mels)
        return refuse("the bank needs a hop, filters, and a window that fits in an even transform");
    size_t frames = floats_in(out) / bank->mels, count = floats_in(samples);
    if (frames && (count < bank->width || (count - bank->width) / bank->hop < frames - 1))
        return refuse("the samples end before the last frame does");
    PyThreadState *thread = PyEval_SaveThread();
    bool done = log_mel(bank, samples->buf, frames, out->buf);
    PyEval_RestoreThread(thread);
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *py_log_mel(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer samples, out, window, turns, filters;
    Py_ssize_t hop;
    int removes_mean;
    float preemphasis, floor;
    if (!PyArg_ParseTuple(args, "y*w*ny*y*y*pff", &samples, &out, &hop, &window, &turns, &filters,
                          &removes_mean, &preemphasis, &floor))
        return NULL;
    size_t fft = floats_in(&turns) / 2;
    Bank bank = {
        .hop = hop > 0 ? (size_t)hop : 0,
        .width = floats_in(&window),
        .fft = fft,
        .window = window.buf,
        .turns = turns.buf,
        .mels = floats_in(&filters) / (fft / 2 + 1),
        .filters = filters.buf,
        .removes_mean = removes_mean,
        .preemphasis = preemphasis,
        .floor = floor,
    };
    PyObject *result = run(&bank, &samples, &out);
    Py_buffer *views[] = {&samples, &out, &window, &turns, &filters};
    for (size_t n = 0; n < sizeof views / sizeof *views; n++)
        PyBuffer_Release(views[n]);
    return result;
}

static PyMethodDef METHODS[] = {
    {"find_frame", py_find_frame, METH_VARARGS, NULL},
    {"decode_frames", py_decode_frames, METH_VARARGS, NULL},
    {"log_mel", py_log_mel, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef MODULE = {
    PyModuleDef_HEAD_INIT,
    .m_name = "feedline.audio._kernel",
    .m_methods = METHODS,
};

PyMODINIT_FUNC PyInit__kernel(void)
{
    flac_prepare();
    PyObject *module = PyModule_Create(&MODULE);
    if (module && PyModule_AddIntConstant(module, "MAX_BITS", FLAC_MAX_BITS) < 0)
        Py_CLEAR(module);
    return module;
}
