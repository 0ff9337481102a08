#include "weights.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../messages.h"

/* ---- Mapped files ---- */

/* A signal handler walks this list, so a mapping that is dropped stays in it, with no size. */
static _Atomic(mapping *) newest;

static bool contains(const mapping *m, const void *start, size_t size) {
    const uintptr_t offset = (uintptr_t)start - (uintptr_t)m->start;
    return offset < m->size && size <= m->size - offset;
}

static void name_unreadable_file(const void *address) {
    for (const mapping *m = newest; m; m = m->older)
        if (contains(m, address, 1))
            die("%s is cut off, or cannot be read. Check the drive, and the file with: ggufkit validate", m->path);
}

static void catch_faults(void) { sys_on_mapping_fault(name_unreadable_file); }

void add_mapping(mapping **list, const void *start, size_t size, int fd, bool direct) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, catch_faults);

    char path[SYS_PATH_SIZE], reopen_path[SYS_PATH_SIZE];
    sys_name_file(fd, path, reopen_path);
    mapping *m = check_alloc(calloc(1, sizeof *m + strlen(path) + 1));
    strcpy(m->path, path);
    m->start = start;
    m->size = size;
    m->fd = direct ? sys_open_direct(reopen_path) : -1;
    m->error = m->fd < 0 ? errno : 0;
    m->next = *list;
    *list = m;
    m->older = newest;
    while (!atomic_compare_exchange_weak(&newest, &m->older, m)) continue;
}

const mapping *mapping_of(const mapping *list, const void *start, size_t size) {
    while (list && !contains(list, start, size)) list = list->next;
    return list;
}

void drop_mappings(mapping *list) {
    for (mapping *m = list; m; m = m->next) {
        m->size = 0;
        sys_close(m->fd);
    }
}

/* ---- Weights ---- */

/* Returns the tensor after `t`, or the first if `t` is NULL. `*context` is the index of the next context. */
static tensor *next_weight(const loaded_weights *w, size_t *context, tensor *t) {
    t = t ? host()->ggml_get_next_tensor(w->contexts[*context - 1], t) : NULL;
    while (!t && *context < w->n_contexts) t = host()->ggml_get_first_tensor(w->contexts[(*context)++]);
    return t;
}

/* Loops `t` over every tensor of a model. The outer loop runs once, and only declares `context`. */
#define EACH_WEIGHT(t, w)                                     \
    for (size_t context = 0, once = 1; once; once = 0)        \
        for (tensor *t = next_weight(w, &context, NULL); t; t = next_weight(w, &context, t))

static bool is_named(const tensor *t, const char *name) { return !strcmp(host()->ggml_get_name(t), name); }

/* Returns the file from which the CPU reads the tensor in place, or NULL. */
static const mapping *file_of(const loaded_weights *w, const tensor *t) {
    if (tensor_layout_is_known() && !is_in_buffer(t, MAPPED_BUFFER)) return NULL;
    return mapping_of(w->files, host()->ggml_get_data(t), host()->ggml_nbytes(t));
}

/* ---- Experts ---- */

/* The tensors of experts are ffn_*_exps, ffn_*_chexps and attn_v_exps. */
bool holds_experts(const tensor *weight) {
    static const char ENDING[] = "exps.weight";
    const char *name = host()->ggml_get_name(weight);
    const size_t length = strlen(name);
    return length >= sizeof ENDING && !strcmp(name + length + 1 - sizeof ENDING, ENDING);
}

/* Fills `m`, and returns false if the tensor is not a matrix of experts. */
static bool describe_experts(const loaded_weights *w, tensor *t, uint32_t experts, expert_matrix *m) {
    const char *name = host()->ggml_get_name(t);
    *m = (expert_matrix){.weight = t, .data = host()->ggml_get_data(t)};
    if (!holds_experts(t) || !m->data || sscanf(name, "blk.%9u.", &m->block) != 1) return false;
    m->family = !strstr(name, ".ffn_") ? ATTENTION : !strstr(name, "_exps") ? CHUNKED_FFN : ROUTED_FFN;
    m->stage = strstr(name, "gate") ? 0 : strstr(name, "down") ? 2 : 1;
    m->experts = tensor_layout_is_known() ? (uint32_t)t->ne[2] : m->family == ROUTED_FFN ? experts : 0;
    m->slab_bytes = m->experts ? host()->ggml_nbytes(t) / m->experts : 0;
    m->file = file_of(w, t);
    return m->slab_bytes && host()->ggml_nrows(t) > m->experts; /* One row per expert would be a norm. */
}

static int in_order_of_use(const void *a, const void *b) {
    const expert_matrix *x = a, *y = b;
    if (x->block != y->block) return x->block < y->block ? -1 : 1;
    if (x->family != y->family) return x->family < y->family ? -1 : 1;
    return (x->stage > y->stage) - (x->stage < y->stage);
}

expert_matrix *find_experts(const loaded_weights *w, uint32_t experts, uint32_t *count) {
    size_t most = 1;
    EACH_WEIGHT(t, w) most += holds_experts(t);
    expert_matrix *found = check_alloc(calloc(most, sizeof *found));
    *count = 0;
    EACH_WEIGHT(t, w) *count += describe_experts(w, t, experts, &found[*count]);
    qsort(found, *count, sizeof *found, in_order_of_use);
    return found;
}

/* ---- Dense weights ---- */

/* A token reads only a few rows of a table, or of embeddings that are not also the output. */
static bool is_sparse(const tensor *t, bool tied) {
    return is_named(t, TABLE_NAME) || (!tied && is_named(t, "token_embd.weight"));
}

static bool is_dense(const loaded_weights *w, const tensor *t, bool tied) {
    return file_of(w, t) && !holds_experts(t) && !is_sparse(t, tied);
}

uint64_t load_dense(const loaded_weights *w) {
    bool tied = true;
    uint64_t total = 0, locked = 0;
    const void *counted = NULL; /* tied embeddings may be two tensors over the same bytes */
    EACH_WEIGHT(t, w) tied &= !is_named(t, "output.weight");
    EACH_WEIGHT(t, w) {
        if (file_of(w, t) && is_sparse(t, tied))
            sys_disable_readahead(host()->ggml_get_data(t), host()->ggml_nbytes(t));
        if (!is_dense(w, t, tied) || host()->ggml_get_data(t) == counted) continue;
        if (is_named(t, "token_embd.weight")) counted = host()->ggml_get_data(t);
        total += host()->ggml_nbytes(t);
    }
    if (total > sys_available_memory("") / 10 * 9) return total; /* Locking them could exhaust the memory. */

    EACH_WEIGHT(t, w)
        if (is_dense(w, t, tied)) sys_prefetch(host()->ggml_get_data(t), host()->ggml_nbytes(t));
    EACH_WEIGHT(t, w) {
        if (!is_dense(w, t, tied)) continue;
        if (sys_lock(host()->ggml_get_data(t), host()->ggml_nbytes(t))) locked += host()->ggml_nbytes(t);
        else sys_populate(host()->ggml_get_data(t), host()->ggml_nbytes(t));
    }
    return total > locked ? total - locked : 0;
}
