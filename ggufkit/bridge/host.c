#define _GNU_SOURCE

#include "host.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static host_functions functions;
static const char *lacking[N_JOBS];

typedef struct {
    int wanted;
    char name[4096];
} library_query;

static int nth_library(struct dl_phdr_info *info, size_t size, void *data) {
    (void)size;
    library_query *query = data;
    if (query->wanted--) return 0;
    snprintf(query->name, sizeof query->name, "%s", info->dlpi_name);
    return 1;
}

/* RTLD_NEXT misses a libggml that was loaded privately, as llama-cpp-python does. So ask each
 * loaded library for a function that is not wrapped here, and open the one that defines it. */
static void *library_of(const char *function) {
    for (int n = 0;; n++) {
        library_query query = {.wanted = n};
        if (!dl_iterate_phdr(nth_library, &query)) return RTLD_NEXT;
        void *library = *query.name ? dlopen(query.name, RTLD_LAZY | RTLD_NOLOAD) : NULL;
        if (!library) continue;
        void *symbol = dlsym(library, function);
        Dl_info owner;
        void *found = symbol && dladdr(symbol, &owner) ? dlopen(owner.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
        dlclose(library);
        if (found) return found;
    }
}

static void resolve(void) {
    /* The list of devices is in libggml, and all else in libggml-base. */
    void *base = library_of("gguf_get_arr_data"), *devices = library_of("ggml_backend_dev_count"), *symbol;
    host_job job;
#define RESOLVE(result, name, parameters)                                                  \
    if (!(symbol = dlsym(base, #name)) && !(symbol = dlsym(devices, #name))) lacking[job] = #name; \
    memcpy(&functions.name, &symbol, sizeof symbol);
    job = JOB_MODELS;
    MODEL_FUNCTIONS(RESOLVE)
    job = JOB_TABLE;
    TABLE_FUNCTIONS(RESOLVE)
    job = JOB_ROUTING;
    ROUTING_FUNCTIONS(RESOLVE)
    job = JOB_CACHE;
    CACHE_FUNCTIONS(RESOLVE)
}

const host_functions *host(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, resolve);
    return &functions;
}

const char *host_lacks(host_job job) {
    host();
    return lacking[JOB_MODELS] ? lacking[JOB_MODELS] : lacking[job];
}

/* ---- Keys. ggml aborts if asked for the wrong kind. ---- */

static int64_t key_of(const gguf *header, const char *name, int kind) {
    const int64_t key = host()->gguf_find_key(header, name);
    return key >= 0 && host()->gguf_get_kv_type(header, key) == kind ? key : -1;
}

const char *text_key(const gguf *header, const char *name) {
    const int64_t key = key_of(header, name, GGUF_STRING);
    return key < 0 ? NULL : host()->gguf_get_val_str(header, key);
}

bool u16_key(const gguf *header, const char *name, uint16_t *value) {
    const int64_t key = key_of(header, name, GGUF_U16);
    if (key >= 0) *value = host()->gguf_get_val_u16(header, key);
    return key >= 0;
}

bool u32_key(const gguf *header, const char *name, uint32_t *value) {
    const int64_t key = key_of(header, name, GGUF_U32);
    if (key >= 0) *value = host()->gguf_get_val_u32(header, key);
    return key >= 0;
}

bool u64_key(const gguf *header, const char *name, uint64_t *value) {
    const int64_t key = key_of(header, name, GGUF_U64);
    if (key >= 0) *value = host()->gguf_get_val_u64(header, key);
    return key >= 0;
}

const void *array_key(const gguf *header, const char *name, int kind, size_t *count) {
    const int64_t key = key_of(header, name, GGUF_ARRAY);
    *count = key >= 0 && host()->gguf_get_arr_type(header, key) == kind ? host()->gguf_get_arr_n(header, key) : 0;
    return *count && kind != GGUF_STRING ? host()->gguf_get_arr_data(header, key) : NULL;
}

const char *own_key(const gguf *header, const char *suffix, char name[KEY_SIZE]) {
    const char *architecture = text_key(header, "general.architecture");
    snprintf(name, KEY_SIZE, "%.64s.%s", architecture ? architecture : "", suffix);
    return name;
}
