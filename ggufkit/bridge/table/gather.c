#include "gather.h"

#include <stdlib.h>
#include <string.h>

#include "../messages.h"
#include "../system.h"
#include "paged_table.h"

/* ---- Decoding rows with ggml's own routines ---- */

static void copy_floats(const void *blocks, float *values, int64_t count) {
    memcpy(values, blocks, (size_t)count * sizeof *values);
}

/* ggml has no call for the number of types, and aborts on an unknown type id. But its GGUF parser rejects an
 * unknown type gracefully, so this parses a minimal header with one empty tensor of that type. */
static bool host_has_type(uint32_t type) {
    /* Version 3, one tensor, no keys, the name "t", one dimension of length 0, and the type at byte 45. */
    uint8_t header[64] = {'G', 'G', 'U', 'F', 3, [8] = 1, [24] = 1, [32] = 't', 1};
    memcpy(header + 45, &type, sizeof type);
    gguf *parsed = host()->gguf_init_from_buffer(header, sizeof header, (gguf_options){true, NULL});
    if (parsed) host()->gguf_free(parsed);
    return parsed != NULL;
}

static bool host_codec(uint32_t type, pt_codec *codec) {
    if (!host_has_type(type)) return false;
    const type_traits *traits = host()->ggml_get_type_traits((int)type);
    *codec = (pt_codec){(uint32_t)traits->block_values, (uint32_t)traits->block_bytes,
                        type == GGML_F32 ? copy_floats : traits->to_float};
    return codec->decode != NULL;
}

/* ---- The table's files, which models with the same table share ---- */

typedef struct shared_table {
    struct shared_table *next;
    char id[ID_CHARS + 1];
    pt_table *table;
    int users;
} shared_table;

static shared_table *tables;
static pthread_mutex_t tables_lock = PTHREAD_MUTEX_INITIALIZER;

static void find_table_file(const char *trunk_path, const char *name, char path[SYS_PATH_SIZE]) {
    if (!sys_find_beside(trunk_path, name, path))
        die("%s is a paged model, and its table file %s is not beside it. "
            "Put the file there, or a symlink to it", trunk_path, name);
}

static shared_table *open_shared_table(const trunk *t, const char *path) {
    char hot[SYS_PATH_SIZE], cold[SYS_PATH_SIZE];
    pt_error error;
    find_table_file(path, t->hot_file, hot);
    find_table_file(path, t->cold_file, cold);
    shared_table *s = check_alloc(calloc(1, sizeof *s));
    if (!(s->table = pt_open(hot, cold, t->id, host_codec, &error)))
        die("%s. Download all of the model's files from one release", error.text);
    strcpy(s->id, t->id);
    s->next = tables;
    return tables = s;
}

/* Opens a trunk's table, or shares one that is open. `path` is the trunk's. Any failure ends the process. */
static pt_table *open_table_files(const trunk *t, const char *path) {
    pthread_mutex_lock(&tables_lock);
    shared_table *s = tables;
    while (s && strcmp(s->id, t->id)) s = s->next;
    if (!s) s = open_shared_table(t, path);
    s->users++;
    pthread_mutex_unlock(&tables_lock);

    const pt_info info = pt_describe(s->table);
    bool fits = info.width == t->width;
    for (uint32_t h = 0; h < t->n_heads; h++) fits &= t->offsets[h] + t->sizes[h] <= info.rows;
    if (!fits) die("%s is damaged: its keys do not fit its table. Check it with: ggufkit validate", path);
    return s->table;
}

static void close_table_files(pt_table *table) {
    pthread_mutex_lock(&tables_lock);
    shared_table **link = &tables;
    while ((*link)->table != table) link = &(*link)->next;
    shared_table *s = *link;
    if (!--s->users) {
        *link = s->next;
        pt_close(table);
        free(s);
    }
    pthread_mutex_unlock(&tables_lock);
}

/* ---- One model's table ---- */

struct served_table {
    trunk trunk;
    const char *path;
    recording *recording;
    bool measured;

    pthread_mutex_t lock; /* It guards the fields below. */
    pt_table *table;
    pt_stats stats;
    uint64_t spent_ns, storage_bytes;
};

served_table *new_table(const trunk *t, const char *path, recording *r) {
    served_table *s = check_alloc(calloc(1, sizeof *s));
    s->trunk = *t, s->path = path, s->recording = r, s->measured = wants_statistics();
    pthread_mutex_init(&s->lock, NULL);
    return s;
}

const trunk *trunk_of(const served_table *s) { return &s->trunk; }

void release_table(served_table *s) {
    if (!s) return;
    if (s->table) close_table_files(s->table);
    pthread_mutex_destroy(&s->lock);
    free(s);
}

bool has_stub_or_no_table(const trunk *t, const gguf *header, const char *path) {
    const int64_t table = host()->gguf_find_tensor(header, TABLE_NAME);
    if (table < 0) return true;
    uint8_t label[LABEL_BYTES];
    const size_t offset = host()->gguf_get_data_offset(header) + host()->gguf_get_tensor_offset(header, table);
    const int fd = sys_open(path, NULL);
    const bool is_stub = host()->gguf_get_tensor_size(header, table) == t->stub_bytes &&
                     !sys_read(fd, label, sizeof label, offset) && !memcmp(label, t->label, sizeof label);
    sys_close(fd);
    return is_stub;
}

static bool begins_with(const tensor *table, const void *bytes, size_t size) {
    uint8_t start[LABEL_BYTES];
    if (host()->ggml_nbytes(table) < size) return false;
    host()->ggml_backend_tensor_get(table, start, 0, size);
    return !memcmp(start, bytes, size);
}

bool is_a_stub(const tensor *table) { return begins_with(table, STUB_MAGIC, MAGIC_BYTES); }

/* ---- The graph node ---- */

/* Returns the first band of the module that a lookup is for, from the range of the stub that `id` is in. */
static uint32_t first_band(const trunk *t, int32_t id) {
    uint32_t band = 0;
    while ((band + t->bands) * t->heads < t->n_heads &&
           (uint64_t)id >= t->stub_offsets[(band + t->bands) * t->heads])
        band += t->bands;
    return band;
}

static void fetch_rows(const served_table *s, const int32_t *ids, size_t count, float *out, pt_stats *stats) {
    const trunk *t = &s->trunk;
    const size_t n_ngrams = count / t->heads;
    ngram *ngrams = check_alloc(malloc(n_ngrams * sizeof *ngrams + count * sizeof(uint32_t)));
    uint32_t *rows = (uint32_t *)(ngrams + n_ngrams);

    const uint32_t first = first_band(t, ids[0]);
    bool understood = s->table && count % (t->heads * t->bands) == 0;
    for (size_t i = 0; understood && i < n_ngrams; i++) {
        const uint32_t band = first + (uint32_t)(i % t->bands);
        ngrams[i].band = band;
        understood = recover_rows(t, band, ids + i * t->heads, &ngrams[i].hash, rows + i * t->heads);
    }
    if (!understood)
        die("this llama.cpp gathers table rows in a way that the bridge does not know. "
            "Upgrade ggufkit, or get the original back with `ggufkit restore`");

    pt_error error;
    if (!pt_gather(s->table, rows, count, out, stats, &error))
        die("%s. Check the drive, and the file with: ggufkit validate", error.text);
    if (s->recording) record_ngrams(s->recording, ngrams, n_ngrams);
    free(ngrams);
}

static void compute_gather(tensor *out, const tensor *gathered, const tensor *ids, const tensor *stub,
                   int thread, int threads, void *table) {
    (void)gathered, (void)stub, (void)threads;
    served_table *s = table;
    const size_t count = (size_t)host()->ggml_nelements(ids);
    if (thread || !count) return;
    pt_stats stats = {0};
    const uint64_t bytes = s->measured ? sys_bytes_from_storage() : 0; /* This system call is not timed. */
    const uint64_t began = s->measured ? sys_clock_ns() : 0;
    fetch_rows(s, host()->ggml_get_data(ids), count, host()->ggml_get_data(out), &stats);
    if (!s->measured) return;
    const uint64_t ended = sys_clock_ns();
    pthread_mutex_lock(&s->lock);
    s->spent_ns += ended - began;
    s->storage_bytes += sys_bytes_from_storage() - bytes;
    s->stats.rows += stats.rows;
    s->stats.hot_rows += stats.hot_rows;
    s->stats.pages += stats.pages;
    s->stats.waiting_ns += stats.waiting_ns;
    pthread_mutex_unlock(&s->lock);
}

tensor *gather_rows(served_table *s, ggml *context, tensor *stub, tensor *ids, tensor *gathered) {
    pthread_mutex_lock(&s->lock);
    if (!s->table && host()->ggml_get_data(stub)) { /* A graph with no data is only for sizing buffers. */
        if (!begins_with(stub, s->trunk.label, LABEL_BYTES))
            die("%s was loaded with a table that is not its own. Check it with: ggufkit validate", s->path);
        s->table = open_table_files(&s->trunk, s->path);
    }
    pthread_mutex_unlock(&s->lock);
    /* The stub must be a direct source of the node. Otherwise the loader's buffer probe puts it in
     * a repacking buffer, and scheduling aborts. */
    return host()->ggml_map_custom3(context, gathered, ids, stub, compute_gather, 1, s);
}

void report_table(const served_table *s, const char *name) {
    if (!s || !s->stats.rows) return;
    const pt_info info = pt_describe(s->table);
    const double rows = (double)s->stats.rows, tokens = rows / s->trunk.n_heads;
    print_raw(
        "\nggufkit bridge: %s, process %d, hot file of %.1f MiB (%s)\n"
        "  tokens            %.0f\n"
        "  rows served       %.0f\n"
        "  hot hits          %.1f %%\n"
        "  page reads        %.2f per token\n",
        name, sys_process_id(), (double)info.hot_bytes / (1 << 20),
        info.locked ? "locked" : "not locked in memory", tokens, rows,
        100 * (double)s->stats.hot_rows / rows, (double)s->stats.pages / tokens);
    if (sys_counts_storage())
        print_raw("  from storage      %.0f bytes per token\n", (double)s->storage_bytes / tokens);
    print_raw(
        "  waiting           %.1f us per token\n"
        "  in the bridge     %.1f us per token\n",
        (double)s->stats.waiting_ns / 1e3 / tokens, (double)s->spent_ns / 1e3 / tokens);
}
