#include "graph.h"

#include <stdlib.h>
#include <string.h>

#include "../messages.h"

/* ---- Hints: prefetching the chosen slabs into the page cache ---- */

typedef struct {
    const uint8_t *start;
    size_t size;
} range;

/* Lists this thread's part of the chosen slabs, in the order in which ggml will read them. */
static size_t list_slabs(const layer *l, const int32_t *ids, size_t count, int thread, int threads, range *slabs) {
    const uint32_t experts = l->matrices[0]->experts;
    bool *chosen = check_alloc(calloc(experts, sizeof *chosen));
    for (size_t i = 0; i < count; i++)
        if ((uint32_t)ids[i] < experts) chosen[ids[i]] = true;
    size_t listed = 0;
    int slab_number = 0;
    for (const expert_matrix *const *m = l->matrices; m < l->matrices + l->count; m++)
        for (uint32_t expert = 0; expert < experts; expert++)
            if (chosen[expert] && slab_number++ % threads == thread)
                slabs[listed++] = (range){(*m)->data + expert * (*m)->slab_bytes, (*m)->slab_bytes};
    free(chosen);
    return listed;
}

/* Prefetches slabs, for --stats. ggml's page faults cannot be timed, so this also waits for the missing ones. */
static void request_and_measure(stream *s, range *slabs, size_t count, int threads) {
    size_t missing = 0;
    uint64_t waiting_ns = 0;
    for (size_t i = 0; i < count; i++) {
        const uint64_t before = sys_bytes_from_storage(), began = sys_clock_ns();
        sys_prefetch(slabs[i].start, slabs[i].size);
        const uint64_t read = sys_bytes_from_storage() - before;
        s->hinted += slabs[i].size;
        s->hinted_read += read;
        if (read || !sys_counts_storage()) slabs[missing++] = slabs[i], waiting_ns += sys_clock_ns() - began;
    }
    const uint64_t began = sys_clock_ns();
    for (size_t i = 0; i < missing; i++) sys_populate(slabs[i].start, slabs[i].size);
    s->hinted_ns += (waiting_ns + sys_clock_ns() - began) / (uint64_t)threads;
}

static void request_slabs(const layer *l, const int32_t *ids, size_t n_ids, int thread, int threads) {
    range *slabs = check_alloc(malloc((size_t)l->count * l->matrices[0]->experts * sizeof *slabs));
    const size_t count = list_slabs(l, ids, n_ids, thread, threads, slabs);
    if (l->stream->measured) request_and_measure(l->stream, slabs, count, threads);
    else for (size_t i = 0; i < count; i++) sys_prefetch(slabs[i].start, slabs[i].size);
    free(slabs);
}

static void compute_hints(tensor *out, const tensor *ids, const tensor *anchor, int thread, int threads, void *data) {
    (void)anchor;
    const layer *l = data;
    const int32_t *picks = host()->ggml_get_data(ids);
    const size_t count = (size_t)host()->ggml_nelements(ids);
    if (l->stream->mode && l->matrices[0]->file) request_slabs(l, picks, count, thread, threads);
    if (thread) return;
    memmove(host()->ggml_get_data(out), picks, count * sizeof *picks);
    note_picks(l, picks, count, (size_t)host()->ggml_nrows(ids));
}

/* A layer's matrices are uploaded one after another, so the same experts of them all are requested at once. A copy
 * into a compute buffer is for a batch, whose hints node has requested its experts already. */
void prefetch_upload(const stream *s, const tensor *target, const void *data, size_t size) {
    if (!s->mode || !tensor_layout_is_known() || !target->buffer) return;
    if (host()->ggml_backend_buffer_get_usage(target->buffer) == GGML_COMPUTE_BUFFER) return;
    for (const layer *l = s->layers; l < s->layers + s->n_layers; l++) {
        for (const expert_matrix *const *m = l->matrices; m < l->matrices + l->count; m++) {
            const size_t first = ((uintptr_t)data - (uintptr_t)(*m)->data) / (*m)->slab_bytes;
            if (!(*m)->file || first >= (*m)->experts) continue;
            const size_t count = size / (*m)->slab_bytes;
            for (const expert_matrix *const *each = l->matrices; each < l->matrices + l->count; each++)
                sys_prefetch((*each)->data + first * (*each)->slab_bytes, count * (*each)->slab_bytes);
            return;
        }
    }
}

/* The RPC backend claims to support every operation, and would send a custom op's function pointer to another
 * process. This tells whether such a device is present. */
static bool another_device_claims(const tensor *node) {
    for (size_t i = 0; i < host()->ggml_backend_dev_count(); i++) {
        device *d = host()->ggml_backend_dev_get(i);
        if (host()->ggml_backend_dev_type(d) != GGML_CPU_DEVICE && host()->ggml_backend_dev_supports_op(d, node))
            return true;
    }
    return false;
}

/* Builds a node that prefetches the picked slabs and outputs a copy of the contiguous `ids`, which
 * ggml_mul_mat_id then takes as its ids. It works without tensor_layout_is_known(). With streaming off, it only
 * records the picks. */
static tensor *hints_node(ggml *context, const layer *l, tensor *ids) {
    /* A mapped weight among its sources keeps a node on the CPU. */
    tensor *anchor = l->matrices[0]->file ? l->matrices[0]->weight : ids;
    tensor *node = host()->ggml_map_custom2(context, ids, anchor, compute_hints, GGML_ALL_THREADS,
                                            (void *)(uintptr_t)l);
    if (anchor != ids || !another_device_claims(node)) return node;
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&warned))
        say("warning: beside a remote device, only the experts that are mapped from a file are recorded");
    return ids;
}

/* ---- Planning a layer's reads into the cache ---- */

enum { TASKS_PER_THREAD = 3 }; /* so that threads finish at about the same time */
enum { ROW_GROUP = 16 };       /* A slab is split only at multiples of this many rows, as in ggml. */
/* One thread works out a step's guesses, which for a longer batch would keep the others waiting. */
enum { MOST_TOKENS_GUESSED = 16 };

/* One expert's picks, and the tasks that they are split into so that all threads have work. */
typedef struct {
    uint32_t first_pick, first_task, tasks;
} expert_tasks;

/* The output of the plan node. It is stored as a tensor, so it belongs to one graph and needs no freeing.
 *
 *     plan | ec_use uses[experts] | expert_tasks groups[experts] | u32 cursors[experts] | u32 picks[ids]
 *
 * `groups[i]` belongs to `uses[i]`. `picks` holds indices into the ids, grouped by expert with a counting sort,
 * for which `cursors` is the scratch space.
 */
typedef struct {
    atomic_uint tasks_taken[MAX_MATRICES]; /* the next task to run, for each of the layer's matrices */
    uint32_t n_uses, n_tasks, n_picks;
} plan;

typedef struct {
    plan *head;
    ec_use *uses;
    expert_tasks *groups;
    uint32_t *cursors, *picks;
} plan_parts;

static size_t plan_size(uint32_t experts, int64_t ids) {
    return sizeof(plan) + experts * (sizeof(ec_use) + sizeof(expert_tasks) + sizeof(uint32_t)) +
           (size_t)ids * sizeof(uint32_t);
}

static plan_parts parts_of(const tensor *node, uint32_t experts) {
    plan_parts p = {.head = node->data};
    p.uses = (ec_use *)(p.head + 1);
    p.groups = (expert_tasks *)(p.uses + experts);
    p.cursors = (uint32_t *)(p.groups + experts);
    p.picks = p.cursors + experts;
    return p;
}

static void count_uses(plan_parts p, const int32_t *ids, uint32_t n_ids, const expert_matrix *m) {
    memset(p.head, 0, sizeof *p.head);
    memset(p.cursors, 0, m->experts * sizeof *p.cursors);
    for (uint32_t i = 0; i < n_ids; i++) {
        if (ids[i] == -1) continue; /* no expert */
        if ((uint32_t)ids[i] >= m->experts) die("%s has no expert %d", m->weight->name, (int)ids[i]);
        p.cursors[ids[i]]++, p.head->n_picks++;
    }
    for (uint32_t expert = 0; expert < m->experts; expert++)
        if (p.cursors[expert]) p.uses[p.head->n_uses++] = (ec_use){expert, p.cursors[expert]};
}

/* Groups the picks by expert, and splits each group into tasks. Picks of no expert come last. */
static void split_into_tasks(plan_parts p, const int32_t *ids, uint32_t n_ids, int threads) {
    const uint64_t target_tasks = threads > 1 ? (uint64_t)threads * TASKS_PER_THREAD : 1;
    uint32_t place = 0;
    for (uint32_t i = 0; i < p.head->n_uses; place += p.uses[i++].picks) {
        const uint32_t tasks = (uint32_t)((p.uses[i].picks * target_tasks + p.head->n_picks - 1) / p.head->n_picks);
        p.groups[i] = (expert_tasks){place, p.head->n_tasks, tasks};
        p.cursors[p.uses[i].expert] = place;
        p.head->n_tasks += tasks;
    }
    for (uint32_t i = 0; i < n_ids; i++) p.picks[ids[i] < 0 ? place++ : p.cursors[ids[i]]++] = i;
}

/* A batch that uses most experts of one layer will use about as many of the next, most likely the frequently
 * used ones, so those are prefetched. That is worse the fewer are used, so the prefetched fraction is the square
 * of the used fraction. llama.cpp sends only the tokens whose logits are wanted through the last block. */
static void prefetch_next_layer(const layer *l, uint32_t used, int64_t tokens) {
    const uint64_t experts = l->matrices[0]->experts;
    if (l->next && !l->next->is_last && tokens > MOST_TOKENS_GUESSED && 2 * used >= experts)
        ec_prefetch(l->stream->cache, l->next->cached,
                    (uint32_t)((uint64_t)used * used * l->next->matrices[0]->experts / (experts * experts)));
}

static void make_plan(tensor *node, int thread, int threads, void *data) {
    if (thread) return;
    const layer *l = data;
    stream *s = l->stream;
    if (sys_process_id() != s->owner)
        die("a process that was forked cannot use its parent's cache. Load the model after "
            "forking, or use `ggufkit exec --stream hints`");
    const tensor *ids = node->src[0];
    const uint32_t n_ids = (uint32_t)(ids->ne[0] * ids->ne[1]);
    const plan_parts p = parts_of(node, l->matrices[0]->experts);
    count_uses(p, ids->data, n_ids, l->matrices[0]);
    ec_expect(s->cache, l->cached, p.uses, p.head->n_uses);
    split_into_tasks(p, ids->data, n_ids, threads);
    prefetch_next_layer(l, p.head->n_uses, ids->ne[1]);
    note_picks(l, ids->data, n_ids, (size_t)ids->ne[1]);
}

/* Builds the node that sorts a layer's picks by expert and starts their reads. `ids` is contiguous.
 * A weight is among its sources only to keep it on the CPU. */
static tensor *plan_node(ggml *context, const layer *l, tensor *ids) {
    tensor *sources[] = {ids, l->matrices[0]->weight};
    const size_t size = plan_size(l->matrices[0]->experts, ids->ne[0] * ids->ne[1]);
    return host()->ggml_custom_4d(context, GGML_I32, (int64_t)(size / sizeof(int32_t)), 1, 1, 1, sources, 2,
                                  make_plan, GGML_ALL_THREADS, (void *)(uintptr_t)l);
}

/* ---- Multiplying by cached experts ---- */

static int64_t first_row_of(uint32_t task, uint32_t tasks, int64_t rows) {
    const int64_t row = (rows + ROW_GROUP - 1) / ROW_GROUP * task / tasks * ROW_GROUP;
    return row < rows ? row : rows;
}

/* Offers the cache the experts that the next layer's router would pick from this layer's input. */
static void guess_next_layer(const layer *l, workspace *w, const tensor *input, uint32_t used, int threads) {
    const router *r = l->next->router;
    if (!r || !ec_wants_guesses(l->stream->cache)) return;
    const uint64_t began = sys_clock_ns();
    ec_guess *guesses = check_alloc(malloc(l->next->matrices[0]->experts * sizeof *guesses));
    const uint32_t count = apply_router(r, w, input, used, guesses);
    ec_offer_guesses(l->stream->cache, l->next->cached, guesses, count, (sys_clock_ns() - began) / (uint64_t)threads);
    free(guesses);
}

static void compute_products(tensor *node, int thread, int threads, void *data) {
    const layer *l = data;
    stream *s = l->stream;
    product work = {.weight = node->src[0], .input = node->src[1], .output = node};
    uint32_t index = 0;
    while (l->matrices[index]->weight != work.weight) index++;
    const uint32_t matrix = l->cached.first + index;
    const plan_parts p = parts_of(node->src[2], l->matrices[0]->experts);

    /* Thread 0 zeroes the output rows of picks that name no expert. */
    for (int64_t i = p.head->n_picks; !thread && i < node->ne[1] * node->ne[2]; i++)
        memset((uint8_t *)node->data + p.picks[i] * node->nb[1], 0, node->nb[1]);

    workspace *w = take_workspace(s->workspaces);
    if (!thread && node->src[3]) guess_next_layer(l, w, node->src[3], (uint32_t)node->ne[1], threads);
    uint64_t waiting_ns = 0;
    for (uint32_t task, i = 0; (task = p.head->tasks_taken[index]++) < p.head->n_tasks;) {
        while (task - p.groups[i].first_task >= p.groups[i].tasks) i++;
        const uint32_t part = task - p.groups[i].first_task, parts = p.groups[i].tasks;
        work.first_row = first_row_of(part, parts, node->ne[0]);
        work.rows = first_row_of(part + 1, parts, node->ne[0]) - work.first_row;
        work.picks = p.picks + p.groups[i].first_pick, work.count = p.uses[i].picks;
        if (!work.rows) continue;

        ec_error error;
        if (!(work.slab = ec_acquire(s->cache, matrix, p.uses[i].expert, &waiting_ns, &error)))
            die("%s. Check the drive, and the file with: ggufkit validate", error.text);
        compute_product(w, &work);
        ec_release(s->cache, matrix, p.uses[i].expert, part + 1 == parts);
    }
    return_workspace(w);
    s->waiting_ns += waiting_ns / (uint64_t)threads;
}

/* Returns the tensor that the next layer's experts are guessed from, or NULL. Mostly the experts read the same rows
 * as the router, and then their `input` serves, so that a GPU need not send them twice. */
static tensor *input_for_guesses(const layer *l, tensor *input, const tensor *ids) {
    if (!l->stream->guesses || !l->next || ids->ne[1] > MOST_TOKENS_GUESSED) return NULL;
    tensor *routed = router_input(ids, l->matrices[0]->experts);
    if (!routed || input->view_source != routed) return routed;
    return host()->ggml_nbytes(input) == host()->ggml_nbytes(routed) ? input : routed;
}

/* Builds the node that stands in for ggml_mul_mat_id. Threads take experts from the plan as they
 * become free, so cached experts are multiplied while the others arrive. The weight must be a
 * direct source. The node of a layer's first matrix also makes the guesses for the next layer. */
static tensor *product_node(ggml *context, const layer *l, tensor *weight, tensor *input, tensor *planned) {
    const tensor *ids = planned->src[0];
    const bool is_first = weight == l->matrices[0]->weight;
    tensor *sources[] = {weight, input, planned, is_first ? input_for_guesses(l, input, ids) : NULL};
    return host()->ggml_custom_4d(context, GGML_F32, weight->ne[1], ids->ne[0], ids->ne[1], 1, sources, 4,
                                  compute_products, GGML_ALL_THREADS, (void *)(uintptr_t)l);
}

/* ---- Building the graph ---- */

/* A layer's matrices are built one after another, and share the node that the first one made. */
static _Thread_local struct {
    const layer *layer;
    const ggml *context;
    const tensor *ids;
    unsigned matrices; /* a bit for each matrix that has used the node */
    tensor *node;
    bool cached;
} latest;

static atomic_bool nodes_are_watched;

void forget_graph(void) { latest.layer = NULL; }
void keep_original_nodes(void) { nodes_are_watched = true; }

/* A GPU runs large batches even when the weights are in RAM, and reads them from the mapping, not the cache. */
static bool may_be_offloaded(tensor *weight, tensor *input, tensor *ids) {
    _Alignas(64) uint8_t memory[4096];
    ggml *scratch = check_alloc(host()->ggml_init((ggml_options){sizeof memory, memory, true}));
    const tensor *operation = host()->ggml_mul_mat_id(scratch, weight, input, ids);
    bool taken = false;
    for (size_t i = 0; i < host()->ggml_backend_dev_count(); i++)
        taken |= host()->ggml_backend_dev_offload_op(host()->ggml_backend_dev_get(i), operation);
    host()->ggml_free(scratch);
    return taken;
}

static bool can_use_cache(const layer *l, tensor *weight, tensor *input, tensor *ids) {
    if (!l->stream->cache || !l->cached.count) return false;
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    if (nodes_are_watched && !atomic_flag_test_and_set(&warned))
        say("this program looks into its graphs, so the experts get hints and no cache");
    return !nodes_are_watched && !may_be_offloaded(weight, input, ids);
}

/* Two contexts may build their first graphs at once, so only one copy is kept. */
static void learn_router(layer *l, const tensor *ids) {
    router *none = NULL, *copy = copy_router(ids, l->matrices[0]->experts);
    if (!atomic_compare_exchange_strong(&l->router, &none, copy)) free(copy);
}

tensor *multiply_experts(const stream *s, ggml *context, tensor *weight, tensor *input, tensor *ids) {
    uint32_t index;
    layer *l = layer_of(s, weight, &index);
    if (!l) return host()->ggml_mul_mat_id(context, weight, input, ids);

    if (latest.layer != l || latest.context != context || latest.ids != ids || (latest.matrices >> index & 1)) {
        const bool cached = can_use_cache(l, weight, input, ids);
        if (cached && s->guesses && l->is_next && !l->router) learn_router(l, ids);
        latest.node = (cached ? plan_node : hints_node)(context, l, host()->ggml_cont(context, ids));
        latest.layer = l, latest.context = context, latest.ids = ids, latest.matrices = 0, latest.cached = cached;
    }
    latest.matrices |= 1u << index;
    /* The partner takes the hints node's ids too. CUDA fuses the products of gate and up only if their ids are one
     * tensor, and a fused product rounds differently. */
    if (!latest.cached) return host()->ggml_mul_mat_id(context, weight, input, latest.node);
    if (weight == l->partner || input->type != GGML_F32 || input->nb[0] != sizeof(float))
        return host()->ggml_mul_mat_id(context, weight, input, ids);
    return product_node(context, l, weight, input, latest.node);
}

bool would_repack_experts(const tensor *operation) {
    const tensor *weight = tensor_layout_is_known() ? operation->src[0] : NULL;
    return weight && holds_experts(weight) && is_in_buffer(weight, "CPU_REPACK");
}
