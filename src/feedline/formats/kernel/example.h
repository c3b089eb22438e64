/* TensorFlow's Example and SequenceExample.
 *
 * An Example is a SequenceExample with no feature lists, so one parser reads both. It follows
 * protobuf's rules: unknown fields are passed over, and a message that comes in several pieces is
 * their sum.
 */
#pragma once
#include "protobuf.h"

extern const char NO_MEMORY[]; /* The one problem that is not the input's fault. */

/* Bytes that grow. It starts as zeros, and its owner frees `data`. */
typedef struct {
    void *data;
    size_t size, capacity;
} Vector;

typedef struct {
    Span key, message;
    bool is_list; /* A feature list, with a feature for each step. */
} Entry;

typedef enum { NO_KIND, STRINGS, FLOATS, INTS, KINDS } Kind; /* Also the fields of a Feature. */

typedef struct {
    int64_t kind, count;
} Form;

/* The features of many entries, laid end to end. */
typedef struct {
    Vector steps;        /* For each feature list, as int64, how many features it has. */
    Vector forms;        /* For each feature, a Form. */
    Vector items[KINDS]; /* Spans; floats as they are stored; and int64. */
} Column;

/* Appends an Entry for each of a record's features and feature lists. A key may repeat. */
Problem find_entries(Span record, Vector *entries);

Problem read_entry(Span message, bool is_list, Column *column);

void free_column(Column *column);
