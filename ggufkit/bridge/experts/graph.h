/* The ggml graph nodes that stream experts. A pick is one token's choice of one expert, and a slab is one
 * expert's part of a tensor.
 *
 * Each layer gets a node on its expert ids. In "hints" mode that is the only node: it prefetches the picked
 * slabs into the page cache and passes the ids on. In "cache" mode, the node groups the picks by expert, cached
 * ones first, and starts the reads for all the layer's matrices. A second kind of node then replaces
 * ggml_mul_mat_id: each thread takes the next expert, waits for that one slab, and runs ggml's own operation on
 * it. So computation overlaps with reading, a slab can be anywhere in memory, and one cache slot is enough.
 */
#pragma once

#include "stream.h"

/* Builds nodes that give the result of ggml_mul_mat_id. `s` is the stream of the weight's model. */
tensor *multiply_experts(const stream *s, ggml *context, tensor *weight, tensor *input, tensor *ids);

/* Prefetches the experts that are about to be copied from `data` into a GPU's own cache, which `target` is part of.
 * It does nothing for any other copy. */
void prefetch_upload(const stream *s, const tensor *target, const void *data, size_t size);

/* Tells whether the operation multiplies by experts that are in a CPU_REPACK buffer. */
bool would_repack_experts(const tensor *operation);

/* Forgets the nodes that this thread built last, since their context may be gone. */
void forget_graph(void);

/* Stops replacing ggml_mul_mat_id nodes, for a program that inspects them, as llama-imatrix does. */
void keep_original_nodes(void);
