#define _DEFAULT_SOURCE
#include "guard.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "entries.h"

enum { AHEAD = 8, CACHE_LINE = 64, PREFETCHED = 256 };

/* Where a thread that is copying goes on after a fault. Not _Thread_local, whose first use in a
 * thread may allocate, as a handler must not. */
static pthread_key_t escape;
static bool has_escape;
static char in_database; /* Its address stands in for a place to go on. */
static struct sigaction previous;
static volatile sig_atomic_t has_passed_on;
static int guards;
static size_t page_size;

atomic_long losses;

static bool put_zeros(void *address, bool is_in_database)
{
    size_t size;
    int protection = PROT_READ;
    char *bytes = entry_at(address, &size);
    if (!bytes && is_in_database) {
        bytes = (char *)address - (uintptr_t)address % page_size;
        size = page_size;
        protection |= PROT_WRITE;
    }
    if (!bytes)
        return false;
    /* Before, for a thread that ends its work on zeros; after, for one that began meanwhile. */
    losses++;
    void *zeros = mmap(bytes, size, protection, MAP_FIXED | MAP_PRIVATE | MAP_ANON, -1, 0);
    losses++;
    return zeros != MAP_FAILED;
}

static void on_bus_error(int number, siginfo_t *info, void *context)
{
    (void)context;
    bool is_fault = info->si_code > 0;
    void *target = pthread_getspecific(escape);
    if (is_fault && target && target != &in_database)
        siglongjmp(*(sigjmp_buf *)target, 1);
    if (is_fault && put_zeros(info->si_addr, target))
        return;
    /* It is someone else's. A fault will come again by itself. A handler that was installed during
     * a guard hands it back here, and then no one wants it. */
    struct sigaction by_default = {.sa_handler = SIG_DFL};
    sigaction(number, has_passed_on ? &by_default : &previous, NULL);
    has_passed_on = true;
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
    page_size = page_size ? page_size : (size_t)sysconf(_SC_PAGESIZE);
    /* Unless the signal is left unblocked, each copy would need a system call to save the mask. */
    struct sigaction ours = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_NODEFER};
    struct sigaction found;
    sigemptyset(&ours.sa_mask);
    if (has_escape && sigaction(SIGBUS, &ours, &found) == 0 && found.sa_sigaction != on_bus_error) {
        previous = found;
        has_passed_on = false;
    }
    guards++;
}

void end_guard(void)
{
    struct sigaction found;
    if (--guards == 0 && sigaction(SIGBUS, NULL, &found) == 0 && found.sa_sigaction == on_bus_error)
        sigaction(SIGBUS, &previous, NULL);
}

void enter_database(void)
{
    if (guards) /* This comes once for each JPEG, so it spares the system call. */
        guards++;
    else
        begin_guard();
    if (has_escape)
        pthread_setspecific(escape, &in_database);
}

void leave_database(void)
{
    if (has_escape)
        pthread_setspecific(escape, NULL);
    end_guard();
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
