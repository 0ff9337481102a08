/* Direct reads, many at a time: by the kernel's asynchronous calls, or else by a pool of threads.
 * Private to cache.c. */
#ifndef GGUFKIT_READS_H
#define GGUFKIT_READS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { RD_ALIGNMENT = 4096 }; /* of addresses, offsets and sizes; it suits every drive */
enum { RD_DEPTH = 64 };       /* the most reads that may be under way */
enum { RD_CUT_OFF = -1 };     /* in place of an errno */

typedef struct rd_request {
    int fd;
    uint8_t *into;
    uint64_t offset;
    size_t size;
    size_t least; /* a file may end within the last aligned block, but not before this */

    struct rd_request *next; /* the reader's own, like the next one */
    atomic_bool started;
} rd_request;

typedef struct rd_reader rd_reader;

/* Called on one of the reader's threads or in rd_poll, with 0, an errno or RD_CUT_OFF. */
typedef void (*rd_finished)(void *owner, rd_request *request, int error);

/* NULL if there is no memory, or no thread to be had. */
rd_reader *rd_open(rd_finished finished, void *owner);

/* 0 if reads are asynchronous; else the errno for which threads make them. */
int rd_fallback(const rd_reader *reader);

/* Returns at once. */
void rd_start(rd_reader *reader, rd_request *const *requests, size_t count);

/* Finishes on this thread the reads that are done, without waiting for any. */
void rd_poll(rd_reader *reader);

/* Every read must have finished. */
void rd_close(rd_reader *reader);

#endif
