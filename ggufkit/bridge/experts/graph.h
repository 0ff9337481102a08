/* The graph nodes that stream experts. A pick is one token's choice of one expert.
 *
 * Each layer gets a node on its expert ids. With hints that is all: it prefetches the chosen slabs
 * and passes the ids on. With the cache, it sorts the picks by expert, cached ones first, and starts
 * the reads for all the layer's matrices. A second kind of node then stands in for ggml_mul_mat_id:
 * each thread takes the next expert, waits for that one slab, and runs ggml's own operation on it.
 * So arithmetic overlaps reading, a slab may lie anywhere in memory, and one slot is enough.
 */
#ifndef GGUFKIT_GRAPH_H
#define GGUFKIT_GRAPH_H

#include "stream.h"

/* Builds nodes that give the result of ggml_mul_mat_id. `s` is the stream of the weight's model. */
tensor *multiply_experts(const stream *s, ggml *context, tensor *weight, tensor *input, tensor *ids);

/* Tells whether the operation multiplies by experts that lie in a repacking buffer. */
bool would_repack_experts(const tensor *operation);

/* Forgets the nodes that this thread built last, since their context may be gone. */
void forget_graph(void);

/* Keeps to ggml's own nodes from now on, for a program that inspects them, as llama-imatrix does. */
void keep_own_nodes(void);

#endif
