#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64

#include "gather.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../messages.h"
#include "../meters.h"
#include "files.h"

struct served_table {
    trunk trunk;
    const char *path;
    recording *recording;
    bool measured;

    pthread_mutex_t lock; /* of all that follows */
    pt_table *table;
    pt_stats stats;
    uint64_t spent_ns, storage_bytes;
};

served_table *new_table(const trunk *t, const char *path, recording *r) {
    served_table *s = granted(calloc(1, sizeof *s));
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

bool holds_no_other_table(const trunk *t, const gguf *header, const char *path) {
    const int64_t table = host()->gguf_find_tensor(header, TABLE_NAME);
    if (table < 0) return true;
    uint8_t label[LABEL_BYTES];
    const size_t offset = host()->gguf_get_data_offset(header) + host()->gguf_get_tensor_offset(header, table);
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    const bool own = host()->gguf_get_tensor_size(header, table) == t->stub_bytes &&
                     pread(fd, label, sizeof label, (off_t)offset) == sizeof label &&
                     !memcmp(label, t->label, sizeof label);
    if (fd >= 0) close(fd);
    return own;
}

static bool begins_with(const tensor *table, const void *bytes, size_t size) {
    uint8_t start[LABEL_BYTES];
    if (host()->ggml_nbytes(table) < size) return false;
    host()->ggml_backend_tensor_get(table, start, 0, size);
    return !memcmp(start, bytes, size);
}

bool is_a_stub(const tensor *table) { return begins_with(table, STUB_MAGIC, MAGIC_BYTES); }

/* ---- The node ---- */

/* The offset of the first id says which module a gather is for. */
static uint32_t first_band(const trunk *t, int32_t id) {
    uint32_t band = 0;
    while ((band + t->bands) * t->heads < t->n_heads &&
           (uint64_t)id >= t->stub_offsets[(band + t->bands) * t->heads])
        band += t->bands;
    return band;
}

static void serve(const served_table *s, const int32_t *ids, size_t count, float *out, pt_stats *stats) {
    const trunk *t = &s->trunk;
    const size_t n_ngrams = count / t->heads;
    ngram *ngrams = granted(malloc(n_ngrams * sizeof *ngrams + count * sizeof(uint32_t)));
    uint32_t *rows = (uint32_t *)(ngrams + n_ngrams);

    const uint32_t first = first_band(t, ids[0]);
    bool understood = s->table && count % (t->heads * t->bands) == 0;
    for (size_t i = 0; understood && i < n_ngrams; i++) {
        const uint32_t band = first + (uint32_t)(i % t->bands);
        ngrams[i].band = band;
        understood = recover_rows(t, band, ids + i * t->heads, &ngrams[i].hash, rows + i * t->heads);
    }
    if (!understood)
        stop("this llama.cpp gathers table rows in a way that the bridge does not know. "
             "Upgrade ggufkit, or get the original back with `ggufkit restore`");

    pt_error error;
    if (!pt_gather(s->table, rows, count, out, stats, &error))
        stop("%s. Check the drive, and the file with: ggufkit validate", error.text);
    if (s->recording) record_ngrams(s->recording, ngrams, n_ngrams);
    free(ngrams);
}

static void gather(tensor *out, const tensor *gathered, const tensor *ids, const tensor *stub,
                   int thread, int threads, void *table) {
    (void)gathered, (void)stub, (void)threads;
    served_table *s = table;
    const size_t count = (size_t)host()->ggml_nelements(ids);
    if (thread || !count) return;
    pt_stats stats = {0};
    const uint64_t bytes = s->measured ? storage_bytes() : 0; /* a system call, so it is not timed */
    const uint64_t began = s->measured ? clock_ns() : 0;
    serve(s, host()->ggml_get_data(ids), count, host()->ggml_get_data(out), &stats);
    if (!s->measured) return;
    const uint64_t ended = clock_ns();
    pthread_mutex_lock(&s->lock);
    s->spent_ns += ended - began;
    s->storage_bytes += storage_bytes() - bytes;
    s->stats.rows += stats.rows;
    s->stats.hot_rows += stats.hot_rows;
    s->stats.pages += stats.pages;
    s->stats.waiting_ns += stats.waiting_ns;
    pthread_mutex_unlock(&s->lock);
}

tensor *gather_rows(served_table *s, ggml *context, tensor *stub, tensor *ids, tensor *gathered) {
    pthread_mutex_lock(&s->lock);
    if (!s->table && host()->ggml_get_data(stub)) { /* graphs with no data are only measured */
        if (!begins_with(stub, s->trunk.label, LABEL_BYTES))
            stop("%s was loaded with a table that is not its own. Check it with: ggufkit validate", s->path);
        s->table = open_table_files(&s->trunk, s->path);
    }
    pthread_mutex_unlock(&s->lock);
    /* The stub must be a direct source of the node. Otherwise the loader's buffer probe puts it in
     * a repacking buffer, and scheduling aborts. */
    return host()->ggml_map_custom3(context, gathered, ids, stub, gather, 1, s);
}

void report_table(const served_table *s, const char *name) {
    if (!s || !s->stats.rows) return;
    const pt_info info = pt_describe(s->table);
    const double rows = (double)s->stats.rows, tokens = rows / s->trunk.n_heads;
    print_figures(
        "\nggufkit bridge: %s, process %d, hot file of %.1f MiB (%s)\n"
        "  tokens            %.0f\n"
        "  rows served       %.0f\n"
        "  hot hits          %.1f %%\n"
        "  page reads        %.2f per token\n"
        "  from storage      %.0f bytes per token\n"
        "  waiting           %.1f us per token\n"
        "  in the bridge     %.1f us per token\n",
        name, (int)getpid(), (double)info.hot_bytes / (1 << 20),
        info.locked ? "locked" : "not locked: see ulimit -l", tokens, rows,
        100 * (double)s->stats.hot_rows / rows, (double)s->stats.pages / tokens,
        (double)s->storage_bytes / tokens, (double)s->stats.waiting_ns / 1e3 / tokens,
        (double)s->spent_ns / 1e3 / tokens);
}
