#include "paths.h"

static const Path PATHS[] = {
#if defined(HAVE_AVX2)
    {"avx2", avx2_across_rgb, avx2_down, avx2_retouch, avx2_warp},
#elif defined(HAVE_NEON)
    {"neon", neon_across_rgb, neon_down, portable_retouch, neon_warp},
#endif
    {"portable", portable_across_rgb, portable_down, portable_retouch, portable_warp},
    {0},
};

const Path *usable_paths(void)
{
#if defined(HAVE_AVX2)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2"))
        return PATHS + 1;
#endif
    return PATHS; /* Every 64-bit ARM processor has NEON. */
}
