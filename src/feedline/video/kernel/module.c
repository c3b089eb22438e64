/* The kernel as a Python module: arguments are checked here. _kernel.pyi describes the call. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "colour.h"

enum { MAX_SIDE = 1 << 24 }; /* Keeps every product below within 64 bits. */

typedef struct {
    Py_buffer bytes;
    int stride;
} Plane;

static bool holds(const Plane *plane, int64_t last_row, int64_t last_column)
{
    return last_column < plane->stride && last_row * plane->stride + last_column < plane->bytes.len;
}

static const uint8_t *row_of(const Plane *plane, ptrdiff_t row)
{
    return (const uint8_t *)plane->bytes.buf + row * plane->stride;
}

/* Rows share colours in pairs. In an interlaced frame, a pair is two rows of one field. */
static int64_t colour_row(int64_t row, bool halved, bool interlaced)
{
    return !halved ? row : interlaced ? row / 4 * 2 + row % 2 : row / 2;
}

static PyObject *py_convert(PyObject *Py_UNUSED(module), PyObject *args)
{
    Plane y, u, v;
    Py_buffer out;
    Matrix m;
    int halved, interlaced, top, left, height, width;
    if (!PyArg_ParseTuple(args, "y*iy*iy*ipp(hhhhhh)(iiii)w*", &y.bytes, &y.stride, &u.bytes,
                          &u.stride, &v.bytes, &v.stride, &halved, &interlaced, &m.black, &m.luma,
                          &m.red_v, &m.green_u, &m.green_v, &m.blue_u, &top, &left, &height, &width,
                          &out))
        return NULL;
    int64_t bottom = (int64_t)top + height - 1, right = (int64_t)left + width - 1;
    int64_t lowest = colour_row(halved ? bottom | 1 : bottom, halved, interlaced);
    bool fits = top >= 0 && left >= 0 && height > 0 && width > 0 && bottom < MAX_SIDE &&
                right < MAX_SIDE && holds(&y, bottom, right) && holds(&u, lowest, right / 2) &&
                holds(&v, lowest, right / 2) && out.len == 3 * (int64_t)height * width;
    if (fits) {
        PyThreadState *thread = PyEval_SaveThread();
        for (ptrdiff_t row = top; row <= bottom; row++) {
            ptrdiff_t shared = colour_row(row, halved, interlaced);
            convert_row((uint8_t *)out.buf + 3 * (row - top) * width, row_of(&y, row),
                        row_of(&u, shared), row_of(&v, shared), left, width, m);
        }
        PyEval_RestoreThread(thread);
    } else {
        PyErr_SetString(PyExc_ValueError, "the box must lie within the planes, and fill `out`");
    }
    PyBuffer_Release(&y.bytes);
    PyBuffer_Release(&u.bytes);
    PyBuffer_Release(&v.bytes);
    PyBuffer_Release(&out);
    return fits ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef METHODS[] = {
    {"convert", py_convert, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef MODULE = {
    PyModuleDef_HEAD_INIT,
    .m_name = "feedline.video._kernel",
    .m_methods = METHODS,
};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModule_Create(&MODULE); }
