/* Decodes FLAC's frames (RFC 9639), of up to 24 bits. Any bytes are safe to pass. */
#ifndef FEEDLINE_FLAC_H
#define FEEDLINE_FLAC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { FLAC_MAX_CHANNELS = 8, FLAC_MAX_BITS = 24, FLAC_MAX_BLOCK = 65535 };

/* What the file's STREAMINFO says. Every frame must agree with it. */
typedef struct {
    int channels, bits, max_block;
} Stream;

/* A frame's offset in some bytes, and the number of its first sample. */
typedef struct {
    size_t offset;
    int64_t sample;
} Place;

/* `count` samples from `first` on, with their channels side by side. */
typedef struct {
    float *values;
    int64_t first, count;
} Target;

/* Once, before any other call. */
void flac_prepare(void);

/* The first frame that lies whole in the bytes, and has the right checksums. `room` holds
 * `channels * max_block` numbers. */
bool flac_find(Stream stream, const uint8_t *bytes, size_t size, int32_t *room, Place *found);

/* Decodes the frames from `place` on until the target is full, or a frame is damaged, out of order
 * or cut short. Returns the place after the last good one. */
Place flac_decode(Stream stream, const uint8_t *bytes, size_t size, int32_t *room, Place place,
                  Target target);

#endif
