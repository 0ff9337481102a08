/* Slabs of the same size share a pool of slots, whatever their layer, and every pool caches the same fraction of
 * its slabs. Direct reads must be aligned, so a slot also holds parts of the neighbouring slabs:
 *
 *     slot:  | end of the slab before |  the slab  | start of the next |  unused |
 *            ^ an aligned offset in the file                           ^ another
 *
 * The slab with the lowest score, an exponentially decayed count of uses, is evicted first. Instead of decaying
 * every old use, each new use gets a larger weight, so a score changes only when its slab is used. A whole batch
 * counts for no more than a few tokens, so that a prompt does not evict what decoding needs.
 *
 * Reads come from three queues: first what a step needs, then the guesses for its next layer, then the fill order.
 */
#include "cache.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pool.h"
#include "reads.h"
#include "scoreboard.h"

/* The unit of the first three is one use of the average expert, so they suit any number of experts. */
static const double DECAY_TIME = 8;      /* after which a use's weight has decayed to 1/e */
static const double BATCH_WEIGHT = 0.25; /* the most that a step counts for, however long a prompt */
static const double ORDER_WEIGHT = 4;    /* the mean initial score of an expert in the fill order */
static const double RESCALE_AT = 1e100; /* the weight at which all scores are rescaled, to avoid overflow */

/* This many bytes in flight keep a drive busy. More would delay the first slab until nearly the last is done. */
enum { BYTES_IN_FLIGHT = 4 << 20, WARMING_IN_FLIGHT = 2 << 20 };
/* Read-ahead slabs that are not yet used may take 1/16 of a pool, which limits what a prompt evicts. But at
 * least 32 are allowed, so that all of one token's reads can be in flight together. */
enum { AHEAD_DIVISOR = 16, MIN_AHEAD = 32 };
enum { LOCK_TRIES = 2000, POLLING_NS = 10 * 1000 * 1000 };

typedef struct {
    ec_matrix source;
    pool *pool;
    slab *slabs;
} matrix;

/* An urgent read is one that a thread is waiting for. */
typedef enum { URGENT, WANTED, GUESSED, WARMING } read_reason;

typedef struct {
    rd_request request; /* It comes first, so that a pointer to it is also one to the slab_read. */
    slab *slab;
    read_reason reason;
} slab_read;

typedef struct {
    slab **items;
    size_t head, end;
} queue;

typedef struct {
    double key;
    ec_use use;
} ranked;

/* The guesses for one layer, from ec_offer_guesses until the next ec_expect. */
typedef struct {
    ec_layer layer;   /* It has no matrices unless a round is open. */
    ec_guess *absent; /* the guesses at experts that were not cached */
    uint32_t n_absent;
    size_t in_flight; /* reads */
    bool late;        /* Those reads are of a round that has ended. */
} guess_round;

struct ec_cache {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    atomic_uint changes; /* counts broadcasts of `changed`, so that a thread can poll without the lock */

    matrix *matrices;
    pool *pools;
    slab *slabs;
    uint32_t n_matrices, n_pools;
    size_t n_slabs;
    uint64_t whole; /* the bytes that would hold every slab */
    double weight;  /* what one use adds to a score now */
    double picks_per_expert; /* in the latest layer */
    ranked *ranking; /* scratch space for sorting one layer's experts */

    queue wanted, guessed, warming; /* slabs to be read */
    rd_reader *reader;
    slab_read slab_reads[SYS_QUEUE_DEPTH], *spare[SYS_QUEUE_DEPTH]; /* spare[in_flight..] are free */
    atomic_size_t in_flight;
    size_t bytes_in_flight;
    uint64_t reading_since;

    guess_round round;
    scoreboard score;

    bool closing, failed;
    ec_error error;
    ec_stats stats;
};

/* Reads are chosen under the lock, and started outside it. */
typedef struct {
    rd_request *requests[SYS_QUEUE_DEPTH];
    size_t count;
} batch;

static uint64_t aligned_up(uint64_t size) { return (size + SYS_ALIGNMENT - 1) / SYS_ALIGNMENT * SYS_ALIGNMENT; }
static pool *pool_of(const ec_cache *c, const slab *s) { return c->matrices[s->matrix].pool; }

static uint64_t offset_of(const ec_cache *c, const slab *s) {
    const ec_matrix *m = &c->matrices[s->matrix].source;
    return m->offset + (uint64_t)s->expert * m->slab_bytes;
}

static uint8_t *slot_of(const ec_cache *c, const slab *s) {
    return pool_of(c, s)->memory + s->slot * pool_of(c, s)->stride;
}

static void count_held(ec_cache *c) {
    uint64_t held = 0;
    for (const pool *p = c->pools; p < c->pools + c->n_pools; p++) held += p->used * p->stride;
    c->stats.held = held;
}

/* ---- Waiting ----
 *
 * A runtime's threads spin while they wait for each other. A thread that sleeps may be woken on the core of a
 * spinning one, and lose a whole time slice. So threads spin here too, and sleep only after a long wait.
 */

static void lock(ec_cache *c) {
    for (int i = 0; i < LOCK_TRIES; i++)
        if (!pthread_mutex_trylock(&c->lock)) return;
    pthread_mutex_lock(&c->lock);
}

static void signal_change(ec_cache *c) {
    c->changes++;
    pthread_cond_broadcast(&c->changed);
}

/* Waits until a read finishes or a slab is released. The caller holds the lock, which is dropped meanwhile. */
static void await_change(ec_cache *c) {
    const unsigned seen = c->changes;
    pthread_mutex_unlock(&c->lock);
    for (const uint64_t began = sys_clock_ns(); c->changes == seen && sys_clock_ns() - began < POLLING_NS;) {
        rd_poll(c->reader);
        if (c->changes == seen) sys_yield();
    }
    lock(c);
    if (c->changes == seen) pthread_cond_wait(&c->changed, &c->lock);
}

/* ---- Reading ---- */

/* Adds the time since the last call to what the drive has been busy with. */
static void count_time(ec_cache *c) {
    const uint64_t now = sys_clock_ns(), passed = now - c->reading_since;
    c->reading_since = now;
    if (c->in_flight) c->stats.reading_ns += passed;
    if (c->round.in_flight && c->round.late) c->score.ledger.late_ns += passed;
    if (c->round.in_flight && !c->round.late) c->score.ledger.hidden_ns += passed;
}

/* Gives a slab a slot and adds its read to `b`. Returns false if there is no room. */
static bool begin_read(ec_cache *c, slab *s, read_reason reason, batch *b) {
    if (c->in_flight == SYS_QUEUE_DEPTH || !pool_admit(pool_of(c, s), s, reason == URGENT)) return false;
    count_time(c);
    slab_read *t = c->spare[c->in_flight++];
    const ec_matrix *m = &c->matrices[s->matrix].source;
    const size_t lead = offset_of(c, s) % SYS_ALIGNMENT;
    sys_request *r = &t->request.read;
    r->fd = m->fd, r->into = slot_of(c, s), r->offset = offset_of(c, s) - lead;
    r->least = lead + m->slab_bytes, r->size = aligned_up(r->least);
    t->slab = s, t->reason = reason;
    c->bytes_in_flight += r->size, c->round.in_flight += reason == GUESSED;
    if (reason == WARMING) c->stats.warmed += r->size;
    else c->stats.read += r->size;
    pool_set_early(pool_of(c, s), s, reason == WANTED || reason == GUESSED);
    b->requests[b->count++] = &t->request;
    count_held(c);
    return true;
}

static bool may_start_read(const ec_cache *c, size_t bytes) {
    return !c->closing && !c->failed && (c->in_flight < 2 || c->bytes_in_flight < bytes);
}

static void begin_wanted_reads(ec_cache *c, batch *b) {
    for (queue *q = &c->wanted; q->head < q->end && may_start_read(c, BYTES_IN_FLIGHT); q->head++) {
        slab *s = q->items[q->head];
        pool *p = pool_of(c, s);
        if (s->state != ABSENT || !s->awaited) continue;
        if (p->early >= MIN_AHEAD && p->early >= p->limit / AHEAD_DIVISOR) return;
        if (!begin_read(c, s, WANTED, b)) return;
    }
}

/* Guesses must leave half of a pool free to be evicted, or a step's own reads would wait for slots. */
static bool has_room_for_guess(const pool *p) { return p->used < p->heap_size + p->limit / 2; }

/* Returns the chance that a step picks the slab that a read would evict. The average slab's score is DECAY_TIME
 * times the weight of one use. */
static double chance_of_victim(const ec_cache *c, const pool *p) {
    return 1 - exp(-c->picks_per_expert * pool_lowest_score(p) / (DECAY_TIME * c->weight));
}

/* Guesses are read only while the drive has no other read, and only in place of slabs that are less likely. */
static void begin_guessed_reads(ec_cache *c, batch *b) {
    if (c->wanted.head < c->wanted.end || c->in_flight > c->round.in_flight || c->round.late) return;
    for (queue *q = &c->guessed; q->head < q->end && may_start_read(c, BYTES_IN_FLIGHT); q->head++) {
        slab *s = q->items[q->head];
        const pool *p = pool_of(c, s);
        if (c->bytes_in_flight > c->score.bytes_in_flight || !has_room_for_guess(p)) return;
        if (s->state == ABSENT && s->chance > chance_of_victim(c, p) && !begin_read(c, s, GUESSED, b)) return;
    }
}

/* The fill order is read only into slots that were never used, and only while no other read is queued. */
static void begin_warming_reads(ec_cache *c, batch *b) {
    if (c->wanted.head < c->wanted.end || c->guessed.head < c->guessed.end) return;
    for (queue *q = &c->warming; q->head < q->end && may_start_read(c, WARMING_IN_FLIGHT); q->head++) {
        slab *s = q->items[q->head];
        const pool *p = pool_of(c, s);
        if (s->state == ABSENT && p->used < p->limit && !begin_read(c, s, WARMING, b)) return;
    }
}

/* Adds to `b` any queued reads that can start now, drops the lock, and submits them all. */
static void unlock_and_start(ec_cache *c, batch *b) {
    begin_wanted_reads(c, b);
    begin_guessed_reads(c, b);
    begin_warming_reads(c, b);
    pthread_mutex_unlock(&c->lock);
    if (b->count) rd_start(c->reader, b->requests, b->count);
}

static void unlock(ec_cache *c) {
    batch b;
    b.count = 0;
    unlock_and_start(c, &b);
}

static void finish_reads(void *cache, rd_request *const *requests, size_t count, int error) {
    ec_cache *c = cache;
    lock(c);
    count_time(c);
    for (size_t i = 0; i < count; i++) {
        slab_read *t = (slab_read *)requests[i];
        if (error && !c->failed) {
            c->failed = true;
            const bool truncated = error == SYS_TRUNCATED;
            snprintf(c->error.text, sizeof c->error.text, "%s %s%s", c->matrices[t->slab->matrix].source.path,
                     truncated ? "is cut off" : "cannot be read: ", truncated ? "" : strerror(error));
        }
        t->slab->state = READY; /* even on an error, since no slab is served after one */
        pool_update(pool_of(c, t->slab), t->slab);
        c->bytes_in_flight -= t->request.read.size;
        c->spare[--c->in_flight] = t;
        if (t->reason == GUESSED && !--c->round.in_flight) c->round.late = false;
    }
    signal_change(c);
    unlock(c);
}

/* ---- Steps ---- */

static int by_key(const void *a, const void *b) {
    const ranked *x = a, *y = b;
    return x->key != y->key ? (x->key > y->key) - (x->key < y->key)
                            : (x->use.expert > y->use.expert) - (x->use.expert < y->use.expert);
}

static void set_awaited(pool *p, slab *s, bool awaited) {
    s->awaited = awaited;
    pool_set_early(p, s, false);
    pool_update(p, s);
}

/* Drops a layer's prefetches, and the reads left over from an abandoned step, so that no slab is
 * ever in the queue twice. */
static void cancel_reads(ec_cache *c, ec_layer layer) {
    queue *q = &c->wanted;
    size_t kept = 0;
    for (size_t i = q->head; i < q->end; i++)
        if (q->items[i]->matrix - layer.first >= layer.count) q->items[kept++] = q->items[i];
    q->head = 0, q->end = kept;
    for (matrix *m = c->matrices + layer.first; m < c->matrices + layer.first + layer.count; m++)
        for (slab *s = m->slabs; s < m->slabs + m->source.experts; s++)
            if (s->awaited) set_awaited(m->pool, s, false);
}

/* Queues the reads of the first `count` experts of the ranking, matrix by matrix. */
static void queue_ranked(ec_cache *c, ec_layer layer, uint32_t count, double weight) {
    cancel_reads(c, layer);
    for (matrix *m = c->matrices + layer.first; m < c->matrices + layer.first + layer.count; m++) {
        for (const ranked *r = c->ranking; r < c->ranking + count; r++) {
            slab *s = &m->slabs[r->use.expert];
            set_awaited(m->pool, s, true);
            s->score += weight * r->use.picks;
            if (s->state == ABSENT) c->wanted.items[c->wanted.end++] = s;
        }
    }
}

/* Decays all scores for a step with `picks` picks in total, and returns the score that each pick adds. */
static double decay_scores(ec_cache *c, ec_layer layer, double picks) {
    const double most = BATCH_WEIGHT * c->matrices[layer.first].source.experts;
    const double counted = picks < most ? picks : most;
    c->weight *= 1 + counted * layer.count / (DECAY_TIME * (double)c->n_slabs);
    if (c->weight > RESCALE_AT) {
        for (slab *s = c->slabs; s < c->slabs + c->n_slabs; s++) s->score /= c->weight;
        c->weight = 1;
    }
    return picks > 0 ? c->weight * counted / picks : 0;
}

/* Returns the bytes of an expert's slabs that were read ahead and not yet used. */
static uint64_t early_bytes(const ec_cache *c, ec_layer layer, uint32_t expert) {
    uint64_t bytes = 0;
    for (const matrix *m = c->matrices + layer.first; m < c->matrices + layer.first + layer.count; m++)
        bytes += m->slabs[expert].early * m->source.slab_bytes;
    return bytes;
}

/* Counts what was read ahead for a layer as foreseen or wasted, and scores the guesses if they were for it. */
static void judge_reading_ahead(ec_cache *c, ec_layer layer, const ec_use *uses, uint32_t count) {
    uint64_t right = 0, all = 0;
    for (uint32_t i = 0; i < count; i++) right += early_bytes(c, layer, uses[i].expert);
    for (uint32_t i = 0; i < c->matrices[layer.first].source.experts; i++) all += early_bytes(c, layer, i);
    c->stats.foreseen += right;
    c->stats.wasted += all - right;
    const guess_round *r = &c->round;
    if (!count || !r->layer.count || r->layer.first != layer.first) return;
    c->score.ledger.right += right, c->score.ledger.wrong += all - right;
    score_round(&c->score, layer, r->absent, r->n_absent, uses, count);
}

/* Drops the guesses that are not yet read, and lets the others be evicted. */
static void end_round(ec_cache *c) {
    guess_round *r = &c->round;
    if (!r->layer.count) return;
    count_time(c);
    cancel_reads(c, r->layer);
    r->layer.count = 0, r->late = r->in_flight > 0;
    c->guessed.head = c->guessed.end = 0;
}

void ec_expect(ec_cache *c, ec_layer layer, ec_use *uses, uint32_t count) {
    lock(c);
    uint64_t picks = 0, wanted = 0, missed = 0;
    for (uint32_t i = 0; i < count; i++) {
        c->ranking[i] = (ranked){0, uses[i]};
        picks += uses[i].picks;
        for (matrix *m = c->matrices + layer.first; m < c->matrices + layer.first + layer.count; m++) {
            const slab *s = &m->slabs[uses[i].expert];
            c->ranking[i].key += READY - s->state; /* cached first, then being read, then absent */
            wanted += m->source.slab_bytes;
            if (s->state == ABSENT || s->early) missed += m->source.slab_bytes;
        }
    }
    c->stats.wanted += wanted;
    c->stats.missed += missed;
    c->picks_per_expert = (double)picks / c->matrices[layer.first].source.experts;
    judge_reading_ahead(c, layer, uses, count);
    end_round(c);
    qsort(c->ranking, count, sizeof *c->ranking, by_key);
    for (uint32_t i = 0; i < count; i++) uses[i] = c->ranking[i].use;
    queue_ranked(c, layer, count, decay_scores(c, layer, (double)picks));
    unlock(c);
}

bool ec_wants_guesses(ec_cache *c) {
    lock(c);
    const bool wanted = score_allows_round(&c->score);
    pthread_mutex_unlock(&c->lock);
    return wanted;
}

void ec_offer_guesses(ec_cache *c, ec_layer layer, const ec_guess *guesses, uint32_t count, uint64_t making_ns) {
    lock(c);
    end_round(c);
    guess_round *r = &c->round;
    r->layer = layer, r->n_absent = 0;
    c->score.ledger.making_ns += making_ns;
    uint32_t likely = 0;
    for (const ec_guess *g = guesses; g < guesses + count; g++) {
        if (c->matrices[layer.first].slabs[g->expert].state == ABSENT) r->absent[r->n_absent++] = *g;
        const double chance = score_chance(&c->score, layer, g->grade);
        if (chance >= c->score.least_chance) c->ranking[likely++] = (ranked){-chance, {g->expert, 0}};
    }
    qsort(c->ranking, likely, sizeof *c->ranking, by_key);
    for (const ranked *guess = c->ranking; guess < c->ranking + likely; guess++) {
        for (matrix *m = c->matrices + layer.first; m < c->matrices + layer.first + layer.count; m++) {
            slab *s = &m->slabs[guess->use.expert];
            if (s->awaited || !has_room_for_guess(m->pool)) continue;
            set_awaited(m->pool, s, true); /* If it is cached, that keeps it so. */
            s->chance = (float)-guess->key;
            if (s->state == ABSENT) c->guessed.items[c->guessed.end++] = s;
        }
    }
    unlock(c);
}

void ec_prefetch(ec_cache *c, ec_layer layer, uint32_t count) {
    lock(c);
    const matrix *m = &c->matrices[layer.first];
    const uint32_t experts = m->source.experts;
    for (uint32_t i = 0; i < experts; i++) c->ranking[i] = (ranked){-m->slabs[i].score, {i, 0}};
    qsort(c->ranking, experts, sizeof *c->ranking, by_key);
    queue_ranked(c, layer, count < experts ? count : experts, 0);
    unlock(c);
}

const void *ec_acquire(ec_cache *c, uint32_t index, uint32_t expert, uint64_t *waiting_ns, ec_error *error) {
    slab *s = &c->matrices[index].slabs[expert];
    lock(c);
    s->users++; /* Now its slot cannot be taken, so it is never read in vain. */
    pool_update(pool_of(c, s), s);
    const uint64_t began = s->state == READY ? 0 : sys_clock_ns();
    while (s->state != READY && !c->failed) {
        batch b;
        b.count = 0;
        if (s->state == ABSENT && begin_read(c, s, URGENT, &b)) {
            unlock_and_start(c, &b);
            lock(c);
        } else {
            await_change(c);
        }
    }
    const uint8_t *data = c->failed ? NULL : slot_of(c, s) + offset_of(c, s) % SYS_ALIGNMENT;
    if (c->failed) *error = c->error;
    pthread_mutex_unlock(&c->lock);
    if (began) *waiting_ns += sys_clock_ns() - began;
    return data;
}

void ec_release(ec_cache *c, uint32_t index, uint32_t expert, bool finished) {
    const matrix *m = &c->matrices[index];
    slab *s = &m->slabs[expert];
    if (c->in_flight) rd_poll(c->reader); /* the reader's own thread may not get a core soon */
    lock(c);
    s->users--;
    if (finished) set_awaited(m->pool, s, false);
    else pool_update(m->pool, s);
    if (!s->users) signal_change(c);
    unlock(c);
}

void ec_warm(ec_cache *c, const ec_expert *order, size_t count) {
    lock(c);
    for (size_t rank = 0; rank < count; rank++) {
        const ec_layer layer = order[rank].layer;
        for (uint32_t i = layer.first; i < layer.first + layer.count; i++) {
            slab *s = &c->matrices[i].slabs[order[rank].expert];
            if (s->score > 0 || s->state != ABSENT) continue; /* listed twice, or already in use */
            s->score = 2 * ORDER_WEIGHT * c->weight * (double)(count - rank) / (double)count;
            c->warming.items[c->warming.end++] = s;
        }
    }
    unlock(c);
}

/* ---- Opening, sizing and closing ---- */

/* Returns the size of a slot. One extra block allows for the slab's unaligned start. */
static size_t stride_of(const ec_matrix *m) { return aligned_up(m->slab_bytes) + SYS_ALIGNMENT; }

uint64_t ec_whole_size(const ec_matrix *matrices, uint32_t count) {
    uint64_t size = 0;
    for (const ec_matrix *m = matrices; m < matrices + count; m++) size += (uint64_t)stride_of(m) * m->experts;
    return size;
}

static uint32_t slots_for_budget(const ec_cache *c, const pool *p, uint64_t budget) {
    const uint32_t slots = budget >= c->whole ? p->slabs : (uint32_t)((double)budget / (double)c->whole * p->slabs);
    return slots ? slots : 1;
}

static void assign_pools(ec_cache *c, const ec_matrix *sources) {
    slab *next = c->slabs;
    for (uint32_t i = 0; i < c->n_matrices; i++) {
        const size_t stride = stride_of(&sources[i]);
        pool *p = c->pools;
        while (p->stride && p->stride != stride) p++;
        c->n_pools += !p->stride;
        p->stride = stride, p->slabs += sources[i].experts;
        c->matrices[i] = (matrix){sources[i], p, next};
        for (uint32_t expert = 0; expert < sources[i].experts; expert++)
            *next++ = (slab){.matrix = i, .expert = expert};
    }
}

ec_cache *ec_open(const ec_matrix *sources, uint32_t count, uint64_t budget) {
    ec_cache *c = calloc(1, sizeof *c);
    if (!c) return NULL;
    pthread_mutex_init(&c->lock, NULL);
    pthread_cond_init(&c->changed, NULL);
    c->n_matrices = count, c->whole = ec_whole_size(sources, count), c->weight = 1;
    for (uint32_t i = 0; i < count; i++) c->n_slabs += sources[i].experts;
    for (int i = 0; i < SYS_QUEUE_DEPTH; i++) c->spare[i] = &c->slab_reads[i];
    bool made = (c->matrices = calloc(count, sizeof *c->matrices)) &&
                (c->pools = calloc(count, sizeof *c->pools)) &&
                (c->slabs = calloc(c->n_slabs, sizeof *c->slabs)) &&
                (c->ranking = calloc(c->n_slabs, sizeof *c->ranking)) &&
                (c->wanted.items = calloc(c->n_slabs, sizeof(slab *))) &&
                (c->guessed.items = calloc(c->n_slabs, sizeof(slab *))) &&
                (c->round.absent = calloc(c->n_slabs, sizeof *c->round.absent)) &&
                (c->warming.items = calloc(c->n_slabs, sizeof(slab *))) && score_open(&c->score, count);
    if (made) assign_pools(c, sources);
    for (uint32_t i = 0; made && i < c->n_pools; i++)
        made = pool_open(&c->pools[i], slots_for_budget(c, &c->pools[i], budget));
    if (made && (c->reader = rd_open(finish_reads, c))) return c;
    ec_close(c);
    return NULL;
}

int ec_fallback(const ec_cache *c) { return rd_fallback(c->reader); }

const ec_stats *ec_statistics(const ec_cache *c) { return &c->stats; }

void ec_resize(ec_cache *c, uint64_t budget) {
    lock(c);
    for (pool *p = c->pools; p < c->pools + c->n_pools; p++) {
        const uint32_t slots = slots_for_budget(c, p, budget);
        p->limit = slots < p->slots ? slots : p->slots;
        while (!pool_trim(p) && !c->failed) pthread_cond_wait(&c->changed, &c->lock);
    }
    count_held(c);
    unlock(c);
}

void ec_close(ec_cache *c) {
    if (!c) return;
    lock(c);
    c->closing = true;
    while (c->in_flight) pthread_cond_wait(&c->changed, &c->lock);
    pthread_mutex_unlock(&c->lock);
    if (c->reader) rd_close(c->reader);
    for (uint32_t i = 0; i < c->n_pools; i++) pool_close(&c->pools[i]);
    free(c->matrices), free(c->pools), free(c->slabs), free(c->ranking);
    free(c->wanted.items), free(c->warming.items), free(c->guessed.items), free(c->round.absent);
    score_close(&c->score);
    pthread_cond_destroy(&c->changed);
    pthread_mutex_destroy(&c->lock);
    free(c);
}
