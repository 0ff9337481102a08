/* The files that llama.cpp has mapped for a model. Free of ggml. */
#ifndef GGUFKIT_MAPPINGS_H
#define GGUFKIT_MAPPINGS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct mapping {
    struct mapping *next;  /* of the same model */
    struct mapping *older; /* of the process */
    const uint8_t *start;  /* where the file's first byte is */
    _Atomic size_t size;
    int fd, error; /* for direct reads; or -1, and why there are none */
    char path[];
} mapping;

/* Adds to `*list`. From now on, a page of the file that cannot be read stops the process with the
 * file's name, and not with a bare bus error. */
void add_mapping(mapping **list, const void *start, size_t size, int fd, bool direct);

/* The one that holds all of a range, or NULL. */
const mapping *mapping_of(const mapping *list, const void *start, size_t size);

void drop_mappings(mapping *list);

#endif
