/* The expert cache (prefix ec_): slabs held in the process's own memory, and filled by direct reads.
 *
 * A slab is one expert's part of a tensor. A step is one forward pass, of a token or a batch. A pick is one
 * token's choice of one expert. The fill order is a ranking of all experts, most useful first.
 *
 * The cache does not depend on ggml, and never prints or exits. Between ec_open and ec_close, every function is
 * thread-safe. For each layer a runtime calls ec_expect, and then ec_acquire and ec_release around its use of
 * each slab. Only ec_acquire and ec_release matter for correctness. The other calls only affect what is read
 * ahead and what is kept, so a step may be abandoned at any point.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "picks.h"

typedef struct ec_cache ec_cache;

/* An expert tensor in a file: one slab for each expert, stored contiguously. */
typedef struct {
    const char *path; /* for messages */
    int fd;           /* from sys_open_direct */
    uint64_t offset;
    size_t slab_bytes;
    uint32_t experts;
} ec_matrix;

typedef struct {
    ec_layer layer;
    uint32_t expert;
} ec_expert;

/* Why a read failed: one line, which names the file. */
typedef struct {
    char text[4400];
} ec_error;

/* These may be read at any time, even in a signal handler. */
typedef struct {
    _Atomic uint64_t wanted, missed; /* bytes of slabs that steps needed, and of those that were not cached */
    _Atomic uint64_t read, warmed;   /* bytes read for steps, and for the fill order */
    _Atomic uint64_t foreseen;       /* bytes of those missed whose reads began before the router had run */
    _Atomic uint64_t wasted;         /* bytes that were read before the router had run, and then not picked */
    _Atomic uint64_t reading_ns;     /* time with at least one read in flight */
    _Atomic uint64_t held;           /* bytes of memory in use now */
} ec_stats;

/* Returns the budget that would hold every slab. */
uint64_t ec_whole_size(const ec_matrix *matrices, uint32_t count);

/* Opens a cache of `budget` bytes, or returns NULL if allocation fails. However small the budget, the cache
 * holds one slab of each size. The matrices' paths and descriptors must outlive it. */
ec_cache *ec_open(const ec_matrix *matrices, uint32_t count, uint64_t budget);

/* Returns 0 if reads are asynchronous, or else the errno that made it fall back on threads. */
int ec_fallback(const ec_cache *cache);

/* Seeds the eviction scores from `order`, which lists the hottest expert first, and reads those experts in the
 * background while there are free slots and no step is waiting. Call it at most once. */
void ec_warm(ec_cache *cache, const ec_expert *order, size_t count);

/* Starts reading what a step needs, and sorts `uses` so that the cached experts come first. */
void ec_expect(ec_cache *cache, ec_layer layer, ec_use *uses, uint32_t count);

/* Starts reading the `count` most used experts of a layer whose router has not run yet. */
void ec_prefetch(ec_cache *cache, ec_layer layer, uint32_t count);

/* Tells whether to work out guesses for the next layer. The answer is mostly no while they do not pay. */
bool ec_wants_guesses(ec_cache *cache);

/* Reads the likely ones of these experts while the drive has nothing else to do, until the layer's ec_expect.
 * `making_ns` is the time by which working them out has delayed the step. */
void ec_offer_guesses(ec_cache *cache, ec_layer layer, const ec_guess *guesses, uint32_t count, uint64_t making_ns);

/* Returns a slab's data, waiting for it if necessary and adding that time to `*waiting_ns`. The data is valid
 * until ec_release, and a thread must not hold two slabs at once. Returns NULL once any read has failed. */
const void *ec_acquire(ec_cache *cache, uint32_t matrix, uint32_t expert, uint64_t *waiting_ns,
                       ec_error *error);

/* Ends a use of a slab. `finished` says that the step needs no more of this slab. */
void ec_release(ec_cache *cache, uint32_t matrix, uint32_t expert, bool finished);

/* Shrinks or grows the cache to `budget` bytes, but never beyond the budget given to ec_open. */
void ec_resize(ec_cache *cache, uint64_t budget);

const ec_stats *ec_statistics(const ec_cache *cache);

void ec_close(ec_cache *cache);
