#include "governor.h"

#include <stdlib.h>

#include "../system.h"

enum { PERIOD_NS = 100 * 1000 * 1000 };
enum { MARGIN = 64 << 20 }; /* bytes left free for the program's code, and for what it allocates in one period */
enum { SLACK = 32 << 20 };  /* hysteresis, so that the size does not follow every small change */

struct governor {
    ec_cache *cache;
    governor_terms terms;
    uint64_t size;
    bool has_shrunk;

    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t woken;
    bool stopping;
};

static uint64_t saturating_sub(uint64_t amount, uint64_t part) { return amount > part ? amount - part : 0; }

static void adjust(governor *g) {
    const uint64_t available = sys_available_memory(g->terms.root);
    if (available == UINT64_MAX) return;
    const uint64_t allowed = saturating_sub(ec_statistics(g->cache)->held + available, g->terms.spared + MARGIN);
    /* Nothing changes unless the cache must shrink, or can grow by at least SLACK. */
    if (allowed >= g->size && (g->size == g->terms.budget || allowed < g->size + 2 * SLACK)) return;
    const uint64_t target = saturating_sub(allowed, SLACK);
    g->size = target < g->terms.budget ? target : g->terms.budget;
    ec_resize(g->cache, g->size);
    if (!g->has_shrunk) g->terms.shrunk(g->terms.budget, g->size);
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
