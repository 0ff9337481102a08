#define _DEFAULT_SOURCE

#include "trunk.h"

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "traffic.h"

enum { KEY_SIZE = 128, MAGIC_BYTES = 8, MAX_MODULUS = 1 << 24 };

static _Atomic(trunk *) trunks;

const trunk *all_trunks(void) { return trunks; }

bool is_trunk(const gguf *header) {
    return host()->gguf_find_key(header, "ggufkit.table.stub_sizes") >= 0;
}

/* ---- Keys ---- */

typedef struct {
    gguf *header;
    const char *path;
} source;

static noreturn void damaged(const source *s, const char *what) {
    stop("%s is damaged: %s is missing or wrong. Check it with: ggufkit validate", s->path, what);
}

static int64_t key_of(const source *s, const char *name, int kind) {
    const int64_t key = host()->gguf_find_key(s->header, name);
    if (key < 0 || host()->gguf_get_kv_type(s->header, key) != kind) damaged(s, name);
    return key;
}

static const char *text_key(const source *s, const char *name) {
    return host()->gguf_get_val_str(s->header, key_of(s, name, GGUF_STRING));
}

static uint32_t u32_key(const source *s, const char *name) {
    return host()->gguf_get_val_u32(s->header, key_of(s, name, GGUF_U32));
}

static uint32_t head_array(const source *s, const char *name, uint64_t items[MAX_HEADS]) {
    const int64_t key = key_of(s, name, GGUF_ARRAY);
    const size_t count = host()->gguf_get_arr_n(s->header, key);
    if (host()->gguf_get_arr_type(s->header, key) != GGUF_U64 || !count || count > MAX_HEADS)
        damaged(s, name);
    memcpy(items, host()->gguf_get_arr_data(s->header, key), count * sizeof *items);
    for (size_t i = 0; i < count; i++)
        if (items[i] > INT32_MAX) damaged(s, name);
    return (uint32_t)count;
}

static const char *own_key(const source *s, const char *suffix, char name[KEY_SIZE]) {
    snprintf(name, KEY_SIZE, "%.32s.%s", text_key(s, "general.architecture"), suffix);
    return name;
}

static void read_label(const source *s, trunk *t) {
    const char *id = text_key(s, "ggufkit.table.id");
    const size_t digits = 2 * (LABEL_BYTES - MAGIC_BYTES);
    if (strlen(id) != digits || strspn(id, "0123456789abcdef") != digits)
        damaged(s, "ggufkit.table.id");
    memcpy(t->label, "GKSTUB01", MAGIC_BYTES);
    for (size_t i = 0; i < digits / 2; i++) sscanf(id + 2 * i, "%2hhx", &t->label[MAGIC_BYTES + i]);
    const char *binding = text_key(s, "ggufkit.table.binding");
    if (strlen(binding) != BINDING_CHARS) damaged(s, "ggufkit.table.binding");
    memcpy(t->binding, binding, BINDING_CHARS);
}

static void read_heads(const source *s, trunk *t) {
    char name[KEY_SIZE];
    t->width = u32_key(s, own_key(s, "embedding_length_per_layer_input", name));
    t->heads = u32_key(s, own_key(s, "ple.heads_per_ngram", name));
    t->bands = u32_key(s, own_key(s, "ple.ngram_size", name)) - 1;
    t->n_heads = head_array(s, own_key(s, "ple.head_vocab_sizes", name), t->sizes);
    if (head_array(s, own_key(s, "ple.head_offsets", name), t->offsets) != t->n_heads ||
        head_array(s, "ggufkit.table.stub_sizes", t->stub_sizes) != t->n_heads ||
        head_array(s, "ggufkit.table.stub_offsets", t->stub_offsets) != t->n_heads || !t->heads ||
        !t->bands || t->n_heads % ((uint64_t)t->heads * t->bands))
        damaged(s, "the number of heads");
    uint64_t end = 1; /* row 0 holds the label */
    for (uint32_t h = 0; h < t->n_heads; end += t->stub_sizes[h++])
        if (!t->sizes[h] || t->stub_offsets[h] != end || t->stub_sizes[h] < 2 ||
            t->stub_sizes[h] > MAX_MODULUS)
            damaged(s, "a head's range");
    t->stub_bytes = end * t->width * sizeof(float);
}

/* ---- The Chinese remainder theorem, by Garner's method ---- */

/* Returns 0 if there is none. */
static uint64_t inverse_mod(uint64_t value, uint64_t modulus) {
    for (uint64_t inverse = 1; inverse < modulus; inverse++)
        if (inverse * value % modulus == 1) return inverse;
    return 0;
}

static void prepare_inverses(const source *s, trunk *t) {
    for (uint32_t first = 0; first < t->n_heads; first += t->heads) {
        double product = 1;
        for (uint32_t h = first; h < first + t->heads; h++) {
            uint64_t earlier = 1;
            for (uint32_t i = first; i < h; i++)
                earlier = earlier * t->stub_sizes[i] % t->stub_sizes[h];
            if (!(t->inverses[h] = inverse_mod(earlier, t->stub_sizes[h]))) product = 0;
            product *= (double)t->stub_sizes[h];
        }
        if (product <= 0x1p64) damaged(s, "ggufkit.table.stub_sizes");
    }
}

bool recover_rows(const trunk *t, uint32_t band, const int32_t *ids, uint64_t *hash, uint32_t *rows) {
    const uint32_t first = band * t->heads;
    /* The hash is below 2^64, so `value` never wraps; `radix` does only once it is complete. */
    uint64_t value = 0, radix = 1;
    for (uint32_t i = 0; i < t->heads; i++) {
        const uint64_t modulus = t->stub_sizes[first + i];
        const uint64_t residue = (uint64_t)ids[i] - t->stub_offsets[first + i];
        if (residue >= modulus) return false;
        value += (residue + modulus - value % modulus) * t->inverses[first + i] % modulus * radix;
        radix *= modulus;
    }
    for (uint32_t i = 0; i < t->heads; i++)
        rows[i] = (uint32_t)(value % t->sizes[first + i] + t->offsets[first + i]);
    *hash = value;
    return true;
}

/* ---- Opening ---- */

static void beside(const char *file, const char *name, char path[PATH_MAX]) {
    const char *slash = strrchr(file, '/');
    snprintf(path, PATH_MAX, "%.*s%s", slash ? (int)(slash + 1 - file) : 0, file, name);
}

/* Next to the trunk as it was named, or else next to the file that it links to. */
static void find_table_file(const source *s, const char *key, char path[PATH_MAX]) {
    const char *name = text_key(s, key);
    char target[PATH_MAX];
    if (!*name || strpbrk(name, "/\\") || !strcmp(name, ".") || !strcmp(name, "..")) damaged(s, key);
    beside(s->path, name, path);
    if (access(path, F_OK) && realpath(s->path, target)) beside(target, name, path);
    if (access(path, F_OK))
        stop("%s is a paged model, and its table file %s is not beside it. "
             "Put the file there, or a symlink to it", s->path, name);
}

static void open_table(const source *s, trunk *t) {
    char hot[PATH_MAX], cold[PATH_MAX];
    pt_error error;
    find_table_file(s, "ggufkit.table.hot_file", hot);
    find_table_file(s, "ggufkit.table.cold_file", cold);
    if (!(t->table = pt_open(hot, cold, text_key(s, "ggufkit.table.id"), host_codec, &error)))
        stop("%s. Download all of the model's files from one release", error.text);
    const pt_info info = pt_describe(t->table);
    if (info.width != t->width) damaged(s, "the row width");
    for (uint32_t h = 0; h < t->n_heads; h++)
        if (t->offsets[h] + t->sizes[h] > info.rows) damaged(s, "a head's range");
    t->traffic = watch_traffic(t, s->path);
}

static bool same_heads(const trunk *a, const trunk *b) {
    const size_t arrays = offsetof(trunk, inverses) - offsetof(trunk, sizes);
    return a->width == b->width && a->heads == b->heads && a->bands == b->bands &&
           !memcmp((const char *)a + offsetof(trunk, sizes), (const char *)b + offsetof(trunk, sizes), arrays);
}

const trunk *adopt_trunk(gguf *header, const char *path) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    const source s = {header, path};
    if (u32_key(&s, "ggufkit.table.version") != 1)
        stop("%s is in a newer version of the paged format. Upgrade ggufkit", path);
    trunk fresh = {0};
    read_label(&s, &fresh);
    read_heads(&s, &fresh);

    pthread_mutex_lock(&lock);
    trunk *t = trunks; /* llama.cpp parses a header more than once */
    while (t && memcmp(t->label, fresh.label, LABEL_BYTES)) t = t->next;
    if (t && !same_heads(t, &fresh))
        stop("%s shares its table with a loaded model that has other hash keys. "
             "Run them in separate processes", path);
    if (!t) {
        if (!(t = malloc(sizeof *t))) stop("out of memory");
        *t = fresh;
        prepare_inverses(&s, t);
        open_table(&s, t);
        t->next = trunks;
        trunks = t;
    }
    pthread_mutex_unlock(&lock);

    char name[KEY_SIZE];
    host()->gguf_set_arr_data(header, own_key(&s, "ple.head_vocab_sizes", name), GGUF_U64,
                              t->stub_sizes, t->n_heads);
    host()->gguf_set_arr_data(header, own_key(&s, "ple.head_offsets", name), GGUF_U64,
                              t->stub_offsets, t->n_heads);
    return t;
}
