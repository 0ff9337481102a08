#include "stream.h"

#include <stdlib.h>
#include <string.h>

#include "../messages.h"

static const double MIB = 1 << 20;

/* All the models of a process share one budget, and this much of it is taken. */
static _Atomic uint64_t budget_taken;

stream_mode wanted_mode(void) {
    const char *mode = getenv("GGUFKIT_STREAM");
    if (!mode || !*mode || !strcmp(mode, "off")) return STREAM_OFF;
    if (!strcmp(mode, "hints")) return STREAM_HINTS;
    if (strcmp(mode, "cache")) die("GGUFKIT_STREAM is %s. Set it to cache, hints or off", mode);
    return STREAM_CACHE;
}

/* ---- Layers ---- */

static bool is_streamed(const layer *l) { return l->matrices[0]->file != NULL; }

static void group_layers(stream *s, uint32_t count) {
    s->layers = check_alloc(calloc(count + 1, sizeof *s->layers));
    for (const expert_matrix *first = s->matrices, *end = first; first < s->matrices + count; first = end) {
        bool mapped = false;
        for (; end < s->matrices + count && end->block == first->block && end->family == first->family; end++)
            mapped |= end->file != NULL;
        if (!(mapped && s->mode) && !(s->recording && first->family == ROUTED_FFN)) continue;
        layer *l = &s->layers[s->n_layers++];
        l->stream = s;
        for (const expert_matrix *m = first; m < end && l->count < MAX_MATRICES; m++)
            if ((m->file || !mapped) && (!l->count || m->experts == l->matrices[0]->experts))
                l->matrices[l->count++] = m;
        const expert_matrix *gate = first, *up = first + 1;
        if (up < end && gate->stage == 0 && up->stage == 1 && !gate->file != !up->file)
            l->partner = gate->file ? up->weight : gate->weight;
    }
}

/* Links each layer to the next one to prefetch. The last block is left out, since llama.cpp sends
 * only the tokens whose logits are wanted through it. */
static void link_layers(stream *s, const gguf *header) {
    const uint32_t blocks = arch_u32(header, "block_count"), mtp_blocks = arch_u32(header, "nextn_predict_layers");
    uint32_t matrices = 0;
    layer *previous = NULL;
    for (layer *l = s->layers; l < s->layers + s->n_layers; l++) {
        if (!is_streamed(l)) continue;
        l->cached = (ec_layer){matrices, l->count};
        l->counts_tokens = !previous;
        matrices += l->count;
        if (previous && l->matrices[0]->block + 1 + mtp_blocks < blocks) previous->next = l;
        previous = l;
    }
}

const layer *layer_of(const stream *s, const tensor *weight, uint32_t *index) {
    for (const layer *l = s->layers; l < s->layers + s->n_layers; l++) {
        for (*index = 0; *index < l->count; ++*index)
            if (l->matrices[*index]->weight == weight) return l;
        if (l->partner == weight) return l;
    }
    return NULL;
}

/* ---- The cache ---- */

/* Takes up to `most` bytes from what is left of GGUFKIT_CACHE_BYTES, and returns the amount taken. */
static uint64_t take_budget(uint64_t most) {
    const char *text = getenv("GGUFKIT_CACHE_BYTES");
    if (!text || !*text || text[strspn(text, "0123456789")])
        die("GGUFKIT_STREAM=cache needs a whole number in GGUFKIT_CACHE_BYTES. "
            "`ggufkit exec MODEL --print-env` gives both");
    const uint64_t budget = strtoull(text, NULL, 10);
    uint64_t taken = budget_taken, share;
    do {
        const uint64_t left = taken < budget ? budget - taken : 0;
        share = left < most ? left : most;
    } while (!atomic_compare_exchange_weak(&budget_taken, &taken, taken + share));
    return share;
}

static void warn_shrunk(uint64_t budget, uint64_t now) {
    say("memory is short, so the cache of experts holds %.0f MiB and not %.0f. It follows the free memory",
        (double)now / MIB, (double)budget / MIB);
}

/* Starts filling the cache by the fill order in a header's keys, whose entries are block * experts + expert. */
static void warm_from_fill_order(const stream *s, const gguf *header) {
    size_t count, kept = 0;
    uint32_t version = 0;
    const uint32_t *pairs = array_key(header, "ggufkit.experts.fill_order", GGUF_U32, &count);
    u32_key(header, "ggufkit.experts.version", &version);
    const uint32_t experts = arch_u32(header, "expert_count");
    if (!pairs || version != 1 || !experts) return;
    ec_expert *order = check_alloc(calloc(count, sizeof *order));
    for (size_t i = 0; i < count; i++) {
        for (const layer *l = s->layers; l < s->layers + s->n_layers; l++) {
            const expert_matrix *m = l->matrices[0];
            if (m->file && m->family == ROUTED_FFN && m->block == pairs[i] / experts && m->experts == experts)
                order[kept++] = (ec_expert){l->cached, pairs[i] % experts};
        }
    }
    ec_warm(s->cache, order, kept);
    free(order);
}

/* Warms the cache by the order in $GGUFKIT_FILL_ORDER, a GGUF that has only keys. If that is for a model of
 * another shape, as it is for a draft model, the model's own order is used. */
static void warm(const stream *s, const gguf *header) {
    char *path = sys_path_in("GGUFKIT_FILL_ORDER");
    gguf *given = path ? host()->gguf_init_from_file(path, (gguf_options){.no_alloc = true}) : NULL;
    if (path && !given) say("warning: the fill order %s cannot be read. Give `ggufkit exec --profile` again", path);
    const bool fits = given && arch_u32(given, "block_count") == arch_u32(header, "block_count") &&
                      arch_u32(given, "expert_count") == arch_u32(header, "expert_count");
    warm_from_fill_order(s, fits ? given : header);
    if (given) host()->gguf_free(given);
    free(path);
}

/* Opens the cache. If the model must fall back on hints, this prints why and returns false. */
static bool open_cache(stream *s, const char *name, uint64_t unlocked_dense) {
    if (!tensor_layout_is_known()) {
        say("this ggml %s%s, so the experts of %s get hints and no cache",
            missing_function(FEATURE_CACHE) ? "has no " : "lays its tensors out in a new way",
            missing_function(FEATURE_CACHE) ? missing_function(FEATURE_CACHE) : "", name);
        return false;
    }
    ec_matrix *sources = check_alloc(calloc(s->n_layers * MAX_MATRICES, sizeof *sources));
    const mapping *no_direct_reads = NULL;
    uint32_t count = 0;
    for (const layer *l = s->layers; l < s->layers + s->n_layers; l++) {
        for (uint32_t i = 0; i < l->cached.count; i++) {
            const expert_matrix *m = l->matrices[i];
            sources[count++] = (ec_matrix){m->file->path, m->file->fd, (uint64_t)(m->data - m->file->start),
                                           m->slab_bytes, m->experts};
            if (m->file->fd < 0) no_direct_reads = m->file;
        }
    }
    if (no_direct_reads)
        say("%s cannot be read past the page cache (%s), so its experts get hints and no cache",
            no_direct_reads->path, strerror(no_direct_reads->error));
    else if (!(s->budget = take_budget(ec_whole_size(sources, count))))
        say("the cache's memory is all taken, so the experts of %s get hints", name);
    else if (!(s->cache = ec_open(sources, count, s->budget)))
        say("the system refused the cache its memory, so the experts of %s get hints", name);
    free(sources);
    if (!s->cache) return false;

    if (ec_fallback(s->cache))
        say("the kernel offers no asynchronous reads (%s), so threads make them", strerror(ec_fallback(s->cache)));
    s->governor = check_alloc(start_governor(s->cache, (governor_terms){"", s->budget, unlocked_dense, warn_shrunk}));
    s->workspaces = open_workspaces();
    return true;
}

/* ---- Opening and closing ---- */

stream *open_stream(const gguf *header, const char *name, const loaded_weights *w, recording *r) {
    uint32_t count;
    stream *s = check_alloc(calloc(1, sizeof *s));
    s->mode = wanted_mode(), s->measured = wants_statistics(), s->owner = sys_process_id(), s->recording = r;
    s->matrices = find_experts(w, arch_u32(header, "expert_count"), &count);
    group_layers(s, count);
    link_layers(s, header);

    bool mapped = false;
    for (uint32_t i = 0; i < s->n_layers; i++) mapped |= is_streamed(&s->layers[i]);
    if (s->mode && count && !mapped)
        say("nothing to stream: llama.cpp holds the experts of %s on a GPU, or loaded them without mmap", name);
    const uint64_t unlocked_dense = s->mode && count ? load_dense(w) : 0;
    if (!mapped) s->mode = STREAM_OFF;
    if (s->mode == STREAM_CACHE && !open_cache(s, name, unlocked_dense)) s->mode = STREAM_HINTS;
    if (s->cache) warm(s, header);
    if (s->n_layers) return s;
    close_stream(s);
    return NULL;
}

void close_stream(stream *s) {
    if (!s) return;
    stop_governor(s->governor);
    ec_close(s->cache);
    close_workspaces(s->workspaces);
    budget_taken -= s->budget;
    free(s->layers);
    free(s->matrices);
    free(s);
}

/* ---- Traffic ---- */

void note_picks(const layer *l, const int32_t *ids, size_t count, size_t tokens) {
    stream *s = l->stream;
    const expert_matrix *m = l->matrices[0];
    if (l->counts_tokens && s->mode) s->tokens += tokens;
    if (s->recording && m->family == ROUTED_FFN) record_picks(s->recording, m->block, ids, count, tokens);
}

/* The hit rate counts the bytes of the experts that were used. "read" includes prefetched slabs that
 * went unused, "warmed" was read for the fill order, "waiting" is averaged over the threads, and the
 * bandwidth counts only the time during which a read was in flight. */
void report_stream(const stream *s, const char *name) {
    if (!s || !s->measured || !s->tokens) return;
    static const ec_stats NONE;
    const ec_stats *c = s->cache ? ec_statistics(s->cache) : &NONE;
    const double tokens = (double)s->tokens, wanted = (double)(c->wanted + s->hinted);
    const double missed = (double)(c->missed + s->hinted_read), read = (double)(c->read + s->hinted_read);
    const double reading_ns = (double)(c->reading_ns + s->hinted_ns);
    if (s->cache)
        print_raw("\nggufkit bridge: the experts of %s, process %d, in a cache of %.1f MiB (%.1f in use)\n",
                  name, sys_process_id(), (double)s->budget / MIB, (double)c->held / MIB);
    else
        print_raw("\nggufkit bridge: the experts of %s, process %d, with hints\n", name, sys_process_id());
    const double waiting_ms = (double)(s->waiting_ns + s->hinted_ns) / 1e6 / tokens;
    print_raw("  tokens            %.0f\n", tokens);
    if (!s->cache && !sys_counts_storage()) {
        print_raw("  waiting           %.2f ms per token\n", waiting_ms);
        return;
    }
    print_raw(
        "  hit rate          %.1f %%\n"
        "  read              %.2f MiB per token\n"
        "  warmed            %.1f MiB\n"
        "  waiting           %.2f ms per token\n"
        "  bandwidth         %.0f MB/s while reading\n",
        missed < wanted ? 100 * (1 - missed / wanted) : 0, read / MIB / tokens, (double)c->warmed / MIB, waiting_ms,
        reading_ns > 0 ? 1e3 * (read + (double)c->warmed) / reading_ns : 0);
}
