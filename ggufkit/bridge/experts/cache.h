/* A cache of experts' slabs in the process's own memory, filled by direct reads.
 *
 * Plain C11 and Linux, and free of ggml. It never prints and never exits. Any thread may call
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
    int fd;           /* from ec_open_file */
    uint64_t offset;
    size_t slab_bytes;
    uint32_t experts;
} ec_matrix;

/* Neighbours in the list of matrices, which one choice of experts indexes, in the order of use. */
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

/* A descriptor for direct reads; or -1 and errno, if the file system does not make them. */
int ec_open_file(const char *path);

/* The budget that would hold every slab. */
uint64_t ec_whole_size(const ec_matrix *matrices, uint32_t count);

/* Whatever the budget, it holds one slab of each size. Paths and descriptors must outlive it.
 * Returns NULL if the memory cannot be had. */
ec_cache *ec_open(const ec_matrix *matrices, uint32_t count, uint64_t budget);

/* 0 if reads are asynchronous; else the errno for which threads make them. */
int ec_fallback(const ec_cache *cache);

/* Takes `order`, hottest first, as the opinion to start from, and reads it in while there is room
 * and nothing else to read. Call it at most once. */
void ec_warm(ec_cache *cache, const ec_expert *order, size_t count);

/* Starts reading what a step needs, and sorts `uses` so that what is here comes first. */
void ec_expect(ec_cache *cache, ec_layer layer, ec_use *uses, uint32_t count);

/* Reads ahead for a layer whose choice is not made yet: its `count` most used experts. */
void ec_foresee(ec_cache *cache, ec_layer layer, uint32_t count);

/* Waits for a slab, adding the time to `*waiting_ns`. It stays until ec_release, and a thread must
 * not hold two. Returns NULL once any read has failed. */
const void *ec_acquire(ec_cache *cache, uint32_t matrix, uint32_t expert, uint64_t *waiting_ns,
                       ec_error *error);

/* `finished` says that the step needs no more of this slab. */
void ec_release(ec_cache *cache, uint32_t matrix, uint32_t expert, bool finished);

/* Gives memory back, or takes it again, up to the budget that it was opened with. */
void ec_resize(ec_cache *cache, uint64_t budget);

const ec_stats *ec_statistics(const ec_cache *cache);

void ec_close(ec_cache *cache);

#endif
