/* A thread that shrinks the expert cache when memory runs short, and lets it grow back later.
 *
 * The kernel cannot reclaim the cache's memory. Without this thread, memory pressure would evict the dense
 * weights instead, and finally kill the process.
 */
#pragma once

#include "cache.h"

typedef struct governor governor;

typedef struct {
    const char *root; /* as for sys_available_memory */
    uint64_t budget; /* the cache's full size in bytes */
    uint64_t spared; /* bytes of page cache that must not count as free, such as unlocked dense weights */
    void (*shrunk)(uint64_t budget, uint64_t now); /* called the first time that the cache shrinks; or NULL */
    bool yields; /* whether the cache, while it is idle, gives its memory to other models that want it */
} governor_terms;

/* Sizes the cache and starts the thread. It returns NULL if no thread can be started. */
governor *start_governor(ec_cache *cache, governor_terms terms);

void stop_governor(governor *g);
