/* Where the cache's entries are mapped, which tells their faults from others'. */
#pragma once
#include <stddef.h>

/* One thread at a time may call these two. The slot is -1 if there is none left. */
int add_entry(char *bytes, size_t size);
void remove_entry(int slot);

/* The start and size of the mapping that holds an address, or NULL. Safe in a signal's handler. */
char *entry_at(const void *address, size_t *size);
