/* A pool of equally sized cache slots, and its eviction policy. Only cache.c uses this, under its lock. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { ABSENT, READING, READY } slab_state;

typedef struct {
    double score; /* a decayed count of uses */
    float chance; /* that the coming step picks it, while it is in the queue of guesses */
    uint32_t matrix, expert;
    uint32_t slot;  /* valid unless the state is ABSENT */
    uint32_t place; /* its 1-based index in the pool's heap, or 0 if it is not in the heap */
    uint32_t users; /* threads between ec_acquire and ec_release */
    slab_state state;
    bool awaited; /* A step in progress is going to use it. */
    bool early;   /* It was read ahead for that step, and counts toward the pool's `early`. */
} slab;

typedef struct {
    size_t stride; /* bytes per slot */
    uint32_t slabs; /* of this size in the model */
    uint32_t slots, limit, used; /* reserved; currently allowed; and in use, which are the first `used` */
    uint32_t early; /* the number of slabs that were read ahead and not yet used */
    uint8_t *memory;
    slab **occupants; /* by slot */
    slab **heap;      /* a min-heap by score of the slabs that are neither in use nor awaited */
    uint32_t heap_size;
} pool;

/* Reserves the slots of a pool whose `stride` and `slabs` are set. Memory is taken only as slots come into use. */
bool pool_open(pool *p, uint32_t slots);
void pool_close(pool *p);

/* Call this after any change to a slab's state, users or `awaited`. A score may change only while the
 * slab is awaited or absent, or together with all the others. */
void pool_update(pool *p, slab *s);

void pool_set_early(pool *p, slab *s, bool early);

/* Gives an absent slab a slot: an unused one, or else that of the evictable slab with the lowest score. If there
 * is neither and the read is `urgent`, it evicts a slab that a step awaits. Returns false if it finds no slot. */
bool pool_admit(pool *p, slab *s, bool urgent);

/* Returns the score of the slab that pool_admit would evict next, or 0 if a slot is unused. */
double pool_lowest_score(const pool *p);

/* Frees the memory of the slots beyond `limit`. Returns false if it had to stop at a slot that is in use. */
bool pool_trim(pool *p);
