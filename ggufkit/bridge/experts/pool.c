#define _GNU_SOURCE

#include "pool.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

bool pool_open(pool *p, uint32_t slots) {
    const size_t size = slots * p->stride;
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return false;
    madvise(memory, size, MADV_HUGEPAGE); /* a read then has one piece to pin, and not hundreds */
    madvise(memory, size, MADV_DONTFORK); /* a read under way would land in the child's copy */
    madvise(memory, size, MADV_DONTDUMP);
    p->memory = memory, p->slots = p->limit = slots;
    p->tenants = calloc(slots, sizeof *p->tenants);
    p->heap = calloc((size_t)slots + 1, sizeof *p->heap);
    return p->tenants && p->heap;
}

void pool_close(pool *p) {
    if (p->memory) munmap(p->memory, p->slots * p->stride);
    free(p->tenants);
    free(p->heap);
}

static void put(pool *p, uint32_t place, slab *s) { p->heap[s->place = place] = s; }

/* Fills the hole at `place` with `s`, moving it up or down to where it belongs. */
static void sift(pool *p, uint32_t place, slab *s) {
    for (; place > 1 && s->score < p->heap[place / 2]->score; place /= 2) put(p, place, p->heap[place / 2]);
    for (uint32_t child; (child = 2 * place) <= p->heap_size; place = child) {
        if (child < p->heap_size && p->heap[child + 1]->score < p->heap[child]->score) child++;
        if (s->score <= p->heap[child]->score) break;
        put(p, place, p->heap[child]);
    }
    put(p, place, s);
}

static bool is_idle(const slab *s) { return s->state == READY && !s->users; }

void pool_update(pool *p, slab *s) {
    const bool evictable = is_idle(s) && !s->awaited;
    if (evictable && !s->place) {
        sift(p, ++p->heap_size, s);
    } else if (!evictable && s->place) {
        slab *last = p->heap[p->heap_size--];
        if (last != s) sift(p, s->place, last);
        s->place = 0;
    }
}

void pool_set_early(pool *p, slab *s, bool early) {
    p->early = p->early - s->early + early;
    s->early = early;
}

static uint32_t evict(pool *p, slab *s) {
    s->state = ABSENT;
    pool_set_early(p, s, false);
    pool_update(p, s);
    return s->slot;
}

static slab *coldest_idle(const pool *p) {
    slab *coldest = NULL;
    for (uint32_t slot = 0; slot < p->used; slot++) {
        slab *s = p->tenants[slot];
        if (is_idle(s) && (!coldest || s->score < coldest->score)) coldest = s;
    }
    return coldest;
}

bool pool_admit(pool *p, slab *s, bool urgent) {
    if (p->used > p->limit) pool_trim(p); /* or the last slot might be busy for ever */
    if (p->used < p->limit) {
        s->slot = p->used++;
    } else {
        slab *victim = p->heap_size ? p->heap[1] : urgent ? coldest_idle(p) : NULL;
        if (!victim) return false;
        s->slot = evict(p, victim);
    }
    p->tenants[s->slot] = s;
    s->state = READING;
    return true;
}

bool pool_trim(pool *p) {
    const uint32_t before = p->used;
    while (p->used > p->limit && is_idle(p->tenants[p->used - 1])) evict(p, p->tenants[--p->used]);
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), kept = (p->used * p->stride + page - 1) / page * page;
    const size_t size = p->slots * p->stride;
    if (p->used < before && kept < size) madvise(p->memory + kept, size - kept, MADV_DONTNEED);
    return p->used <= p->limit;
}
