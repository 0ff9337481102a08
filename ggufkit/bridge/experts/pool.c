#include "pool.h"

#include <stdlib.h>

#include "../system.h"

bool pool_open(pool *p, uint32_t slots) {
    if (!(p->memory = sys_reserve(slots * p->stride))) return false;
    p->slots = p->limit = slots;
    sys_keep_from_children(p->memory, slots * p->stride);
    p->occupants = calloc(slots, sizeof *p->occupants);
    p->heap = calloc((size_t)slots + 1, sizeof *p->heap);
    return p->occupants && p->heap && sys_commit(p->memory, p->stride); /* There is always one slot. */
}

void pool_close(pool *p) {
    if (p->memory) sys_release(p->memory, p->slots * p->stride);
    free(p->occupants);
    free(p->heap);
}

static void put(pool *p, uint32_t place, slab *s) { p->heap[s->place = place] = s; }

/* Fills the hole at `place` in the heap with `s`, moving it up or down to where it belongs. */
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
        slab *s = p->occupants[slot];
        if (is_idle(s) && (!coldest || s->score < coldest->score)) coldest = s;
    }
    return coldest;
}

bool pool_admit(pool *p, slab *s, bool urgent) {
    if (p->used > p->limit) pool_trim(p); /* Otherwise the last slot might be busy for ever. */
    if (p->used < p->limit && !sys_commit(p->memory + p->used * p->stride, p->stride)) p->limit = p->used;
    if (p->used < p->limit) {
        s->slot = p->used++;
    } else {
        slab *victim = p->heap_size ? p->heap[1] : urgent ? coldest_idle(p) : NULL;
        if (!victim) return false;
        s->slot = evict(p, victim);
    }
    p->occupants[s->slot] = s;
    s->state = READING;
    return true;
}

double pool_lowest_score(const pool *p) { return p->used < p->limit || !p->heap_size ? 0 : p->heap[1]->score; }

bool pool_trim(pool *p) {
    const uint32_t before = p->used;
    while (p->used > p->limit && is_idle(p->occupants[p->used - 1])) evict(p, p->occupants[--p->used]);
    if (p->used < before) sys_discard_after(p->memory, p->slots * p->stride, p->used * p->stride);
    return p->used <= p->limit;
}
