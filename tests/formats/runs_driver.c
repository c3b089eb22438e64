/* Runs runs.c under sanitizers, with buffers of exactly the stated sizes. */
#include <assert.h>
#include <stdlib.h>

#include "runs.h"

enum { ROUNDS = 20000, MOST_SIDE = 7, MOST_TEXT = 40 };

/* Any runs may be passed. Those that add up must give the mask that a plain loop gives. */
static bool draws(const int64_t *runs, ptrdiff_t count, int height, int width)
{
    uint8_t *mask = calloc(height, width);
    bool is_drawn = draw_runs(runs, count, mask, height, width);
    int at = 0;
    for (ptrdiff_t n = 0; is_drawn && n < count; n++)
        for (int64_t rest = runs[n]; rest; rest--, at++)
            assert(mask[at % height * width + at / height] == n % 2);
    assert(!is_drawn || at == height * width);
    free(mask);
    return is_drawn;
}

static void try_runs(int height, int width)
{
    static const int64_t WRONG[] = {-1, INT64_MIN, INT64_MAX, MOST_SIDE * MOST_SIDE + 1};
    int count = 1 + rand() % 9, rest = height * width;
    int64_t *runs = malloc(count * sizeof *runs);
    for (int n = 0; n < count; rest -= runs[n++])
        runs[n] = n == count - 1 ? rest : rand() % (rest + 1);
    assert(draws(runs, count, height, width));
    int64_t *one = runs + rand() % count;
    *one = rand() % 2 ? *one + 1 : WRONG[rand() % 4];
    assert(!draws(runs, count, height, width));
    free(runs);
}

static void try_text(int height, int width)
{
    /* Short numbers, numbers that overflow, or any bytes. */
    static const int FIRST[] = {'0', 'O', 0}, SPREAD[] = {4, 33, 256};
    int size = 1 + rand() % MOST_TEXT, kind = rand() % 3;
    uint8_t *text = malloc(size);
    int64_t *runs = malloc(size * sizeof *runs);
    for (int n = 0; n < size; n++)
        text[n] = (uint8_t)(FIRST[kind] + rand() % SPREAD[kind]);
    ptrdiff_t count = parse_runs(text, size, runs);
    assert(-1 <= count && count <= size);
    draws(runs, count, height, width);
    free(text), free(runs);
}

int main(void)
{
    for (int round = 0; round < ROUNDS; round++) {
        int height = 1 + rand() % MOST_SIDE, width = 1 + rand() % MOST_SIDE;
        try_runs(height, width);
        try_text(height, width);
    }
    return 0;
}
