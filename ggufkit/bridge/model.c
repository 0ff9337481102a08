#include "model.h"

#include <stdlib.h>
#include <string.h>

#include "messages.h"

struct model {
    model *next;
    char *path;
    const char *name;
    int owner; /* A forked child must neither report its parent's statistics nor stop its threads. */
    bool has_experts, reported;
    uint64_t weights;   /* the bytes of its tensors in the shards seen so far, less the table */
    uint64_t available; /* the memory that was free before it was loaded */

    const gguf *header; /* It is NULL once the model is loaded. */
    pthread_t loader;
    ggml **contexts;
    size_t n_contexts;
    mapping *files;

    recording *recording;
    served_table *table;
    stream *stream;
};

static model *models; /* The newest comes first. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool models_seen, trunks_seen;
static atomic_int n_loading; /* Without this count, building a graph would take the lock for every node. */

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void survive_forks(void) { sys_hold_across_forks(&lock); }

static stream_mode mode_of(const model *m) { return mode_for(m->weights, m->available); }

served_table *table_of(const model *m) { return m ? m->table : NULL; }
const stream *stream_of(const model *m) { return m ? m->stream : NULL; }
bool has_experts(const model *m) { return m && m->has_experts; }
bool may_stream(const model *m) { return has_experts(m) && mode_of(m); }
bool models_were_seen(void) { return models_seen; }
bool trunks_were_seen(void) { return trunks_seen; }

/* ---- Finding ---- */

static model *find(bool (*matches)(const model *, const void *), const void *wanted) {
    if (!models_seen) return NULL;
    take_lock();
    model *m = models;
    while (m && !matches(m, wanted)) m = m->next;
    drop_lock();
    return m;
}

static bool is_loading_here(const model *m, const void *unused) {
    (void)unused;
    return m->header && pthread_equal(m->loader, pthread_self());
}

static bool has_header(const model *m, const void *header) { return m->header == header; }

/* A tensor's struct is stored in the memory of its context. The unsigned subtraction checks both bounds. */
static bool has_weight(const model *m, const void *weight) {
    for (size_t i = 0; i < m->n_contexts; i++)
        if ((uintptr_t)weight - (uintptr_t)host()->ggml_get_mem_buffer(m->contexts[i]) <
            host()->ggml_get_mem_size(m->contexts[i]))
            return true;
    return false;
}

static bool has_address(const model *m, const void *address) { return !m->header && mapping_of(m->files, address, 1); }

model *loading_model(void) { return n_loading ? find(is_loading_here, NULL) : NULL; }
model *model_of(const tensor *weight) { return find(has_weight, weight); }
model *model_mapped_at(const void *address) { return find(has_address, address); }

/* ---- Shards ----
 *
 * llama.cpp would accept a mix of shards from different outputs of ggufkit. To detect that, each shard after the
 * first stores an id, and the first stores a weighted sum of those ids. llama.cpp opens shards in order, on one
 * thread, so the sum is checked at the last. container/model.py implements the same rule.
 */

static const char ID_KEY[] = "ggufkit.split.id", COUNT_KEY[] = "split.count";
static const uint64_t WEIGHT = 0x9E3779B97F4A7C15; /* Shard n's weight is its nth power. */

static _Thread_local struct {
    uint16_t next, count; /* the number of the shard expected next, and the total */
    uint64_t remainder;   /* the first shard's sum, less the weighted ids seen so far */
    uint64_t weight;      /* of the latest shard */
} set;

/* Returns a shard's id, or 0. An id that precedes the split keys is stale: llama.cpp's tools copied it from
 * another set of shards. */
static uint64_t id_of(const gguf *header) {
    uint64_t id = 0;
    if (host()->gguf_find_key(header, ID_KEY) > host()->gguf_find_key(header, COUNT_KEY))
        u64_key(header, ID_KEY, &id);
    return id;
}

/* Returns false, after printing an error, at the last shard of a mixed set. */
static bool belongs_to_its_set(const gguf *header, const char *path) {
    uint16_t number, count;
    if (!u16_key(header, "split.no", &number) || !u16_key(header, COUNT_KEY, &count)) return true;
    if (!number) {
        set.next = 1, set.count = count, set.remainder = id_of(header), set.weight = 1;
        return true;
    }
    if (number != set.next || count != set.count) return true; /* not opened as part of this set */
    set.weight *= WEIGHT;
    set.remainder -= set.weight * id_of(header);
    if (++set.next < count || !set.remainder) return true;
    say("error: %s and the shards before it were not written together, so they would give wrong answers. "
        "Download or write the whole set again", path);
    return false;
}

/* ---- Loading ---- */

static bool wants_experts(const gguf *header) {
    if (!wanted_mode() && !wants_recording()) return false;
    const uint32_t experts = arch_u32(header, "expert_count");
    const char *missing = missing_function(FEATURE_ROUTING);
    if (experts && missing) say("warning: this ggml has no %s, so experts are neither streamed nor recorded", missing);
    return experts && !missing;
}

static uint64_t weights_in(const gguf *header) {
    const int64_t table = host()->gguf_find_tensor(header, TABLE_NAME);
    uint64_t size = 0;
    for (int64_t i = 0; i < host()->gguf_get_n_tensors(header); i++)
        if (i != table) size += host()->gguf_get_tensor_size(header, i);
    return size;
}

static bool read_trunk(gguf *header, const char *path, trunk *t) {
    const char *missing = missing_function(FEATURE_TABLE);
    if (missing) {
        say("error: %s is a paged model, and this program's ggml has no %s. Use a current build of llama.cpp",
            path, missing);
        return false;
    }
    trunks_seen = true;
    if (!adopt_trunk(header, path, t)) return false;
    if (has_stub_or_no_table(t, header, path)) return true;
    say("error: %s is damaged: its table is not the stub of a paged model. Check it with: ggufkit validate", path);
    return false;
}

bool note_header(gguf *header, const char *path) {
    if (!belongs_to_its_set(header, path)) return false;
    model *outer = loading_model();
    if (outer) outer->weights += weights_in(header);
    /* A paged model's row ids are for its stub. Used on a real table, they would silently give wrong answers. */
    if (table_of(outer) && !has_stub_or_no_table(trunk_of(outer->table), header, path))
        die("the table in %s is not the one that this paged model was made with. A paged model "
            "cannot take --ple, or a shard of another model; to change its table, use "
            "`ggufkit repack --table-from`", path);

    trunk t = {0};
    const bool paged = is_trunk(header), routed = wants_experts(header);
    if (paged && !read_trunk(header, path, &t)) return false;
    if (!paged && !routed) return true;

    model *m = check_alloc(calloc(1, sizeof *m));
    /* The table files are opened later, perhaps after a chdir, so the path is made absolute. Symlinks are not
     * resolved, because the table files may be next to the link. */
    m->path = check_alloc(sys_absolute_path(path));
    m->name = sys_file_name(m->path);
    m->owner = sys_process_id(), m->loader = pthread_self();
    m->header = header, m->has_experts = routed;
    m->weights = weights_in(header), m->available = sys_available_memory("");
    m->recording = open_recording(header, m->name, paged ? t.n_heads / t.heads : 0, paged ? t.binding : NULL);
    if (paged) m->table = new_table(&t, m->path, m->recording);
    take_lock();
    m->next = models, models = m, n_loading++;
    drop_lock();
    models_seen = true;
    return true;
}

void note_context(ggml *context) {
    model *m = loading_model();
    if (!m) return;
    take_lock();
    m->contexts = check_alloc(realloc(m->contexts, (m->n_contexts + 1) * sizeof *m->contexts));
    m->contexts[m->n_contexts++] = context;
    drop_lock();
}

void note_mapping(model *m, const void *start, size_t size, int fd) {
    add_mapping(&m->files, start, size, fd, mode_of(m) == STREAM_CACHE);
}

/* ---- Releasing ---- */

static void report(model *m) {
    if (m->reported || m->owner != sys_process_id()) return;
    m->reported = true;
    report_table(m->table, m->name);
    report_stream(m->stream, m->name);
}

/* Frees a model whose header and contexts are gone. The caller holds the lock, and this drops it. */
static void release_if_unused(model *m) {
    const bool unused = m && !m->header && !m->n_contexts;
    for (model **link = &models; unused && *link; link = &(*link)->next) {
        if (*link != m) continue;
        *link = m->next;
        break;
    }
    drop_lock();
    if (!unused || m->owner != sys_process_id()) return;
    report(m);
    close_stream(m->stream);
    release_table(m->table);
    close_recording(m->recording);
    drop_mappings(m->files);
    free(m->contexts), free(m->path), free(m);
}

void note_header_freed(const gguf *header) {
    model *m = header ? find(has_header, header) : NULL;
    if (!m) return;
    const loaded_weights weights = {m->contexts, m->n_contexts, m->files};
    if (m->has_experts) m->stream = open_stream(header, m->name, &weights, mode_of(m), m->recording);
    take_lock();
    m->header = NULL, n_loading--;
    release_if_unused(m);
}

static bool forget_context(model *m, const ggml *context) {
    for (size_t i = 0; i < m->n_contexts; i++) {
        if (m->contexts[i] != context) continue;
        m->contexts[i] = m->contexts[--m->n_contexts];
        return true;
    }
    return false;
}

void note_context_freed(const ggml *context) {
    if (!models_seen) return;
    take_lock();
    model *m = models;
    while (m && !forget_context(m, context)) m = m->next;
    release_if_unused(m);
}

void report_models(void) {
    if (pthread_mutex_trylock(&lock)) return;
    for (model *m = models; m; m = m->next) report(m);
    drop_lock();
}
