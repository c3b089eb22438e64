#define _XOPEN_SOURCE 700
#include "guard.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>

enum { AHEAD = 8, CACHE_LINE = 64, PREFETCHED = 256 };

/* Where a thread that is copying goes on after a fault. Not _Thread_local, whose first use in a
 * thread may allocate, as a handler must not. */
static pthread_key_t escape;
static bool has_escape;
static struct sigaction previous;
static int guards;

static void on_bus_error(int number, siginfo_t *info, void *context)
{
    (void)context;
    bool is_fault = info->si_code > 0;
    sigjmp_buf *target = pthread_getspecific(escape);
    if (target && is_fault)
        siglongjmp(*target, 1);
    /* It is someone else's. A fault will come again by itself. */
    sigaction(number, &previous, NULL);
    if (!is_fault)
        raise(number);
}

bool can_guard(void)
{
    sigset_t blocked;
    return pthread_sigmask(SIG_BLOCK, NULL, &blocked) == 0 && !sigismember(&blocked, SIGBUS);
}

void begin_guard(void)
{
    has_escape = has_escape || pthread_key_create(&escape, NULL) == 0;
    /* Unless the signal is left unblocked, each copy would need a system call to save the mask. */
    struct sigaction ours = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_NODEFER};
    struct sigaction found;
    sigemptyset(&ours.sa_mask);
    if (has_escape && sigaction(SIGBUS, &ours, &found) == 0 && found.sa_sigaction != on_bus_error)
        previous = found;
    guards++;
}

void end_guard(void)
{
    struct sigaction found;
    if (--guards == 0 && sigaction(SIGBUS, NULL, &found) == 0 && found.sa_sigaction == on_bus_error)
        sigaction(SIGBUS, &previous, NULL);
}

static void prefetch(const char *file, const Range *range)
{
    for (int64_t at = range->start; at < range->stop && at < range->start + PREFETCHED;
         at += CACHE_LINE)
        __builtin_prefetch(file + at);
}

/* Apart, so that none of its variables lives across the jump. */
__attribute__((noinline)) static bool copy(const Mapping *mapping, const Range *range,
                                           const Range *end)
{
    for (const Range *ahead = range; range < end; range++) {
        for (; ahead < end && ahead - range < AHEAD; ahead++) {
            if (ahead->stop > mapping->size)
                return false;
            prefetch(mapping->bytes, ahead);
        }
        memcpy(range->bytes, mapping->bytes + range->start, (size_t)(range->stop - range->start));
    }
    return true;
}

bool copy_guarded(const Mapping *mapping, const Range *range, const Range *end)
{
    sigjmp_buf target;
    volatile bool is_whole = false;
    if (!has_escape)
        return false;
    if (sigsetjmp(target, 0) == 0)
        is_whole = pthread_setspecific(escape, &target) == 0 && copy(mapping, range, end);
    pthread_setspecific(escape, NULL);
    return is_whole;
}
