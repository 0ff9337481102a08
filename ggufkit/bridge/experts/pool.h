/* Memory slots of one size, and the choice of the slab to evict. Only cache.c uses this, under its lock. */
#ifndef GGUFKIT_POOL_H
#define GGUFKIT_POOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { ABSENT, READING, READY } slab_state;

typedef struct {
    double score; /* decayed uses */
    uint32_t matrix, expert;
    uint32_t slot;  /* unless absent */
    uint32_t place; /* in the heap, from 1; or 0 */
    uint32_t users;
    slab_state state;
    bool awaited; /* a step under way is going to use it */
    bool early;   /* and it was read for that step, so it counts against the read-ahead */
} slab;

typedef struct {
    size_t stride;
    uint32_t slabs; /* of this size in the model */
    uint32_t slots, limit, used; /* mapped; allowed now; and in use, which are the first ones */
    uint32_t early;
    uint8_t *memory;
    slab **occupants; /* by slot */
    slab **heap;    /* what nobody uses or awaits, lowest score first */
    uint32_t heap_size;
} pool;

/* Reserves the slots of a pool whose `stride` and `slabs` are set. Memory is taken only as slots come into use. */
bool pool_open(pool *p, uint32_t slots);
void pool_close(pool *p);

/* Call this after any change to a slab's state, users or `awaited`. A score may change only while the
 * slab is awaited or absent, or together with all the others. */
void pool_update(pool *p, slab *s);

void pool_set_early(pool *p, slab *s, bool early);

/* Gives an absent slab a slot: a new one, or else the coldest slab's. If there is neither and the read
 * is `urgent`, it evicts a slab that a step awaits. It returns false if it finds no slot. */
bool pool_admit(pool *p, slab *s, bool urgent);

/* Gives the slots beyond the limit back to the system. It returns false if it stopped at a busy one. */
bool pool_trim(pool *p);

#endif
