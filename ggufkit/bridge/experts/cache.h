/* A cache of experts' slabs in the process's own memory, filled by direct reads.
 *
 * A slab is one expert's part of a tensor, and a step is one pass of a token or a batch.
 *
 * The cache knows nothing of ggml. It never prints and never exits. Any thread may call
 * anything between ec_open and ec_close. For each layer a runtime calls ec_expect, and then
 * ec_acquire and ec_release around its use of each slab. Only those two matter for correctness:
 * the rest decides what is read early and what is kept, so a step may be abandoned at any point.
 */
#ifndef GGUFKIT_CACHE_H
#define GGUFKIT_CACHE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct ec_cache ec_cache;

/* A tensor with one slab for each expert, end to end. */
typedef struct {
    const char *path; /* for messages */
    int fd;           /* from sys_open_direct */
    uint64_t offset;
    size_t slab_bytes;
    uint32_t experts;
} ec_matrix;

/* A run of matrices in the list, in their order of use, which one choice of experts indexes. */
typedef struct {
    uint32_t first, count;
} ec_layer;

typedef struct {
    uint32_t expert, picks;
} ec_use;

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
    _Atomic uint64_t wanted, missed; /* bytes of slabs that steps needed, and did not find here */
    _Atomic uint64_t read, warmed;   /* bytes read for steps, and for the fill order */
    _Atomic uint64_t reading_ns;     /* with at least one read under way */
    _Atomic uint64_t held;           /* bytes of memory in use now */
} ec_stats;

/* Returns the budget that would hold every slab. */
uint64_t ec_whole_size(const ec_matrix *matrices, uint32_t count);

/* Opens a cache, or returns NULL if the memory cannot be had. Whatever the budget, it holds one slab
 * of each size. Paths and descriptors must outlive it. */
ec_cache *ec_open(const ec_matrix *matrices, uint32_t count, uint64_t budget);

/* Returns 0 if reads are asynchronous, or else the errno that made it fall back on threads. */
int ec_fallback(const ec_cache *cache);

/* Sets the first scores from `order`, which lists the hottest expert first, and reads those experts
 * while there is room and nothing else to read. Call it at most once. */
void ec_warm(ec_cache *cache, const ec_expert *order, size_t count);

/* Starts reading what a step needs, and sorts `uses` so that the cached experts come first. */
void ec_expect(ec_cache *cache, ec_layer layer, ec_use *uses, uint32_t count);

/* Starts reading the `count` most used experts of a layer whose router has not run yet. */
void ec_prefetch(ec_cache *cache, ec_layer layer, uint32_t count);

/* Waits for a slab, adding the time to `*waiting_ns`. It stays until ec_release, and a thread must
 * not hold two. Returns NULL once any read has failed. */
const void *ec_acquire(ec_cache *cache, uint32_t matrix, uint32_t expert, uint64_t *waiting_ns,
                       ec_error *error);

/* Ends a use of a slab. `finished` says that the step needs no more of this slab. */
void ec_release(ec_cache *cache, uint32_t matrix, uint32_t expert, bool finished);

/* Gives memory back, or takes it again, up to the budget that it was opened with. */
void ec_resize(ec_cache *cache, uint64_t budget);

const ec_stats *ec_statistics(const ec_cache *cache);

void ec_close(ec_cache *cache);

#endif
