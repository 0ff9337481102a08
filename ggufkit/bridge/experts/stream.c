#include "stream.h"

#include <stdlib.h>
#include <string.h>

#include "../messages.h"

static const double MIB = 1 << 20;

/* A cache with no set size leaves this much memory free, for what the program allocates before it has shrunk. */
static const uint64_t HEADROOM = 1 << 30;

/* All the models of a process share one budget, and this much of it is taken. */
static _Atomic uint64_t budget_taken;

stream_mode wanted_mode(void) {
    const char *mode = getenv("GGUFKIT_STREAM");
    if (!mode || !*mode || !strcmp(mode, "off")) return STREAM_OFF;
    if (!strcmp(mode, "hints")) return STREAM_HINTS;
    if (!strcmp(mode, "auto")) return STREAM_AUTO;
    if (strcmp(mode, "cache")) die("GGUFKIT_STREAM is %s. Set it to auto, cache, hints or off", mode);
    return STREAM_CACHE;
}

/* This is asked before llama.cpp has sized its context or placed any weight on a GPU. A cache that turns out to
 * hold every expert costs little, so all the weights count, and an eighth of the memory is left for the context. */
stream_mode mode_for(uint64_t weights, uint64_t available) {
    if (wanted_mode() != STREAM_AUTO) return wanted_mode();
    return weights > available - available / 8 ? STREAM_CACHE : STREAM_OFF;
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

/* Links each streamed layer to the next. MTP blocks run in graphs of their own, so none is a next layer. */
static void link_layers(stream *s, const gguf *header) {
    const uint32_t blocks = arch_u32(header, "block_count"), mtp_blocks = arch_u32(header, "nextn_predict_layers");
    uint32_t matrices = 0;
    layer *previous = NULL;
    for (layer *l = s->layers; l < s->layers + s->n_layers; l++) {
        if (!is_streamed(l)) continue;
        l->cached = (ec_layer){matrices, l->count};
        l->counts_tokens = !previous;
        matrices += l->count;
        l->is_last = l->matrices[0]->block + 1 + mtp_blocks == blocks;
        if (previous && l->matrices[0]->block + mtp_blocks < blocks) previous->next = l, l->is_next = true;
        previous = l;
    }
}

layer *layer_of(const stream *s, const tensor *weight, uint32_t *index) {
    for (layer *l = s->layers; l < s->layers + s->n_layers; l++) {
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

/* Returns the part of the budget that the copies of the routers take. It is 0 if the stream is not to guess, because
 * the copies would take most of the budget, or ggml lacks a function. */
static uint64_t room_for_routers(const stream *s, const gguf *header) {
    uint64_t size = 0;
    for (const layer *l = s->layers; l < s->layers + s->n_layers; l++)
        if (l->is_next) size += router_size(arch_u32(header, "embedding_length"), l->matrices[0]->experts);
    return 2 * size < s->budget && !missing_function(FEATURE_GUESSES) ? size : 0;
}

/* Opens the cache. If the model must fall back on hints, this prints why and returns false. */
static bool open_cache(stream *s, const gguf *header, const char *name, uint64_t unlocked_dense) {
    if (!tensor_layout_is_known()) {
        say("this ggml %s%s, so the experts of %s get hints and no cache",
            missing_function(FEATURE_CACHE) ? "has no " : "lays its tensors out in a new way",
            missing_function(FEATURE_CACHE) ? missing_function(FEATURE_CACHE) : "", name);
        return false;
    }
    cpu_functions cpu;
    if (!find_cpu_functions(&cpu)) {
        say("this ggml's CPU backend has no ggml_graph_compute, so the experts of %s get hints and no cache", name);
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
    const uint64_t all_experts = ec_whole_size(sources, count);
    if (!no_direct_reads) s->budget = s->asked ? take_budget(all_experts) : all_experts;
    const uint64_t routers = s->asked && s->budget == all_experts ? 0 : room_for_routers(s, header);
    const uint64_t slots = s->budget - (s->asked ? routers : 0);
    if (no_direct_reads)
        say("%s cannot be read past the page cache (%s), so its experts get hints and no cache",
            no_direct_reads->path, strerror(no_direct_reads->error));
    else if (!s->budget)
        say("the cache's memory is all taken, so the experts of %s get hints", name);
    else if (!(s->cache = ec_open(sources, count, slots)))
        say("the system refused the cache its memory, so the experts of %s get hints", name);
    free(sources);
    if (!s->cache) return false;

    if (ec_fallback(s->cache))
        say("the kernel offers no asynchronous reads (%s), so threads make them", strerror(ec_fallback(s->cache)));
    if (!s->asked) say("%s does not fit, so its experts stream through a cache that follows the free memory", name);
    const governor_terms fixed = {"", slots, unlocked_dense, warn_shrunk, false};
    const governor_terms following = {"", slots, unlocked_dense + HEADROOM, NULL, true};
    s->governor = check_alloc(start_governor(s->cache, s->asked ? fixed : following));
    s->workspaces = open_workspaces(cpu);
    s->guesses = routers > 0;
    return true;
}

/* ---- Opening and closing ---- */

stream *open_stream(const gguf *header, const char *name, const loaded_weights *w, stream_mode mode, recording *r) {
    uint32_t count;
    stream *s = check_alloc(calloc(1, sizeof *s));
    s->mode = mode, s->asked = mode == wanted_mode();
    s->measured = wants_statistics(), s->owner = sys_process_id(), s->recording = r;
    s->matrices = find_experts(w, arch_u32(header, "expert_count"), &count);
    group_layers(s, count);
    link_layers(s, header);

    bool mapped = false;
    for (uint32_t i = 0; i < s->n_layers; i++) mapped |= is_streamed(&s->layers[i]);
    if (s->mode && count && !mapped && s->asked)
        say("nothing to stream: llama.cpp holds the experts of %s on a GPU, or loaded them without mmap", name);
    const uint64_t unlocked_dense = s->mode && count ? load_dense(w) : 0;
    if (!mapped) s->mode = STREAM_OFF;
    if (s->mode == STREAM_CACHE && !open_cache(s, header, name, unlocked_dense)) s->mode = STREAM_HINTS;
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
    if (s->asked) budget_taken -= s->budget;
    for (layer *l = s->layers; l < s->layers + s->n_layers; l++) free(l->router);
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

/* The hit rate counts the bytes of the experts that were used, and a slab that was read ahead counts as a miss.
 * "read" includes what was wasted, "warmed" was read for the fill order, "waiting" is averaged over the threads, and
 * the bandwidth counts only the time during which a read was in flight. */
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
    print_raw("  hit rate          %.1f %%\n", missed < wanted ? 100 * (1 - missed / wanted) : 0);
    print_raw("  read              %.2f MiB per token\n", read / MIB / tokens);
    if (s->cache) {
        print_raw("  foreseen          %.1f %% of the misses\n", missed > 0 ? 100 * (double)c->foreseen / missed : 0);
        print_raw("  wasted            %.2f MiB per token\n", (double)c->wasted / MIB / tokens);
    }
    print_raw("  warmed            %.1f MiB\n", (double)c->warmed / MIB);
    print_raw("  waiting           %.2f ms per token\n", waiting_ms);
    print_raw("  bandwidth         %.0f MB/s while reading\n",
              reading_ns > 0 ? 1e3 * (read + (double)c->warmed) / reading_ns : 0);
}
