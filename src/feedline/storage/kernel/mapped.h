/* The part of the module that maps the cache's entries. */
#pragma once
#include <Python.h>

int add_mapped(PyObject *module);
