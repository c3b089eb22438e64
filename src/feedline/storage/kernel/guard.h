/* Reads of a mapped file, which raise SIGBUS if it has shrunk or its disk fails. */
#pragma once
#include <stdatomic.h>

#include "reading.h"

/* False in a thread that blocks SIGBUS, where a fault would end the process. */
bool can_guard(void);

/* Between these, SIGBUS is caught. They nest, and one thread at a time may call them. An entry of
 * the cache that faults becomes zeros, and counts among the losses. */
void begin_guard(void);
void end_guard(void);
extern atomic_long losses;

/* Likewise, and so does any page that faults in this thread: SQLite maps its log's index itself. */
void enter_database(void);
void leave_database(void);

/* False if some of the bytes were not there. */
bool copy_guarded(const Mapping *mapping, const Range *range, const Range *end);
