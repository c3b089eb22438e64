#include "highway.h"

enum { LANES = 4, PACKET = 32 };

typedef struct {
    uint64_t v0[LANES], v1[LANES], mul0[LANES], mul1[LANES];
} State;

static inline uint64_t swap_halves(uint64_t lane)
{
    return lane >> 32 | lane << 32;
}

/* Moves the best mixed bytes of each pair of lanes to where the next products take them. */
static inline void add_zipped(uint64_t *restrict sums, const uint64_t *restrict lanes)
{
    static const uint8_t ORDER[16] = {3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7};
    uint8_t zipped[PACKET];
    for (int n = 0; n < PACKET; n++)
        zipped[n] = ((const uint8_t *)lanes)[(n & 16) + ORDER[n & 15]];
    for (int n = 0; n < LANES; n++)
        sums[n] += (uint64_t)number_at((const char *)zipped, n);
}

static inline void update(State *state, const void *packet)
{
    for (int n = 0; n < LANES; n++) {
        state->v1[n] += state->mul0[n] + (uint64_t)number_at(packet, n);
        state->mul0[n] ^= (state->v1[n] & UINT32_MAX) * (state->v0[n] >> 32);
        state->v0[n] += state->mul1[n];
        state->mul1[n] ^= (state->v0[n] & UINT32_MAX) * (state->v1[n] >> 32);
    }
    add_zipped(state->v0, state->v1);
    add_zipped(state->v1, state->v0);
}

#if defined(__x86_64__)
#include <immintrin.h>

/* The same as `update` for each whole packet. It returns where it stopped. */
__attribute__((target("avx2"))) static const uint8_t *update_avx2(State *state, Span data)
{
    const __m256i order = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7));
    struct {
        __m256i v0, v1, mul0, mul1;
    } s;
    memcpy(&s, state, sizeof s);
    for (; span_size(data) >= PACKET; data.at += PACKET) {
        __m256i packet = _mm256_loadu_si256((const void *)data.at);
        s.v1 = _mm256_add_epi64(s.v1, _mm256_add_epi64(s.mul0, packet));
        s.mul0 = _mm256_xor_si256(s.mul0, _mm256_mul_epu32(s.v1, _mm256_srli_epi64(s.v0, 32)));
        s.v0 = _mm256_add_epi64(s.v0, s.mul1);
        s.mul1 = _mm256_xor_si256(s.mul1, _mm256_mul_epu32(s.v0, _mm256_srli_epi64(s.v1, 32)));
        s.v0 = _mm256_add_epi64(s.v0, _mm256_shuffle_epi8(s.v1, order));
        s.v1 = _mm256_add_epi64(s.v1, _mm256_shuffle_epi8(s.v0, order));
    }
    memcpy(state, &s, sizeof s);
    return data.at;
}
#endif

/* For the last 1 to 31 bytes. */
static void update_with_rest(State *state, Span rest)
{
    size_t size = span_size(rest), odd = size & 3;
    for (int n = 0; n < LANES; n++) {
        uint32_t low = (uint32_t)state->v1[n], high = (uint32_t)(state->v1[n] >> 32);
        low = low << size | low >> (32 - size);
        high = high << size | high >> (32 - size);
        state->v0[n] += (uint64_t)size << 32 | size;
        state->v1[n] = (uint64_t)high << 32 | low;
    }
    uint8_t packet[PACKET] = {0};
    memcpy(packet, rest.at, size - odd);
    if (size >= 16) {
        memcpy(packet + PACKET - 4, rest.end - 4, 4);
    } else if (odd) {
        const uint8_t *last = rest.end - odd;
        packet[16] = last[0];
        packet[17] = last[odd / 2];
        packet[18] = last[odd - 1];
    }
    update(state, packet);
}

uint64_t riegeli_hash(Span data)
{
    static const char KEY[] = "Riegeli/records\nRiegeli/records\n";
    State state = {
        .mul0 = {0xdbe6d5d5fe4cce2f, 0xa4093822299f31d0, 0x13198a2e03707344, 0x243f6a8885a308d3},
        .mul1 = {0x3bd39e10cb0ef593, 0xc0acf169b5f18a8c, 0xbe5466cf34e90c6c, 0x452821e638d01377},
    };
    for (int n = 0; n < LANES; n++) {
        state.v0[n] = state.mul0[n] ^ (uint64_t)number_at(KEY, n);
        state.v1[n] = state.mul1[n] ^ swap_halves((uint64_t)number_at(KEY, n));
    }
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2"))
        data.at = update_avx2(&state, data);
#endif
    for (; span_size(data) >= PACKET; data.at += PACKET)
        update(&state, data.at);
    if (span_size(data))
        update_with_rest(&state, data);
    for (int round = 0; round < 4; round++) {
        uint64_t permuted[LANES];
        for (int n = 0; n < LANES; n++)
            permuted[n] = swap_halves(state.v0[n ^ 2]);
        update(&state, permuted);
    }
    return state.v0[0] + state.v1[0] + state.mul0[0] + state.mul1[0];
}
