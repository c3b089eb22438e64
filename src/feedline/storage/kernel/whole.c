#define PY_SSIZE_T_CLEAN
#include "whole.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "reading.h"

enum { PIECE_BYTES = 1 << 20, MAX_READ = INT_MAX - 1 }; /* macOS refuses to read more. */

/* Whether a call that has failed is to be made again. Otherwise an exception is set. */
static bool may_repeat(int fault)
{
    if (fault == EINTR)
        return PyErr_CheckSignals() == 0;
    errno = fault;
    PyErr_SetFromErrno(PyExc_OSError);
    return false;
}

/* The system's calls are made without the GIL. Those that give -1 or NULL have set an exception. */
static int open_whole(const char *name, struct stat *status)
{
    int descriptor, fault;
    do {
        PyThreadState *thread = PyEval_SaveThread();
        descriptor = open(name, O_RDONLY | O_CLOEXEC);
        fault = descriptor < 0 || fstat(descriptor, status) < 0 ? errno : 0;
        if (fault && descriptor >= 0)
            close(descriptor);
        PyEval_RestoreThread(thread);
    } while (fault && may_repeat(fault));
    return fault ? -1 : descriptor;
}

/* Up to `size` bytes, and one more if the file goes on. `status` is the file's after that. */
static PyObject *read_piece(int descriptor, Py_ssize_t size, struct stat *status)
{
    PyObject *room = PyBytes_FromStringAndSize(NULL, size);
    if (!room)
        return NULL;
    char *bytes = PyBytes_AsString(room), beyond;
    size_t asked = (size_t)(size < MAX_READ ? size : MAX_READ);
    struct iovec places[] = {{bytes, asked}, {&beyond, size <= MAX_READ}};
    ssize_t count;
    int fault;
    do {
        PyThreadState *thread = PyEval_SaveThread();
        fault = (count = readv(descriptor, places, 2)) < 0 ? errno : 0;
        while (!fault && fstat(descriptor, status) < 0)
            fault = errno == EINTR ? 0 : errno;
        PyEval_RestoreThread(thread);
    } while (fault && may_repeat(fault));
    if (!fault && count == size)
        return room;
    PyObject *piece = fault ? NULL : PyBytes_FromStringAndSize(bytes, count < size ? count : size);
    if (piece && count > size)
        PyBytes_ConcatAndDel(&piece, PyBytes_FromStringAndSize(&beyond, 1));
    Py_DECREF(room);
    return piece;
}

/* For a device or a pipe, or more than one call gives. It stops once it is past the limit. */
static PyObject *with_rest(PyObject *first, int descriptor, Py_ssize_t limit, struct stat *status)
{
    PyObject *all = PyByteArray_FromObject(first);
    for (bool goes_on = true; all && goes_on && PyByteArray_Size(all) <= limit;) {
        PyObject *piece = read_piece(descriptor, PIECE_BYTES, status);
        PyObject *longer = piece ? PySequence_InPlaceConcat(all, piece) : NULL;
        goes_on = piece && PyBytes_Size(piece);
        Py_XDECREF(piece);
        Py_DECREF(all);
        all = longer;
    }
    PyObject *data = all ? PyBytes_FromObject(all) : NULL;
    Py_XDECREF(all);
    Py_DECREF(first);
    return data;
}

static bool was_written(const struct stat *then, const struct stat *now)
{
    return S_ISREG(now->st_mode) &&
           (then->st_size != now->st_size || then->st_mtim.tv_sec != now->st_mtim.tv_sec ||
            then->st_mtim.tv_nsec != now->st_mtim.tv_nsec);
}

/* The bytes, or the number of the reason to refuse them. `status` is kept up to date. */
static PyObject *contents(int descriptor, Py_ssize_t limit, struct stat *status)
{
    const struct stat before = *status;
    if (before.st_size > limit)
        return PyLong_FromLong(TOO_LARGE);
    PyObject *data = read_piece(descriptor, (Py_ssize_t)before.st_size, status);
    if (data && PyBytes_Size(data) != before.st_size)
        data = with_rest(data, descriptor, limit, status);
    if (!data || (PyBytes_Size(data) <= limit && !was_written(&before, status)))
        return data;
    int outcome = PyBytes_Size(data) > limit ? TOO_LARGE : CHANGED;
    Py_DECREF(data);
    return PyLong_FromLong(outcome);
}

/* Dates after the year 2262 do not fit in 64 bits. */
static PyObject *nanoseconds(struct timespec time)
{
    const long long seconds = time.tv_sec, billion = 1000000000;
    if (llabs(seconds) < 9 * billion)
        return PyLong_FromLongLong(seconds * billion + time.tv_nsec);
    PyObject *whole = PyLong_FromLongLong(seconds);
    PyObject *scaled = whole ? PyObject_CallMethod(whole, "__mul__", "L", billion) : NULL;
    PyObject *sum = scaled ? PyObject_CallMethod(scaled, "__add__", "l", time.tv_nsec) : NULL;
    Py_XDECREF(whole);
    Py_XDECREF(scaled);
    return sum;
}

static PyObject *py_read_whole(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *name;
    Py_ssize_t limit;
    if (!PyArg_ParseTuple(args, "O&n", PyUnicode_FSConverter, &name, &limit))
        return NULL;
    struct stat status;
    int descriptor = open_whole(PyBytes_AsString(name), &status);
    Py_DECREF(name);
    if (descriptor < 0)
        return NULL;
    PyObject *data = contents(descriptor, limit, &status);
    PyThreadState *thread = PyEval_SaveThread();
    close(descriptor);
    PyEval_RestoreThread(thread);
    if (!data)
        return NULL;
    return Py_BuildValue("N(LNNIIIK)", data, (long long)status.st_size, nanoseconds(status.st_mtim),
                         nanoseconds(status.st_ctim), (unsigned)status.st_mode,
                         (unsigned)status.st_uid, (unsigned)status.st_gid,
                         (unsigned long long)status.st_nlink);
}

static PyMethodDef METHODS[] = {
    {"read_whole", py_read_whole, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

int add_whole(PyObject *module)
{
    if (PyModule_AddIntConstant(module, "TOO_LARGE", TOO_LARGE) < 0)
        return -1;
    return PyModule_AddFunctions(module, METHODS);
}
