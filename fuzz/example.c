/* Any bytes as an Example: every entry is found and decoded, and every span is read. */
#include <stdlib.h>

#include "example.h"

static volatile uint8_t sink;

static void touch(Span span)
{
    for (; span.at < span.end; span.at++)
        sink = *span.at;
}

/* Python cuts the items by the forms, so the two must agree. */
static void check(const Column *column, bool is_list, size_t entries)
{
    size_t counts[KINDS] = {0}, features = is_list ? 0 : entries;
    for (size_t n = 0; is_list && n < entries; n++)
        features += (size_t)((const int64_t *)column->steps.data)[n];
    if (column->forms.size != features * sizeof(Form))
        abort();
    for (size_t n = 0; n < features; n++) {
        Form form = ((const Form *)column->forms.data)[n];
        counts[form.kind] += (size_t)form.count;
    }
    if (counts[NO_KIND] || counts[STRINGS] * sizeof(Span) != column->items[STRINGS].size ||
        counts[FLOATS] * sizeof(float) != column->items[FLOATS].size ||
        counts[INTS] * sizeof(int64_t) != column->items[INTS].size)
        abort();
    for (size_t n = 0; n < counts[STRINGS]; n++)
        touch(((const Span *)column->items[STRINGS].data)[n]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Vector found = {0};
    Problem problem = find_entries((Span){data, data + size}, &found);
    for (int is_list = 0; !problem && is_list < 2; is_list++) {
        Column column = {0};
        size_t count = found.size / sizeof(Entry), done = 0;
        for (; done < count; done++) {
            Entry entry = ((Entry *)found.data)[done];
            touch(entry.key);
            if (read_entry(entry.message, is_list, &column))
                break;
        }
        if (done == count)
            check(&column, is_list, count);
        free_column(&column);
    }
    free(found.data);
    return 0;
}
