/* The llama.cpp adapter. Preloaded, these functions take the place of ggml's own.
 *
 * When a paged trunk is opened, its head sizes are swapped in memory for small coprime moduli that
 * fit the stub. llama.cpp then hashes as usual, and its "row ids" are residues of the 64-bit hash.
 * A node after its gather recovers each hash from them, and fetches the true rows.
 */
#define _DEFAULT_SOURCE
#define _FILE_OFFSET_BITS 64

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "table/traffic.h"
#include "table/trunk.h"

#define WRAPPER __attribute__((visibility("default")))

static const char TABLE[] = "per_layer_token_embd.weight";

/* llama.cpp keeps a model's first header until it has opened all of that model's other files. */
static _Thread_local struct {
    const gguf *header;
    const trunk *trunk;
} loading;

/* Indexing a real table with residues would give wrong answers, and no error. */
static void require_own_stub(const gguf *header, const char *path) {
    const int64_t table = host()->gguf_find_tensor(header, TABLE);
    if (table < 0) return;
    uint8_t label[LABEL_BYTES];
    const size_t offset = host()->gguf_get_data_offset(header) + host()->gguf_get_tensor_offset(header, table);
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (host()->gguf_get_tensor_size(header, table) != loading.trunk->stub_bytes ||
        pread(fd, label, sizeof label, (off_t)offset) != sizeof label ||
        memcmp(label, loading.trunk->label, sizeof label))
        stop("the table in %s is not the one that this paged model was made with. A paged model "
             "cannot take --ple, or a shard of another model; to change its table, use "
             "`ggufkit repack --table-from`", path);
    close(fd);
}

WRAPPER gguf *gguf_init_from_file(const char *path, gguf_options options) {
    gguf *header = host()->gguf_init_from_file(path, options);
    if (!header) return NULL;
    if (is_trunk(header)) {
        const trunk *t = adopt_trunk(header, path);
        if (!loading.header) loading.header = header, loading.trunk = t;
    }
    if (loading.header) require_own_stub(header, path);
    return header;
}

WRAPPER void gguf_free(gguf *header) {
    if (header == loading.header) loading.header = NULL;
    host()->gguf_free(header);
}

WRAPPER void gguf_set_kv(gguf *target, const gguf *source) {
    if (is_trunk(source))
        stop("this program is about to copy a paged model's keys, and the copy would load and be "
             "wrong. Use `ggufkit quantize`, `ggufkit split` or `ggufkit merge` instead");
    host()->gguf_set_kv(target, source);
}

/* The offset of the first id says which module a gather is for. */
static uint32_t first_band(const trunk *t, int32_t id) {
    uint32_t band = 0;
    while ((band + t->bands) * t->heads < t->n_heads &&
           (uint64_t)id >= t->stub_offsets[(band + t->bands) * t->heads])
        band += t->bands;
    return band;
}

static void serve(const trunk *t, const int32_t *ids, size_t count, float *out) {
    const meter started = t->traffic ? start_meter() : (meter){0};
    const size_t n_ngrams = count / t->heads;
    ngram *ngrams = malloc(n_ngrams * sizeof *ngrams + count * sizeof(uint32_t));
    if (!ngrams) stop("out of memory");
    uint32_t *rows = (uint32_t *)(ngrams + n_ngrams);

    const uint32_t first = first_band(t, ids[0]);
    bool understood = count % (t->heads * t->bands) == 0;
    for (size_t i = 0; understood && i < n_ngrams; i++) {
        const uint32_t band = first + (uint32_t)(i % t->bands);
        ngrams[i].band = band;
        understood = recover_rows(t, band, ids + i * t->heads, &ngrams[i].hash, rows + i * t->heads);
    }
    if (!understood)
        stop("this llama.cpp gathers table rows in a way that the bridge does not know. "
             "Upgrade ggufkit, or get the original back with `ggufkit restore`");

    pt_stats stats = {0};
    pt_error error;
    if (!pt_gather(t->table, rows, count, out, &stats, &error))
        stop("%s. Check the drive, and the file with: ggufkit validate", error.text);
    if (t->traffic) note_gather(t->traffic, started, &stats, ngrams, n_ngrams);
    free(ngrams);
}

/* ggml enters this on every thread, whatever number of tasks was asked for. */
static void gather(tensor *out, const tensor *gathered, const tensor *ids, const tensor *table,
                   int thread, int threads, void *unused) {
    (void)threads, (void)unused;
    const size_t count = (size_t)host()->ggml_nelements(ids);
    if (thread || !count) return;
    const trunk *t = all_trunks();
    while (t && memcmp(host()->ggml_get_data(table), t->label, LABEL_BYTES)) t = t->next;
    if (t) {
        serve(t, host()->ggml_get_data(ids), count, host()->ggml_get_data(out));
    } else { /* an ordinary model whose table happens to have a stub's size */
        memmove(host()->ggml_get_data(out), host()->ggml_get_data(gathered), host()->ggml_nbytes(out));
    }
}

/* A graph may be built before any data is loaded, so only `gather` can look for the label. */
static bool may_be_stub(const tensor *table) {
    const trunk *t = all_trunks();
    if (!t || strcmp(host()->ggml_get_name(table), TABLE)) return false;
    while (t && t->stub_bytes != host()->ggml_nbytes(table)) t = t->next;
    return t != NULL;
}

WRAPPER tensor *ggml_get_rows(ggml *context, tensor *table, tensor *ids) {
    tensor *gathered = host()->ggml_get_rows(context, table, ids);
    if (!may_be_stub(table)) return gathered;
    /* The stub must be a direct source of the node. Otherwise the loader's buffer probe puts it in
     * a repacking buffer, and scheduling aborts. */
    return host()->ggml_map_custom3(context, gathered, ids, table, gather, 1, NULL);
}

__attribute__((destructor)) static void at_exit(void) { report_traffic(); }

/* llama.cpp's interactive programs leave this way on Ctrl-C, which skips destructors. */
WRAPPER void _exit(int status) {
    report_traffic();
    _Exit(status);
}
