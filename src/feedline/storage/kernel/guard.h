/* Copies from a mapped file, which raise SIGBUS if it has shrunk or its disk fails. */
#pragma once
#include "reading.h"

/* False in a thread that blocks SIGBUS, where a fault would end the process. */
bool can_guard(void);

/* Between these, SIGBUS is caught. They nest, and one thread at a time may call them. */
void begin_guard(void);
void end_guard(void);

/* False if some of the bytes were not there. */
bool copy_guarded(const Mapping *mapping, const Range *range, const Range *end);
