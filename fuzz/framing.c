/* Any bytes as a stream of TFRecords, which are framed and then packed for their checksum. */
#include <stdlib.h>

#include "message_pack.h"
#include "tfrecord.h"

/* Into no more room than slices.c gives it, so that the sanitizer sees a byte too many. */
static void pack(uint64_t label, Span record, size_t tail)
{
    uint8_t *room = malloc(MOST_TAGS + span_size(record));
    put_count(room, (uint32_t)label);
    if (memcmp(put_record(room, label, record, tail) - tail, record.end - tail, tail))
        abort();
    free(room);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static bool is_prepared;
    if (!is_prepared)
        tfrecord_prepare(), is_prepared = true;
    if (size < 8)
        return 0;
    /* The first bytes choose a label, a limit and a tail. */
    uint64_t label = load_little_endian(data), limit = data[0] & 1 ? UINT64_MAX : data[1];
    Span text = {data + 8, data + size};
    pack(label, text, label % (span_size(text) + 1));
    for (size_t framed; (framed = first_tfrecord(text, limit)); text.at += framed) {
        if (framed > span_size(text) || framed - TFRECORD_HEADER - TFRECORD_FOOTER > limit)
            abort();
        pack(label, (Span){text.at + TFRECORD_HEADER, text.at + framed}, TFRECORD_FOOTER);
    }
    return 0;
}
