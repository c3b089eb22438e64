/* Calls on many slices of one buffer. _kernel.pyi describes them. */
#pragma once
#include <Python.h>

PyObject *py_strings(PyObject *module, PyObject *args);
PyObject *py_texts(PyObject *module, PyObject *args);
PyObject *py_first_lines(PyObject *module, PyObject *args);
PyObject *py_new_forms(PyObject *module, PyObject *args);
PyObject *py_message_pack(PyObject *module, PyObject *args);
