#include "weights.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../messages.h"
#include "system.h"
#include "tensors.h"

/* The tensor after `t`; with NULL, the first. `*context` says where the walk is. */
static tensor *next_weight(const loaded_weights *w, size_t *context, tensor *t) {
    t = t ? host()->ggml_get_next_tensor(w->contexts[*context - 1], t) : NULL;
    while (!t && *context < w->n_contexts) t = host()->ggml_get_first_tensor(w->contexts[(*context)++]);
    return t;
}

#define EACH_WEIGHT(t, w)                                     \
    for (size_t context = 0, once = 1; once; once = 0)        \
        for (tensor *t = next_weight(w, &context, NULL); t; t = next_weight(w, &context, t))

static bool is_named(const tensor *t, const char *name) { return !strcmp(host()->ggml_get_name(t), name); }

/* NULL unless the CPU reads the tensor in place. */
static const mapping *file_of(const loaded_weights *w, const tensor *t) {
    if (tensors_are_known() && !is_in_buffer(t, "CPU_Mapped")) return NULL;
    return mapping_of(w->files, host()->ggml_get_data(t), host()->ggml_nbytes(t));
}

/* ---- Experts ---- */

/* ffn_*_exps, ffn_*_chexps and attn_v_exps */
bool holds_experts(const tensor *weight) {
    static const char ENDING[] = "exps.weight";
    const char *name = host()->ggml_get_name(weight);
    const size_t length = strlen(name);
    return length >= sizeof ENDING && !strcmp(name + length + 1 - sizeof ENDING, ENDING);
}

static bool describe(const loaded_weights *w, tensor *t, uint32_t experts, expert_matrix *m) {
    const char *name = host()->ggml_get_name(t);
    *m = (expert_matrix){.weight = t, .data = host()->ggml_get_data(t)};
    if (!holds_experts(t) || !m->data || sscanf(name, "blk.%9u.", &m->block) != 1) return false;
    m->family = !strstr(name, ".ffn_") ? 2 : !strstr(name, "_exps") ? 1 : ROUTED_FFN;
    m->stage = strstr(name, "gate") ? 0 : strstr(name, "down") ? 2 : 1;
    m->experts = tensors_are_known() ? (uint32_t)t->ne[2] : m->family == ROUTED_FFN ? experts : 0;
    m->slab_bytes = m->experts ? host()->ggml_nbytes(t) / m->experts : 0;
    m->file = file_of(w, t);
    return m->slab_bytes && host()->ggml_nrows(t) > m->experts; /* not a norm for each expert */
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
    expert_matrix *found = granted(calloc(most, sizeof *found));
    *count = 0;
    EACH_WEIGHT(t, w) *count += describe(w, t, experts, &found[*count]);
    qsort(found, *count, sizeof *found, in_order_of_use);
    return found;
}

/* ---- The rest ---- */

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
        if (file_of(w, t) && is_sparse(t, tied)) scatter_range(host()->ggml_get_data(t), host()->ggml_nbytes(t));
        if (!is_dense(w, t, tied) || host()->ggml_get_data(t) == counted) continue;
        if (is_named(t, "token_embd.weight")) counted = host()->ggml_get_data(t);
        total += host()->ggml_nbytes(t);
    }
    if (total > available_memory("") / 10 * 9) return total; /* locking them could be fatal */

    EACH_WEIGHT(t, w)
        if (is_dense(w, t, tied)) request_range(host()->ggml_get_data(t), host()->ggml_nbytes(t));
    EACH_WEIGHT(t, w) {
        if (!is_dense(w, t, tied)) continue;
        if (lock_range(host()->ggml_get_data(t), host()->ggml_nbytes(t))) locked += host()->ggml_nbytes(t);
        else await_range(host()->ggml_get_data(t), host()->ggml_nbytes(t));
    }
    return total > locked ? total - locked : 0;
}
