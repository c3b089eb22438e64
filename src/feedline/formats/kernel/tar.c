#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "tar.h"

typedef struct {
    char name[100], mode[8], owner[8], group[8], size[12], date[12], checksum[8], kind, target[100];
    char magic[6], version[2], names[64], device[16], folder[155], padding[12];
} Header;

static bool is_space(char letter)
{
    return letter == ' ' || (letter >= '\t' && letter <= '\r');
}

/* Digits between spaces, up to a NUL. Anything else gives -1. */
static int64_t octal(const char *at, size_t size)
{
    const char *end = at + strnlen(at, size);
    int64_t number = 0;
    while (at < end && is_space(*at))
        at++;
    for (; at < end && *at >= '0' && *at <= '7'; at++)
        number = number * 8 + (*at - '0');
    while (at < end && is_space(*at))
        at++;
    return at == end ? number : -1;
}

/* The checksum counts its own bytes as spaces. Some archivers take bytes for signed numbers. */
static bool is_sound(const Header *header)
{
    Header blank = *header;
    memset(blank.checksum, ' ', sizeof blank.checksum);
    int32_t sum = 0, high = 0;
    for (const uint8_t *at = (const uint8_t *)&blank; at < (const uint8_t *)(&blank + 1); at++) {
        sum += *at;
        high += *at >> 7;
    }
    int64_t stated = octal(header->checksum, sizeof header->checksum);
    return stated >= 0 && (stated == sum || stated == sum - 256 * high);
}

static PyObject *name_of(const Header *header)
{
    char name[sizeof header->folder + 1 + sizeof header->name];
    size_t start = 0, size = strnlen(header->name, sizeof header->name);
    if (!memcmp(header->magic, "ustar", sizeof header->magic) && header->folder[0]) {
        memcpy(name, header->folder, start = strnlen(header->folder, sizeof header->folder));
        name[start++] = '/';
    }
    memcpy(name + start, header->name, size);
    return PyBytes_FromStringAndSize(name, (Py_ssize_t)(start + size));
}

static PyObject *refuse(void)
{
    PyErr_SetString(PyExc_ValueError, "this is no tar header");
    return NULL;
}

static PyObject *size_of(const Header *header)
{
    if ((uint8_t)header->size[0] == 0x80) /* GNU's binary form, for sizes of 8 GiB and more. */
        return PyObject_CallMethod((PyObject *)&PyLong_Type, "from_bytes", "y#s", header->size + 1,
                                   (Py_ssize_t)sizeof header->size - 1, "big");
    int64_t size = octal(header->size, sizeof header->size);
    return size < 0 ? refuse() : PyLong_FromLongLong(size);
}

PyObject *py_tar_header(PyObject *Py_UNUSED(module), PyObject *block)
{
    const char *bytes;
    Py_ssize_t length;
    if (!PyArg_Parse(block, "y#", &bytes, &length))
        return NULL;
    const Header *header = (const Header *)bytes;
    if (length < (Py_ssize_t)sizeof *header || !is_sound(header))
        return refuse();
    PyObject *size = size_of(header);
    return size ? Py_BuildValue("NNc", name_of(header), size, header->kind) : NULL;
}
