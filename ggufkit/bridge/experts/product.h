/* llama.cpp's own multiplication, run by the calling thread on some rows of one slab.
 *
 * It is the operation that the graph would have run, with one expert in place of all. ggml computes
 * each row of a result by itself, and picks its kernel by the type and by the number of tokens that
 * chose the expert. Both stay the same here, so every bit of the result does.
 */
#ifndef GGUFKIT_PRODUCT_H
#define GGUFKIT_PRODUCT_H

#include "../host.h"

/* A workspace is a CPU backend of one thread, with scratch memory. A thread takes one from the pool. */
typedef struct workspace workspace;
typedef struct workspace_pool workspace_pool;

typedef struct {
    const tensor *weight, *input; /* as ggml_mul_mat_id takes them */
    tensor *output;
    const uint8_t *slab;
    int64_t first_row, rows;
    const uint32_t *picks; /* places in the flat list of ids */
    uint32_t count;
} product;

workspace_pool *open_workspaces(void);
void close_workspaces(workspace_pool *pool);

workspace *take_workspace(workspace_pool *pool);
void return_workspace(workspace_pool *pool, workspace *w);

void compute_product(workspace *w, const product *p);

#endif
