/* The header of a tar's member. _kernel.pyi describes the call. */
#pragma once
#include <Python.h>

PyObject *py_tar_header(PyObject *module, PyObject *block);
