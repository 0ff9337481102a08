/* A loaded model's weights: where its experts are, and which of the rest every token reads. */
#ifndef GGUFKIT_WEIGHTS_H
#define GGUFKIT_WEIGHTS_H

#include "../host.h"
#include "mappings.h"

typedef struct {
    tensor *weight;
    const mapping *file; /* NULL if llama.cpp has its own copy, as on a GPU */
    const uint8_t *data;
    size_t slab_bytes;
    uint32_t experts;
    uint32_t block, family, stage; /* a layer is a block's matrices of one family */
} expert_matrix;

enum { ROUTED_FFN = 0 }; /* the family that profiles count */

typedef struct {
    ggml *const *contexts;
    size_t n_contexts;
    const mapping *files;
} loaded_weights;

bool holds_experts(const tensor *weight);

/* By block, family and order of use. The caller frees it. `experts` is the header's count. */
expert_matrix *find_experts(const loaded_weights *w, uint32_t experts, uint32_t *count);

/* Reads the mapped dense weights in, and locks them if it may. Returns the bytes left unlocked. */
uint64_t load_dense(const loaded_weights *w);

#endif
