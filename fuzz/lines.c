/* Any bytes as text: each line is measured and trimmed, and must stay within its bounds. */
#include <stdlib.h>

#include "lines.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    for (size_t start = 0; start <= size;) {
        size_t length = (size_t)first_line((Span){data + start, data + size}).length;
        if (length > size - start || (length < size - start && data[start + length] != '\n'))
            abort();
        Span line = {data + start, data + start + length};
        trim_line(&line);
        if (line.at < data + start || line.at > line.end || line.end > data + start + length)
            abort();
        start += length + 1;
    }
    return 0;
}
