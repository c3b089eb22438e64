#include "entries.h"

#include <stdatomic.h>
#include <stdint.h>

enum { MAX_ENTRIES = 1 << 16 }; /* More mappings than Linux allows a process. */

/* A signal's handler reads these in any thread, so they never move and take no lock. */
static struct {
    _Atomic(char *) bytes;
    size_t size;
    int next_free;
} entries[MAX_ENTRIES];
static atomic_int used;
static int first_free = -1;

int add_entry(char *bytes, size_t size)
{
    int slot = first_free;
    if (slot >= 0)
        first_free = entries[slot].next_free;
    else if (used < MAX_ENTRIES)
        slot = used++;
    else
        return -1;
    entries[slot].size = size;
    entries[slot].bytes = bytes;
    return slot;
}

void remove_entry(int slot)
{
    entries[slot].bytes = NULL;
    entries[slot].next_free = first_free;
    first_free = slot;
}

char *entry_at(const void *address, size_t *size)
{
    for (int slot = 0; slot < used; slot++) {
        char *bytes = entries[slot].bytes;
        *size = entries[slot].size;
        if (bytes && (uintptr_t)address - (uintptr_t)bytes < *size && bytes == entries[slot].bytes)
            return bytes;
    }
    return NULL;
}
