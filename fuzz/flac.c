/* Any bytes as FLAC's frames, after two that choose the stream. Checksums would turn nearly every
 * change away, but a frame is decoded before its checksum is known. */
#include <stdlib.h>

#include "flac.h"

enum { BLOCK = 256, WANTED = 300 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static bool is_prepared;
    if (!is_prepared)
        flac_prepare(), is_prepared = true;
    if (size < 2)
        return 0;
    Stream stream = {data[0] % FLAC_MAX_CHANNELS + 1, data[1] % FLAC_MAX_BITS + 1, BLOCK};
    data += 2, size -= 2;
    int32_t *room = malloc(sizeof *room * stream.channels * BLOCK);
    float *values = malloc(sizeof *values * stream.channels * WANTED);
    Place place;
    if (flac_find(stream, data, size, room, &place)) {
        Target target = {values, place.sample + 100, WANTED};
        Place next = flac_decode(stream, data, size, room, place, target);
        if (next.offset <= place.offset || next.offset > size || next.sample <= place.sample)
            abort();
    }
    free(room);
    free(values);
    return 0;
}
