/* A thread that shrinks a cache when memory runs short, and lets it grow back. It knows nothing of ggml.
 *
 * The kernel cannot reclaim the cache's memory. Under pressure it would evict the dense weights
 * instead, and in the end kill the process.
 */
#ifndef GGUFKIT_GOVERNOR_H
#define GGUFKIT_GOVERNOR_H

#include "cache.h"

typedef struct governor governor;

typedef struct {
    const char *root; /* as for sys_available_memory */
    uint64_t budget;
    uint64_t spared; /* page cache that must stay, such as dense weights that are not locked */
    void (*shrunk)(uint64_t budget, uint64_t now); /* called the first time only */
} governor_terms;

/* Sizes the cache and starts the thread. It returns NULL if no thread can be started. */
governor *start_governor(ec_cache *cache, governor_terms terms);

void stop_governor(governor *g);

#endif
