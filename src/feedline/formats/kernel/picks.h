/* Calls on a few items each of many arrays. _kernel.pyi describes them. */
#pragma once
#include <Python.h>

PyObject *py_array_lengths(PyObject *module, PyObject *args);
PyObject *py_pick_numbers(PyObject *module, PyObject *args);
PyObject *py_pick_strings(PyObject *module, PyObject *args);
