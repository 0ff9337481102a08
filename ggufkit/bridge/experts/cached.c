#define _DEFAULT_SOURCE

#include "cached.h"

#include <string.h>
#include <unistd.h>

#include "../messages.h"
#include "tensors.h"

enum { TASKS_PER_THREAD = 3 }; /* so that threads finish at about the same time */
enum { ROW_GROUP = 16 };       /* a slab is cut between these, as ggml cuts it */

/* One expert's picks, in as many tasks as it takes to share the work out. */
typedef struct {
    uint32_t first_pick, first_task, tasks;
} share;

/* The data of the plan node. As a tensor it belongs to one graph, and needs no freeing.
 *
 *     plan | ec_use uses[experts] | share shares[experts] | u32 places[experts] | u32 picks[ids]
 */
typedef struct {
    atomic_uint tasks_taken[MAX_MATRICES];
    uint32_t n_uses, n_tasks, n_picks;
} plan;

typedef struct {
    plan *head;
    ec_use *uses;
    share *shares;
    uint32_t *places, *picks;
} plan_parts;

static size_t plan_size(uint32_t experts, int64_t ids) {
    return sizeof(plan) + experts * (sizeof(ec_use) + sizeof(share) + sizeof(uint32_t)) + (size_t)ids * sizeof(uint32_t);
}

static plan_parts parts_of(const tensor *node, uint32_t experts) {
    plan_parts p = {.head = node->data};
    p.uses = (ec_use *)(p.head + 1);
    p.shares = (share *)(p.uses + experts);
    p.places = (uint32_t *)(p.shares + experts);
    p.picks = p.places + experts;
    return p;
}

/* ---- Planning ---- */

static void count_uses(plan_parts p, const int32_t *ids, uint32_t n_ids, const expert_matrix *m) {
    memset(p.head, 0, sizeof *p.head);
    memset(p.places, 0, m->experts * sizeof *p.places);
    for (uint32_t i = 0; i < n_ids; i++) {
        if (ids[i] == -1) continue; /* no expert */
        if ((uint32_t)ids[i] >= m->experts) stop("%s has no expert %d", m->weight->name, (int)ids[i]);
        p.places[ids[i]]++, p.head->n_picks++;
    }
    for (uint32_t expert = 0; expert < m->experts; expert++)
        if (p.places[expert]) p.uses[p.head->n_uses++] = (ec_use){expert, p.places[expert]};
}

/* Picks of no expert come last. */
static void share_out(plan_parts p, const int32_t *ids, uint32_t n_ids, int threads) {
    const uint64_t aim = threads > 1 ? (uint64_t)threads * TASKS_PER_THREAD : 1;
    uint32_t place = 0;
    for (uint32_t i = 0; i < p.head->n_uses; place += p.uses[i++].picks) {
        const uint32_t tasks = (uint32_t)((p.uses[i].picks * aim + p.head->n_picks - 1) / p.head->n_picks);
        p.shares[i] = (share){place, p.head->n_tasks, tasks};
        p.places[p.uses[i].expert] = place;
        p.head->n_tasks += tasks;
    }
    for (uint32_t i = 0; i < n_ids; i++) p.picks[ids[i] < 0 ? place++ : p.places[ids[i]]++] = i;
}

/* A batch that uses most experts of one layer will use about as many of the next, and most likely
 * the usual ones. The fewer it uses, the less sure that is; for one token it loses more than it gains. */
static void foresee(const layer *l, uint32_t used, int64_t tokens) {
    const uint64_t experts = l->matrices[0]->experts;
    if (l->next && tokens > 1 && 2 * used >= experts)
        ec_foresee(l->stream->cache, l->next->cached,
                   (uint32_t)((uint64_t)used * used * l->next->matrices[0]->experts / (experts * experts)));
}

static void make_plan(tensor *node, int thread, int threads, void *data) {
    if (thread) return;
    const layer *l = data;
    stream *s = l->stream;
    if (getpid() != s->owner)
        stop("a process that was forked cannot use its parent's cache. Load the model after "
             "forking, or use `ggufkit exec --stream hints`");
    const tensor *ids = node->src[0];
    const uint32_t n_ids = (uint32_t)(ids->ne[0] * ids->ne[1]);
    const plan_parts p = parts_of(node, l->matrices[0]->experts);
    count_uses(p, ids->data, n_ids, l->matrices[0]);
    ec_expect(s->cache, l->cached, p.uses, p.head->n_uses);
    share_out(p, ids->data, n_ids, threads);
    foresee(l, p.head->n_uses, ids->ne[1]);
    note_choice(l, ids->data, n_ids, (size_t)ids->ne[1]);
}

/* A weight among its sources keeps a node on the CPU, and that of the product must be direct. */
tensor *plan_node(ggml *context, const layer *l, tensor *ids) {
    tensor *sources[] = {ids, l->matrices[0]->weight};
    const size_t size = plan_size(l->matrices[0]->experts, ids->ne[0] * ids->ne[1]);
    return host()->ggml_custom_4d(context, GGML_I32, (int64_t)(size / sizeof(int32_t)), 1, 1, 1, sources, 2,
                                  make_plan, GGML_ALL_THREADS, (void *)(uintptr_t)l);
}

/* ---- Multiplying ---- */

static int64_t first_row_of(uint32_t task, uint32_t tasks, int64_t rows) {
    const int64_t row = (rows + ROW_GROUP - 1) / ROW_GROUP * task / tasks * ROW_GROUP;
    return row < rows ? row : rows;
}

static void multiply(tensor *node, int thread, int threads, void *data) {
    const layer *l = data;
    stream *s = l->stream;
    product work = {.weight = node->src[0], .input = node->src[1], .output = node};
    uint32_t index = 0;
    while (l->matrices[index]->weight != work.weight) index++;
    const uint32_t matrix = l->cached.first + index;
    const plan_parts p = parts_of(node->src[2], l->matrices[0]->experts);

    for (int64_t i = p.head->n_picks; !thread && i < node->ne[1] * node->ne[2]; i++)
        memset((uint8_t *)node->data + p.picks[i] * node->nb[1], 0, node->nb[1]);

    kernel *k = take_kernel(s->kernels);
    uint64_t waiting_ns = 0;
    for (uint32_t task, i = 0; (task = p.head->tasks_taken[index]++) < p.head->n_tasks;) {
        while (task - p.shares[i].first_task >= p.shares[i].tasks) i++;
        const uint32_t part = task - p.shares[i].first_task, parts = p.shares[i].tasks;
        work.first_row = first_row_of(part, parts, node->ne[0]);
        work.rows = first_row_of(part + 1, parts, node->ne[0]) - work.first_row;
        work.picks = p.picks + p.shares[i].first_pick, work.count = p.uses[i].picks;
        if (!work.rows) continue;

        ec_error error;
        if (!(work.slab = ec_acquire(s->cache, matrix, p.uses[i].expert, &waiting_ns, &error)))
            stop("%s. Check the drive, and the file with: ggufkit validate", error.text);
        compute_product(k, &work);
        ec_release(s->cache, matrix, p.uses[i].expert, part + 1 == parts);
    }
    return_kernel(s->kernels, k);
    s->waiting_ns += waiting_ns / (uint64_t)threads;
}

tensor *product_node(ggml *context, const layer *l, tensor *weight, tensor *input, tensor *planned) {
    const tensor *ids = planned->src[0];
    tensor *sources[] = {weight, input, planned};
    return host()->ggml_custom_4d(context, GGML_F32, weight->ne[1], ids->ne[0], ids->ne[1], 1, sources, 3,
                                  multiply, GGML_ALL_THREADS, (void *)(uintptr_t)l);
}
