/* Concurrent direct reads for cache.c. They use the system's asynchronous I/O, or else a pool of threads. */
#pragma once

#include "../system.h"

typedef struct rd_request {
    sys_request read; /* It comes first, so that a pointer to it is also one to the request. */
    struct rd_request *next;
} rd_request;

typedef struct rd_reader rd_reader;

/* This is called on one of the reader's threads or in rd_poll, with the reads that ended together, so that
 * their successors can start in one system call. `error` is 0, an errno or SYS_TRUNCATED. */
typedef void (*rd_finished)(void *owner, rd_request *const *requests, size_t count, int error);

/* Returns NULL if there is no memory, or no thread can be started. */
rd_reader *rd_open(rd_finished finished, void *owner);

/* Returns 0 if reads are asynchronous, or else the errno that made it fall back on threads. */
int rd_fallback(const rd_reader *reader);

/* Starts the reads, and returns at once. */
void rd_start(rd_reader *reader, rd_request *const *requests, size_t count);

/* Finishes on this thread the reads that are done, without waiting for any. */
void rd_poll(rd_reader *reader);

/* Stops the reader's threads. Every read must have finished. */
void rd_close(rd_reader *reader);
