#include "kernel.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "../messages.h"
#include "tensors.h"

enum { CONTEXT_BYTES = 16 << 10, GRAPH_NODES = 8, CACHE_LINE = 64 };

struct kernel {
    kernel *next;
    backend *cpu;
    ggml *context;
    uint8_t *room;
    size_t room_size;
};

struct kernel_pool {
    pthread_mutex_t lock;
    kernel *idle;
};

kernel_pool *open_kernels(void) {
    kernel_pool *pool = granted(calloc(1, sizeof *pool));
    pthread_mutex_init(&pool->lock, NULL);
    return pool;
}

void close_kernels(kernel_pool *pool) {
    if (!pool) return;
    for (kernel *k; (k = pool->idle); free(k)) {
        pool->idle = k->next;
        host()->ggml_backend_free(k->cpu);
        host()->ggml_free(k->context);
        free(k->room);
    }
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

static kernel *new_kernel(void) {
    device *cpu = host()->ggml_backend_dev_by_type(GGML_CPU_DEVICE);
    void *symbol = host()->ggml_backend_reg_get_proc_address(host()->ggml_backend_dev_backend_reg(cpu),
                                                             "ggml_backend_set_n_threads");
    if (!symbol) stop("this ggml's CPU backend takes no number of threads. Use `ggufkit exec --stream hints`");
    void (*set_threads)(backend *, int);
    memcpy(&set_threads, &symbol, sizeof symbol);
    kernel *k = granted(calloc(1, sizeof *k));
    k->cpu = granted(host()->ggml_backend_dev_init(cpu, NULL));
    k->context = granted(host()->ggml_init((ggml_options){.size = CONTEXT_BYTES, .no_alloc = true}));
    set_threads(k->cpu, 1);
    return k;
}

kernel *take_kernel(kernel_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    kernel *k = pool->idle;
    if (k) pool->idle = k->next;
    else k = new_kernel();
    pthread_mutex_unlock(&pool->lock);
    return k;
}

void return_kernel(kernel_pool *pool, kernel *k) {
    pthread_mutex_lock(&pool->lock);
    k->next = pool->idle;
    pool->idle = k;
    pthread_mutex_unlock(&pool->lock);
}

/* ---- One product ---- */

static size_t whole_lines(size_t size) { return (size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE; }

static uint8_t *room_for(kernel *k, size_t size) {
    if (size > k->room_size) {
        free(k->room);
        k->room = granted(aligned_alloc(CACHE_LINE, k->room_size = whole_lines(size)));
    }
    return k->room;
}

static uint8_t *input_of(const product *p, uint32_t pick) {
    const size_t used = (size_t)p->output->ne[1], place = pick % used % (size_t)p->input->ne[1];
    return (uint8_t *)p->input->data + place * p->input->nb[1] + pick / used * p->input->nb[2];
}

static uint8_t *output_of(const product *p, uint32_t pick) {
    return (uint8_t *)p->output->data + pick * p->output->nb[1] + (size_t)p->first_row * sizeof(float);
}

static tensor *over(kernel *k, const void *data, int type, int64_t a, int64_t b, int64_t c) {
    tensor *t = host()->ggml_new_tensor_3d(k->context, type, a, b, c);
    t->data = (void *)(uintptr_t)data;
    return t;
}

/* Several tokens' inputs are gathered first, and their results scattered afterwards. */
void compute_product(kernel *k, const product *p) {
    const int64_t width = p->weight->ne[0];
    const size_t in_bytes = (size_t)width * p->input->nb[0], out_bytes = (size_t)p->rows * sizeof(float);
    const size_t ids_size = whole_lines(p->count * sizeof(int32_t)), in_size = whole_lines(p->count * in_bytes);
    uint8_t *ids = room_for(k, ids_size + in_size + p->count * out_bytes), *in = ids + ids_size, *out = in + in_size;
    memset(ids, 0, ids_size);
    if (p->count == 1) in = input_of(p, p->picks[0]), out = output_of(p, p->picks[0]);
    else for (uint32_t i = 0; i < p->count; i++) memcpy(in + i * in_bytes, input_of(p, p->picks[i]), in_bytes);

    host()->ggml_reset(k->context);
    tensor *result = host()->ggml_mul_mat_id(
        k->context, over(k, p->slab + (size_t)p->first_row * p->weight->nb[1], p->weight->type, width, p->rows, 1),
        over(k, in, p->input->type, width, 1, p->count), over(k, ids, GGML_I32, 1, p->count, 1));
    result->data = out;
    graph *g = host()->ggml_new_graph_custom(k->context, GRAPH_NODES, false);
    host()->ggml_build_forward_expand(g, result);
    if (host()->ggml_backend_graph_compute(k->cpu, g)) stop("ggml failed to multiply by %s", p->weight->name);

    if (p->count > 1)
        for (uint32_t i = 0; i < p->count; i++) memcpy(output_of(p, p->picks[i]), out + i * out_bytes, out_bytes);
}
