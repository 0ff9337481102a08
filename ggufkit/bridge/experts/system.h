/* What streaming asks of Linux: free memory, the page cache, and threads. Free of ggml. */
#ifndef GGUFKIT_SYSTEM_H
#define GGUFKIT_SYSTEM_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The bytes that this process could still take, the page cache counting as free, within any
 * container's limit. `root` goes before /proc and /sys. UINT64_MAX if nothing says. */
uint64_t available_memory(const char *root);

/* These take any range of a mapped file, and widen it to whole pages. */
void request_range(const void *start, size_t size); /* starts reading exactly that much */
void await_range(const void *start, size_t size);   /* waits until it is there (Linux 5.14) */
bool lock_range(const void *start, size_t size);    /* and keeps it, if the process may */
void scatter_range(const void *start, size_t size); /* a fault there reads only its own page */

/* A thread that leaves all signals to the host's threads. Returns 0 or an errno. */
int start_thread(pthread_t *thread, void *(*run)(void *), void *argument);

#endif
