/* A loaded model's weights: which files they are mapped from, where the experts are, and which of
 * the other weights every token reads. */
#pragma once

#include "../host.h"
#include "../system.h"

/* A file that llama.cpp has mapped for a model. */
typedef struct mapping {
    struct mapping *next;  /* the next mapping of the same model */
    struct mapping *older; /* the next in the list of all the process's mappings */
    const uint8_t *start;  /* where the file's first byte is */
    _Atomic size_t size;
    int fd, error; /* a descriptor for direct reads; or -1, and the errno of opening one */
    char path[];
} mapping;

/* Adds a mapping to `*list`. From now on, a page of the file that cannot be read stops the process with the
 * file's name, and not with a bare bus error. */
void add_mapping(mapping **list, const void *start, size_t size, int fd, bool direct);

/* Returns the mapping that contains a whole range, or NULL. */
const mapping *mapping_of(const mapping *list, const void *start, size_t size);

void drop_mappings(mapping *list);

typedef struct {
    tensor *weight;
    const mapping *file; /* NULL if llama.cpp has its own copy, as on a GPU */
    const uint8_t *data;
    size_t slab_bytes;
    uint32_t experts;
    uint32_t block, family, stage; /* A layer is a block's matrices of one family; stage is gate, up or down. */
} expert_matrix;

/* A family is a kind of expert tensor: ffn_*_exps, which profiles count, ffn_*_chexps or attn_v_exps. */
enum { ROUTED_FFN, CHUNKED_FFN, ATTENTION };

typedef struct {
    ggml *const *contexts;
    size_t n_contexts;
    const mapping *files;
} loaded_weights;

bool holds_experts(const tensor *weight);

/* Lists the matrices of experts by block, family and order of use. The caller frees the list.
 * `experts` is the number of experts that the header gives. */
expert_matrix *find_experts(const loaded_weights *w, uint32_t experts, uint32_t *count);

/* Reads the mapped dense weights into memory, locks them if it may, and returns the bytes left unlocked. */
uint64_t load_dense(const loaded_weights *w);
