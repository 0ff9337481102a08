#include "product.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "../messages.h"

enum { CONTEXT_BYTES = 16 << 10, GRAPH_NODES = 8, CACHE_LINE = 64 };

typedef struct {
    uint8_t *memory;
    size_t size;
} scratch;

struct workspace {
    workspace_pool *pool;
    workspace *next;
    ggml *context;
    scratch ids, rows, work;
};

struct workspace_pool {
    pthread_mutex_t lock;
    workspace *idle;
    cpu_functions cpu;
};

workspace_pool *open_workspaces(cpu_functions cpu) {
    workspace_pool *pool = check_alloc(calloc(1, sizeof *pool));
    pthread_mutex_init(&pool->lock, NULL);
    pool->cpu = cpu;
    return pool;
}

void close_workspaces(workspace_pool *pool) {
    if (!pool) return;
    for (workspace *w; (w = pool->idle); free(w)) {
        pool->idle = w->next;
        host()->ggml_free(w->context);
        free(w->ids.memory), free(w->rows.memory), free(w->work.memory);
    }
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

static workspace *new_workspace(workspace_pool *pool) {
    workspace *w = check_alloc(calloc(1, sizeof *w));
    w->pool = pool;
    w->context = check_alloc(host()->ggml_init((ggml_options){.size = CONTEXT_BYTES, .no_alloc = true}));
    return w;
}

workspace *take_workspace(workspace_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    workspace *w = pool->idle;
    if (w) pool->idle = w->next;
    else w = new_workspace(pool);
    pthread_mutex_unlock(&pool->lock);
    return w;
}

void return_workspace(workspace *w) {
    workspace_pool *pool = w->pool;
    pthread_mutex_lock(&pool->lock);
    w->next = pool->idle;
    pool->idle = w;
    pthread_mutex_unlock(&pool->lock);
}

/* ---- One product ---- */

static _Thread_local bool computing;

bool is_in_product(void) { return computing; }

static size_t round_to_line(size_t size) { return (size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE; }

static uint8_t *scratch_of_size(scratch *s, size_t size) {
    if (size >= s->size) {
        free(s->memory);
        s->memory = check_alloc(malloc((s->size = size + 1) + CACHE_LINE));
    }
    return s->memory + -(uintptr_t)s->memory % CACHE_LINE;
}

/* Returns a pick's input row. A token has either one row for each of its picks, or one that all of them share. */
static uint8_t *input_of(const product *p, uint32_t pick) {
    const size_t used = (size_t)p->output->ne[1], place = pick % used % (size_t)p->input->ne[1];
    return (uint8_t *)p->input->data + place * p->input->nb[1] + pick / used * p->input->nb[2];
}

static uint8_t *output_of(const product *p, uint32_t pick) {
    return (uint8_t *)p->output->data + pick * p->output->nb[1] + (size_t)p->first_row * sizeof(float);
}

static tensor *view_of(workspace *w, const void *data, int type, int64_t a, int64_t b, int64_t c) {
    tensor *t = host()->ggml_new_tensor_3d(w->context, type, a, b, c);
    t->data = (void *)(uintptr_t)data;
    return t;
}

void multiply(workspace *w, matrix_rows m, const void *in, uint32_t count, void *out) {
    void *ids = memset(scratch_of_size(&w->ids, count * sizeof(int32_t)), 0, count * sizeof(int32_t));
    host()->ggml_reset(w->context);
    tensor *result = host()->ggml_mul_mat_id(w->context, view_of(w, m.data, m.type, m.width, m.rows, 1),
                                             view_of(w, in, GGML_F32, m.width, 1, count),
                                             view_of(w, ids, GGML_I32, 1, count, 1));
    result->data = out;
    graph *g = host()->ggml_new_graph_custom(w->context, GRAPH_NODES, false);
    host()->ggml_build_forward_expand(g, result);
    /* ggml converts the input into this memory. Its own would not be aligned, which slows wide vector loads. */
    compute_plan plan = w->pool->cpu.plan(g, 1, NULL);
    plan.work_data = scratch_of_size(&w->work, plan.work_size);
    computing = true;
    if (w->pool->cpu.compute(g, &plan)) die("ggml failed to multiply by %s", m.name);
    computing = false;
}

/* The inputs of several tokens are first gathered into scratch memory, and their results scattered afterwards. */
void compute_product(workspace *w, const product *p) {
    const uint8_t *first_row = p->slab + (size_t)p->first_row * p->weight->nb[1];
    const matrix_rows m = {p->weight->name, first_row, p->weight->type, p->weight->ne[0], p->rows};
    if (p->count == 1) {
        multiply(w, m, input_of(p, p->picks[0]), 1, output_of(p, p->picks[0]));
        return;
    }
    const size_t in_bytes = (size_t)m.width * sizeof(float), out_bytes = (size_t)m.rows * sizeof(float);
    const size_t in_size = round_to_line(p->count * in_bytes);
    uint8_t *in = scratch_of_size(&w->rows, in_size + p->count * out_bytes), *out = in + in_size;
    for (uint32_t i = 0; i < p->count; i++) memcpy(in + i * in_bytes, input_of(p, p->picks[i]), in_bytes);
    multiply(w, m, in, p->count, out);
    for (uint32_t i = 0; i < p->count; i++) memcpy(output_of(p, p->picks[i]), out + i * out_bytes, out_bytes);
}
