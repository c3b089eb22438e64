#define PY_SSIZE_T_CLEAN
#include "mapped.h"

#include <errno.h>
#include <sys/mman.h>

#include "entries.h"
#include "guard.h"

typedef struct {
    PyObject_HEAD
    char *bytes;
    Py_ssize_t size;
    int slot;
} Mapped;

static PyObject *mapped_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    int descriptor, slot;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "in", &descriptor, &size))
        return NULL;
    char *bytes = mmap(NULL, (size_t)size, PROT_READ, MAP_SHARED, descriptor, 0);
    if (bytes == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);
    Mapped *self = NULL;
    if ((slot = add_entry(bytes, (size_t)size)) < 0) {
        errno = ENOMEM;
        PyErr_SetFromErrno(PyExc_OSError);
    } else if (!(self = (Mapped *)PyType_GenericAlloc(type, 0)))
        remove_entry(slot);
    if (!self) {
        munmap(bytes, (size_t)size);
        return NULL;
    }
    self->bytes = bytes;
    self->size = size;
    self->slot = slot;
    return (PyObject *)self;
}

static void mapped_free(PyObject *object)
{
    Mapped *self = (Mapped *)object;
    PyTypeObject *type = Py_TYPE(object);
    remove_entry(self->slot);
    munmap(self->bytes, (size_t)self->size);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}

static int mapped_buffer(PyObject *object, Py_buffer *view, int flags)
{
    Mapped *self = (Mapped *)object;
    return PyBuffer_FillInfo(view, object, self->bytes, self->size, 1, flags);
}

static PyObject *py_guarded(PyObject *Py_UNUSED(module), PyObject *work)
{
    begin_guard();
    PyObject *result = PyObject_CallNoArgs(work);
    end_guard();
    return result;
}

static PyObject *py_enter_database(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    enter_database();
    Py_RETURN_NONE;
}

static PyObject *py_leave_database(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    leave_database();
    Py_RETURN_NONE;
}

static PyObject *py_losses(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    return PyLong_FromLong(losses);
}

static PyObject *py_count_a_loss(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    losses++;
    Py_RETURN_NONE;
}

static PyMethodDef METHODS[] = {
    {"guarded", py_guarded, METH_O, NULL},
    {"enter_database", py_enter_database, METH_NOARGS, NULL},
    {"leave_database", py_leave_database, METH_NOARGS, NULL},
    {"losses", py_losses, METH_NOARGS, NULL},
    {"count_a_loss", py_count_a_loss, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot SLOTS[] = {
    {Py_tp_new, mapped_new},
    {Py_tp_dealloc, mapped_free},
    {Py_bf_getbuffer, mapped_buffer},
    {0, NULL},
};

static PyType_Spec SPEC = {
    .name = "feedline.storage._kernel.Mapped",
    .basicsize = sizeof(Mapped),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots = SLOTS,
};

int add_mapped(PyObject *module)
{
    PyObject *type = PyType_FromSpec(&SPEC);
    int outcome = type ? PyModule_AddObjectRef(module, "Mapped", type) : -1;
    Py_XDECREF(type);
    return outcome < 0 ? outcome : PyModule_AddFunctions(module, METHODS);
}
