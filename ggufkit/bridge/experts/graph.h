/* What becomes of llama.cpp's ggml_mul_mat_id while it builds a graph. */
#ifndef GGUFKIT_GRAPH_H
#define GGUFKIT_GRAPH_H

#include "stream.h"

/* The same result as ggml_mul_mat_id. `s` is the stream of the weight's model. */
tensor *multiply_experts(const stream *s, ggml *context, tensor *weight, tensor *input, tensor *ids);

/* Whether the operation multiplies by experts that lie in a repacking buffer. */
bool would_repack_experts(const tensor *operation);

/* Whatever this thread built last may be gone. */
void forget_graph(void);

/* The program looks at a graph's nodes, as llama-imatrix does, so they must be ggml's own. */
void keep_own_nodes(void);

#endif
