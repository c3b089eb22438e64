/* Whole files on a disk, each with the status that it had from first to last. */
#pragma once
#include <Python.h>

/* Adds `read_whole` to the module. Returns -1 with an exception set. */
int add_whole(PyObject *module);
