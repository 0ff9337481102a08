/* The clock, and the bytes that the calling thread has had read from storage. Needs _GNU_SOURCE. */
#ifndef GGUFKIT_METERS_H
#define GGUFKIT_METERS_H

#include <stdint.h>
#include <sys/resource.h>
#include <time.h>

static inline uint64_t clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static inline uint64_t storage_bytes(void) {
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return (uint64_t)usage.ru_inblock * 512;
}

#endif
