/* Multiplies by some rows of one expert's slab on the calling thread, with ggml's own ggml_mul_mat_id.
 *
 * This is the operation that the graph would have run, but on one expert instead of all. ggml computes each
 * output row independently, and selects its kernel by the type and by the number of tokens that picked the
 * expert. Both are unchanged here, so the result is bit-identical.
 */
#pragma once

#include "../host.h"

/* A workspace is the memory in which one thread builds and computes small graphs. A thread takes one from the pool. */
typedef struct workspace workspace;
typedef struct workspace_pool workspace_pool;

typedef struct {
    const tensor *weight, *input; /* as ggml_mul_mat_id takes them */
    tensor *output;
    const uint8_t *slab;
    int64_t first_row, rows;
    const uint32_t *picks; /* indices into the flattened expert ids */
    uint32_t count;
} product;

typedef struct {
    const char *name; /* for an error message */
    const void *data;
    int type;
    int64_t width, rows;
} matrix_rows;

workspace_pool *open_workspaces(cpu_functions cpu);
void close_workspaces(workspace_pool *pool);

workspace *take_workspace(workspace_pool *pool);
void return_workspace(workspace *w);

void compute_product(workspace *w, const product *p);

/* Multiplies `count` contiguous rows of floats by a matrix. */
void multiply(workspace *w, matrix_rows matrix, const void *in, uint32_t count, void *out);

/* Tells whether this thread is computing a product. To ggml it is then thread 0 of a graph of its own. */
bool is_in_product(void);
