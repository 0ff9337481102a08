/* The graph nodes that multiply by experts in the cache. */
#ifndef GGUFKIT_CACHED_H
#define GGUFKIT_CACHED_H

#include "stream.h"

/* Sorts a layer's picks by expert, and starts every read that they need. `ids` is contiguous. */
tensor *plan_node(ggml *context, const layer *l, tensor *ids);

/* Stands in for ggml_mul_mat_id on one of that layer's matrices. Threads take experts from the
 * plan as they become free, so those that are here are multiplied while the others arrive. */
tensor *product_node(ggml *context, const layer *l, tensor *weight, tensor *input, tensor *plan);

#endif
