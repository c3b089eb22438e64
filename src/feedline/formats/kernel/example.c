#include "example.h"

#include <stdlib.h>
#include <string.h>

#define FIRST TAG(1, SIZED)
#define SECOND TAG(2, SIZED)

const char NO_MEMORY[] = "there is no memory for it";

static const size_t ITEM_BYTES[KINDS] = {0, sizeof(Span), sizeof(float), sizeof(int64_t)};
static const uint64_t UNPACKED[KINDS] = {0, FIRST, TAG(1, FIXED32), TAG(1, VARINT)};

/* Where that many more bytes may be written, or NULL. */
static void *reserve(Vector *vector, size_t more, Problem *problem)
{
    if (!vector->data || more > vector->capacity - vector->size) {
        size_t capacity = 2 * vector->size + more + 4096;
        void *data = realloc(vector->data, capacity);
        if (!data) {
            *problem = NO_MEMORY;
            return NULL;
        }
        *vector = (Vector){data, vector->size, capacity};
    }
    return (char *)vector->data + vector->size;
}

static void append(Vector *vector, const void *bytes, size_t size, Problem *problem)
{
    void *room = reserve(vector, size, problem);
    if (room) {
        memcpy(room, bytes, size);
        vector->size += size;
    }
}

static void add_entry(Span message, bool is_list, Vector *entries, Problem *problem)
{
    Entry entry = {{message.at, message.at}, message, is_list};
    for (Field field; next_field(&message, &field, problem);)
        if (field.tag == FIRST)
            entry.key = field.value;
    append(entries, &entry, sizeof entry, problem);
}

Problem find_entries(Span record, Vector *entries)
{
    Problem problem = NULL;
    bool is_example = !span_size(record);
    for (Field map; next_field(&record, &map, &problem);) {
        if (map.tag != FIRST && map.tag != SECOND)
            continue;
        is_example = true;
        for (Field entry; next_field(&map.value, &entry, &problem);)
            if (entry.tag == FIRST)
                add_entry(entry.value, map.tag == SECOND, entries, &problem);
    }
    return problem || is_example ? problem : "it has only other fields";
}

/* Values that are unpacked have the bytes that they would have when packed. */
static void add_items(Span packed, Form *form, Column *column, Problem *problem)
{
    Vector *items = &column->items[form->kind];
    size_t before = items->size, size = span_size(packed);
    if (form->kind == STRINGS) {
        append(items, &packed, sizeof packed, problem);
    } else if (form->kind == INTS) {
        uint64_t *room = reserve(items, size * sizeof *room, problem);
        items->size += room ? read_varints(packed, room, problem) * sizeof *room : 0;
    } else if (size % sizeof(float)) {
        *problem = "a list ends inside a float";
    } else {
        append(items, packed.at, size, problem);
    }
    form->count += (int64_t)((items->size - before) / ITEM_BYTES[form->kind]);
}

/* Adds a piece of a Feature to the pieces before it, unless it is of another kind. */
static void add_piece(Span feature, Form *form, Column *column, Problem *problem)
{
    for (Field list; next_field(&feature, &list, problem);) {
        int64_t kind = (int64_t)(list.tag >> 3);
        if ((list.tag & 7) != SIZED || kind >= KINDS)
            continue;
        if (kind != form->kind) {
            column->items[form->kind].size -= (size_t)form->count * ITEM_BYTES[form->kind];
            *form = (Form){kind, 0};
        }
        for (Field items; next_field(&list.value, &items, problem);)
            if (items.tag == FIRST || items.tag == UNPACKED[kind])
                add_items(items.value, form, column, problem);
    }
}

static int64_t add_steps(Span list, Column *column, Problem *problem)
{
    int64_t steps = 0;
    for (Field step; next_field(&list, &step, problem);) {
        if (step.tag != FIRST)
            continue;
        Form form = {NO_KIND, 0};
        add_piece(step.value, &form, column, problem);
        append(&column->forms, &form, sizeof form, problem);
        steps++;
    }
    return steps;
}

Problem read_entry(Span message, bool is_list, Column *column)
{
    Problem problem = NULL;
    Form form = {NO_KIND, 0};
    int64_t steps = 0;
    for (Field piece; next_field(&message, &piece, &problem);) {
        if (piece.tag == SECOND && is_list)
            steps += add_steps(piece.value, column, &problem);
        else if (piece.tag == SECOND)
            add_piece(piece.value, &form, column, &problem);
    }
    if (is_list)
        append(&column->steps, &steps, sizeof steps, &problem);
    else
        append(&column->forms, &form, sizeof form, &problem);
    return problem;
}

void free_column(Column *column)
{
    free(column->steps.data);
    free(column->forms.data);
    for (int kind = 0; kind < KINDS; kind++)
        free(column->items[kind].data);
}
