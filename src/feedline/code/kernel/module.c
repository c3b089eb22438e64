/* Seeds Mersenne Twisters as Python and NumPy do. _kernel.pyi describes the call.
 *
 * Each word of a state depends on the one before, so seeding one generator leaves the processor
 * mostly waiting. Here the states for many keys are made side by side, in vectors.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

/* Keys come in groups that fill a vector. While one group waits for its products, others run. */
enum { WORDS = 624, WIDTH = 8, GROUPS = 4, KEYS = WIDTH * GROUPS };

typedef uint32_t Words[WORDS];
typedef uint32_t Lanes __attribute__((vector_size(4 * WIDTH)));

typedef struct {
    int32_t used;
    Words words;
} PythonState;

typedef struct {
    Words words;
    int32_t used;
} NumPyState;

/* All these are guarded by the GIL. The latest keys stay, with their states. */
static Lanes making[GROUPS][WORDS];
static uint64_t keys[KEYS];
static size_t key_count;
static Words for_python[KEYS], for_numpy[KEYS];

#define STIRRED(word, factor) (((word) ^ (word) >> 30) * (uint32_t)(factor))
#define FOLLOWING(word, at) (STIRRED(word, 1812433253) + (at))

INLINE void hand_over(Words *restrict states)
{
    for (int group = 0; group < GROUPS; group++) {
        const uint32_t *words = (const uint32_t *)making[group];
        for (int at = 0; at < WORDS; at++)
            for (int lane = 0; lane < WIDTH; lane++)
                states[group * WIDTH + lane][at] = words[at * WIDTH + lane];
    }
}

INLINE void make_numpy_states(void)
{
    Lanes word[GROUPS];
    for (int n = 0; n < KEYS; n++)
        word[n / WIDTH][n % WIDTH] = (uint32_t)(keys[n] >> 32);
    for (uint32_t at = 0; at < WORDS; at++)
        for (int group = 0; group < GROUPS; group++) {
            making[group][at] = word[group];
            word[group] = FOLLOWING(word[group], at + 1);
        }
    hand_over(for_numpy);
}

/* Python mixes a key's halves by turns into a fixed state, and then stirs that once more. Each of
 * the two rounds runs from the second word to the last, and then comes back to the second. */
INLINE void make_python_states(void)
{
    uint32_t fixed = 19650218;
    Lanes word[GROUPS], added[2][GROUPS];
    for (int n = 0; n < KEYS; n++) {
        uint32_t low = (uint32_t)keys[n], high = (uint32_t)(keys[n] >> 32);
        word[n / WIDTH][n % WIDTH] = fixed;
        added[1][n / WIDTH][n % WIDTH] = low;
        added[0][n / WIDTH][n % WIDTH] = high ? high + 1 : low; /* A small key has one half. */
    }
    for (uint32_t at = 1; at < WORDS; at++) {
        fixed = FOLLOWING(fixed, at);
        for (int group = 0; group < GROUPS; group++) {
            word[group] = (fixed ^ STIRRED(word[group], 1664525)) + added[at % 2][group];
            making[group][at] = word[group];
        }
    }
    for (int group = 0; group < GROUPS; group++) {
        word[group] = (making[group][1] ^ STIRRED(word[group], 1664525)) + added[0][group];
        making[group][1] = word[group];
    }
    for (uint32_t step = 2; step <= WORDS; step++) {
        uint32_t at = step < WORDS ? step : 1;
        for (int group = 0; group < GROUPS; group++) {
            word[group] = (making[group][at] ^ STIRRED(word[group], 1566083941)) - at;
            making[group][at] = word[group];
        }
    }
    hand_over(for_python);
    for (int n = 0; n < KEYS; n++)
        for_python[n][0] = 0x80000000;
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) static void make_states_with_avx2(void)
{
    make_python_states();
    make_numpy_states();
}
#endif

static void make_states(void)
{
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) {
        make_states_with_avx2();
        return;
    }
#endif
    make_python_states();
    make_numpy_states();
}

static void seed(PythonState *python, NumPyState *numpy, const char *all, size_t count, size_t row)
{
    size_t n = row % KEYS, first = row - n;
    if (n >= key_count || memcmp(&keys[n], all + 8 * row, 8)) {
        key_count = count - first < KEYS ? count - first : KEYS;
        memcpy(keys, all + 8 * first, 8 * key_count);
        make_states();
    }
    memcpy(python->words, for_python[n], sizeof(Words));
    memcpy(numpy->words, for_numpy[n], sizeof(Words));
    python->used = numpy->used = WORDS;
}

static PyObject *py_seed(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer python, numpy;
    const char *all;
    Py_ssize_t size, row;
    if (!PyArg_ParseTuple(args, "w*w*y#n", &python, &numpy, &all, &size, &row))
        return NULL;
    bool fits = python.len == sizeof(PythonState) && numpy.len == sizeof(NumPyState) && row >= 0 &&
                row < size / 8;
    if (fits)
        seed(python.buf, numpy.buf, all, (size_t)size / 8, (size_t)row);
    else
        PyErr_SetString(PyExc_ValueError, "it takes two whole states, and the row of a key");
    PyBuffer_Release(&python);
    PyBuffer_Release(&numpy);
    return fits ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef METHODS[] = {
    {"seed", py_seed, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef MODULE = {
    PyModuleDef_HEAD_INIT,
    .m_name = "feedline.code._kernel",
    .m_methods = METHODS,
};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModule_Create(&MODULE); }
