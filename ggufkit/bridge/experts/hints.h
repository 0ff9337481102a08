/* The graph node that asks the kernel for a layer's slabs, and changes nothing else. */
#ifndef GGUFKIT_HINTS_H
#define GGUFKIT_HINTS_H

#include "stream.h"

/* A copy of `ids`, which is contiguous, for ggml_mul_mat_id to take in their place. It makes no
 * use of a tensor's fields. With streaming off, it only records. */
tensor *hints_node(ggml *context, const layer *l, tensor *ids);

#endif
