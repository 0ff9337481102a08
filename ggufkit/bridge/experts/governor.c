#include "governor.h"

#include <stdlib.h>

#include "../system.h"

enum { PERIOD_NS = 100 * 1000 * 1000 };
enum { MARGIN = 64 << 20 }; /* bytes left free for the program's code, and for what it allocates in one period */
enum { SLACK = 32 << 20 };  /* hysteresis, so that the size does not follow every small change */
/* After so many periods without a step, a cache that yields leaves this much more memory free. The cache of a busy
 * model takes that, and so the memory moves over piece by piece. */
enum { IDLE_PERIODS = 20, YIELDED = 128 << 20 };

struct governor {
    ec_cache *cache;
    governor_terms terms;
    uint64_t size;
    bool has_shrunk;
    uint64_t idle_periods, wanted; /* The second is the cache's count of bytes when it was last busy. */
    uint64_t mapped_by_others;     /* when it became idle */

    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t woken;
    bool stopping;
};

static uint64_t saturating_sub(uint64_t amount, uint64_t part) { return amount > part ? amount - part : 0; }

/* Returns the bytes that an idle cache leaves to others. They include what other programs have mapped since, such as
 * another model's weights, which the system counts as available. */
static uint64_t yielded(governor *g) {
    const uint64_t wanted = ec_statistics(g->cache)->wanted;
    if (wanted != g->wanted) g->wanted = wanted, g->idle_periods = 0;
    if (!g->idle_periods++) g->mapped_by_others = sys_mapped_by_others(g->terms.root);
    if (g->idle_periods < IDLE_PERIODS) return 0;
    return YIELDED + saturating_sub(sys_mapped_by_others(g->terms.root), g->mapped_by_others);
}

static void adjust(governor *g) {
    const uint64_t available = sys_available_memory(g->terms.root);
    if (available == UINT64_MAX) return;
    const uint64_t spared = g->terms.spared + MARGIN + (g->terms.yields ? yielded(g) : 0);
    const uint64_t allowed = saturating_sub(ec_statistics(g->cache)->held + available, spared);
    /* Nothing changes unless the cache must shrink, or can grow by at least SLACK. */
    if (allowed >= g->size && (g->size == g->terms.budget || allowed < g->size + 2 * SLACK)) return;
    const uint64_t target = saturating_sub(allowed, SLACK);
    g->size = target < g->terms.budget ? target : g->terms.budget;
    ec_resize(g->cache, g->size);
    if (!g->has_shrunk && g->terms.shrunk) g->terms.shrunk(g->terms.budget, g->size);
    g->has_shrunk = true;
}

static void *govern(void *argument) {
    governor *g = argument;
    pthread_mutex_lock(&g->lock);
    while (!g->stopping)
        if (!sys_wait_at_most(&g->woken, &g->lock, PERIOD_NS)) adjust(g);
    pthread_mutex_unlock(&g->lock);
    return NULL;
}

governor *start_governor(ec_cache *cache, governor_terms terms) {
    governor *g = calloc(1, sizeof *g);
    if (!g) return NULL;
    g->cache = cache, g->terms = terms, g->size = terms.budget;
    sys_init_timed_condition(&g->woken);
    pthread_mutex_init(&g->lock, NULL);
    adjust(g);
    if (!sys_start_thread(&g->thread, govern, g)) return g;
    free(g);
    return NULL;
}

void stop_governor(governor *g) {
    if (!g) return;
    pthread_mutex_lock(&g->lock);
    g->stopping = true;
    pthread_cond_signal(&g->woken);
    pthread_mutex_unlock(&g->lock);
    pthread_join(g->thread, NULL);
    pthread_cond_destroy(&g->woken);
    pthread_mutex_destroy(&g->lock);
    free(g);
}
