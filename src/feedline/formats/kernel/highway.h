/* HighwayHash, with which Riegeli files, and so ArrayRecord's, check their chunks. */
#pragma once
#include "span.h"

uint64_t riegeli_hash(Span data);
