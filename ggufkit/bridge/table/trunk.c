#include "trunk.h"

#include <stdio.h>
#include <string.h>

#include "../messages.h"
#include "../system.h"

enum { MAX_MODULUS = 1 << 24 };

bool is_trunk(const gguf *header) {
    return host()->gguf_find_key(header, "ggufkit.table.stub_sizes") >= 0;
}

/* ---- Keys. Each read_ function returns NULL, or the name of what is missing or wrong. ---- */

static bool copy_string(const gguf *header, const char *name, char *into, size_t size) {
    const char *text = string_key(header, name);
    if (!text || strlen(text) >= size) return false;
    strcpy(into, text);
    return true;
}

static bool copy_file_name(const gguf *header, const char *key, char name[NAME_SIZE]) {
    return copy_string(header, key, name, NAME_SIZE) && *name && sys_file_name(name) == name &&
           strcmp(name, ".") && strcmp(name, "..");
}

static const char *read_names(const gguf *header, trunk *t) {
    if (!copy_string(header, "ggufkit.table.id", t->id, sizeof t->id) || strspn(t->id, "0123456789abcdef") != ID_CHARS)
        return "ggufkit.table.id";
    memcpy(t->label, STUB_MAGIC, MAGIC_BYTES);
    for (size_t i = 0; i < ID_CHARS / 2; i++) sscanf(t->id + 2 * i, "%2hhx", &t->label[MAGIC_BYTES + i]);
    if (!copy_string(header, "ggufkit.table.binding", t->binding, sizeof t->binding) ||
        strlen(t->binding) != BINDING_CHARS)
        return "ggufkit.table.binding";
    if (!copy_file_name(header, "ggufkit.table.hot_file", t->hot_file)) return "ggufkit.table.hot_file";
    return copy_file_name(header, "ggufkit.table.cold_file", t->cold_file) ? NULL : "ggufkit.table.cold_file";
}

/* Reads an array with one number per head. Returns its length, or 0 if it is missing or out of range. */
static uint32_t head_array(const gguf *header, const char *name, uint64_t items[MAX_HEADS]) {
    size_t count;
    const void *data = array_key(header, name, GGUF_U64, &count);
    if (!data || count > MAX_HEADS) return 0;
    memcpy(items, data, count * sizeof *items);
    for (size_t i = 0; i < count; i++)
        if (items[i] > INT32_MAX) return 0;
    return (uint32_t)count;
}

static const char *read_heads(const gguf *header, trunk *t) {
    char name[KEY_SIZE];
    if (!u32_key(header, arch_key(header, "embedding_length_per_layer_input", name), &t->width))
        return "the row width";
    const uint32_t ngram_size = arch_u32(header, "ple.ngram_size");
    if (ngram_size < 2) return "the n-gram size";
    t->bands = ngram_size - 1;
    t->heads = arch_u32(header, "ple.heads_per_ngram");
    t->n_heads = head_array(header, arch_key(header, "ple.head_vocab_sizes", name), t->sizes);
    if (!t->n_heads || head_array(header, arch_key(header, "ple.head_offsets", name), t->offsets) != t->n_heads ||
        head_array(header, "ggufkit.table.stub_sizes", t->stub_sizes) != t->n_heads ||
        head_array(header, "ggufkit.table.stub_offsets", t->stub_offsets) != t->n_heads ||
        !t->heads || t->n_heads % ((uint64_t)t->heads * t->bands))
        return "the list of heads";
    uint64_t end = 1; /* row 0 holds the label */
    for (uint32_t h = 0; h < t->n_heads; end += t->stub_sizes[h++])
        if (!t->sizes[h] || t->stub_offsets[h] != end || t->stub_sizes[h] < 2 ||
            t->stub_sizes[h] > MAX_MODULUS)
            return "a head's range";
    t->stub_bytes = end * t->width * sizeof(float);
    return NULL;
}

/* ---- The Chinese remainder theorem, by Garner's method ---- */

/* Returns the modular inverse, or 0 if there is none. */
static uint64_t inverse_mod(uint64_t value, uint64_t modulus) {
    for (uint64_t inverse = 1; inverse < modulus; inverse++)
        if (inverse * value % modulus == 1) return inverse;
    return 0;
}

/* Fills `inverses`. Returns false unless each band's moduli are coprime, with a product above 2^64. */
static bool prepare_inverses(trunk *t) {
    for (uint32_t first = 0; first < t->n_heads; first += t->heads) {
        double product = 1;
        for (uint32_t h = first; h < first + t->heads; h++) {
            uint64_t earlier = 1;
            for (uint32_t i = first; i < h; i++)
                earlier = earlier * t->stub_sizes[i] % t->stub_sizes[h];
            if (!(t->inverses[h] = inverse_mod(earlier, t->stub_sizes[h]))) product = 0;
            product *= (double)t->stub_sizes[h];
        }
        if (product <= 0x1p64) return false;
    }
    return true;
}

bool recover_rows(const trunk *t, uint32_t band, const int32_t *ids, uint64_t *hash, uint32_t *rows) {
    const uint32_t first = band * t->heads;
    /* The hash is below 2^64, so `value` never overflows. `radix` may, but only after `value` is complete. */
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

/* ---- Giving the header the stub's moduli ---- */

bool adopt_trunk(gguf *header, const char *path, trunk *t) {
    uint32_t version;
    const char *fault = u32_key(header, "ggufkit.table.version", &version) ? NULL : "ggufkit.table.version";
    if (!fault && version != 1 && version != 2) {
        say("error: %s is in a newer version of the paged format. Upgrade ggufkit", path);
        return false;
    }
    if (fault || (fault = read_names(header, t)) || (fault = read_heads(header, t)) || !prepare_inverses(t)) {
        say("error: %s is damaged: %s is missing or wrong. Check it with: ggufkit validate", path,
            fault ? fault : "ggufkit.table.stub_sizes");
        return false;
    }
    char name[KEY_SIZE];
    host()->gguf_set_arr_data(header, arch_key(header, "ple.head_vocab_sizes", name), GGUF_U64,
                              t->stub_sizes, t->n_heads);
    host()->gguf_set_arr_data(header, arch_key(header, "ple.head_offsets", name), GGUF_U64,
                              t->stub_offsets, t->n_heads);
    return true;
}
