#define _GNU_SOURCE

#include "hints.h"

#include <stdlib.h>
#include <string.h>

#include "../messages.h"
#include "../meters.h"
#include "system.h"

typedef struct {
    const uint8_t *start;
    size_t size;
} range;

/* Lists this thread's part of the chosen slabs, in the order in which ggml will read them. */
static size_t list_slabs(const layer *l, const int32_t *ids, size_t count, int thread, int threads, range *slabs) {
    const uint32_t experts = l->matrices[0]->experts;
    bool *chosen = granted(calloc(experts, sizeof *chosen));
    for (size_t i = 0; i < count; i++)
        if ((uint32_t)ids[i] < experts) chosen[ids[i]] = true;
    size_t listed = 0;
    int turn = 0;
    for (const expert_matrix *const *m = l->matrices; m < l->matrices + l->count; m++)
        for (uint32_t expert = 0; expert < experts; expert++)
            if (chosen[expert] && turn++ % threads == thread)
                slabs[listed++] = (range){(*m)->data + expert * (*m)->slab_bytes, (*m)->slab_bytes};
    free(chosen);
    return listed;
}

/* ggml's own page faults cannot be timed, so this waits here for the slabs that were missing. */
static void request_and_measure(stream *s, range *slabs, size_t count, int threads) {
    size_t missing = 0;
    uint64_t waiting_ns = 0;
    for (size_t i = 0; i < count; i++) {
        const uint64_t before = storage_bytes(), began = clock_ns();
        request_range(slabs[i].start, slabs[i].size);
        const uint64_t read = storage_bytes() - before;
        s->hinted += slabs[i].size;
        s->hinted_read += read;
        if (read) slabs[missing++] = slabs[i], waiting_ns += clock_ns() - began;
    }
    const uint64_t began = clock_ns();
    for (size_t i = 0; i < missing; i++) await_range(slabs[i].start, slabs[i].size);
    s->hinted_ns += (waiting_ns + clock_ns() - began) / (uint64_t)threads;
}

static void request_slabs(const layer *l, const int32_t *ids, size_t n_ids, int thread, int threads) {
    range *slabs = granted(malloc((size_t)l->count * l->matrices[0]->experts * sizeof *slabs));
    const size_t count = list_slabs(l, ids, n_ids, thread, threads, slabs);
    if (l->stream->measured) request_and_measure(l->stream, slabs, count, threads);
    else for (size_t i = 0; i < count; i++) request_range(slabs[i].start, slabs[i].size);
    free(slabs);
}

static void hint(tensor *out, const tensor *ids, const tensor *anchor, int thread, int threads, void *data) {
    (void)anchor;
    const layer *l = data;
    const int32_t *picks = host()->ggml_get_data(ids);
    const size_t count = (size_t)host()->ggml_nelements(ids);
    if (l->stream->mode && l->matrices[0]->file) request_slabs(l, picks, count, thread, threads);
    if (thread) return;
    memmove(host()->ggml_get_data(out), picks, count * sizeof *picks);
    note_choice(l, picks, count, (size_t)host()->ggml_nrows(ids));
}

/* The RPC backend claims every operation, and would send this one's address to another process. */
static bool another_device_claims(const tensor *node) {
    for (size_t i = 0; i < host()->ggml_backend_dev_count(); i++) {
        device *d = host()->ggml_backend_dev_get(i);
        if (host()->ggml_backend_dev_type(d) != GGML_CPU_DEVICE && host()->ggml_backend_dev_supports_op(d, node))
            return true;
    }
    return false;
}

tensor *hints_node(ggml *context, const layer *l, tensor *ids) {
    /* A mapped weight among its sources keeps a node on the CPU. */
    tensor *anchor = l->matrices[0]->file ? l->matrices[0]->weight : ids;
    tensor *node = host()->ggml_map_custom2(context, ids, anchor, hint, GGML_ALL_THREADS, (void *)(uintptr_t)l);
    if (anchor != ids || !another_device_claims(node)) return node;
    static atomic_flag said = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&said))
        say("warning: beside a remote device, only the experts that are mapped from a file are recorded");
    return ids;
}
