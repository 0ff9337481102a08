/* llama.cpp's own multiplication, run by the calling thread on some rows of one slab.
 *
 * It is the operation that the graph would have run, with one expert in place of all. ggml computes
 * each row of a result by itself, and picks its kernel by the type and by the number of tokens that
 * chose the expert. Those are kept, so every bit of the result is.
 */
#ifndef GGUFKIT_KERNEL_H
#define GGUFKIT_KERNEL_H

#include "../host.h"

/* A CPU backend of one thread, and room to work in. */
typedef struct kernel kernel;
typedef struct kernel_pool kernel_pool;

typedef struct {
    const tensor *weight, *input; /* as ggml_mul_mat_id takes them */
    tensor *output;
    const uint8_t *slab;
    int64_t first_row, rows;
    const uint32_t *picks; /* places in the flat list of ids */
    uint32_t count;
} product;

kernel_pool *open_kernels(void);
void close_kernels(kernel_pool *pool);

kernel *take_kernel(kernel_pool *pool);
void return_kernel(kernel_pool *pool, kernel *k);

void compute_product(kernel *k, const product *p);

#endif
