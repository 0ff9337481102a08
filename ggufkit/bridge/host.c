#include "host.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "entry.h"
#include "messages.h"

static host_functions functions;
static const char *missing[N_FEATURES];

static void resolve(void) {
    /* The list of devices is in libggml, and all else in libggml-base. */
    void *base = library_of("gguf_get_arr_data"), *devices = library_of("ggml_backend_dev_count"), *symbol;
    host_feature feature;
#define RESOLVE(result, name, parameters)                                                  \
    if (!(symbol = symbol_in(base, #name)) && !(symbol = symbol_in(devices, #name)))       \
        missing[feature] = #name;                                                          \
    memcpy(&functions.name, &symbol, sizeof symbol);
    feature = FEATURE_MODELS;
    MODEL_FUNCTIONS(RESOLVE)
    feature = FEATURE_TABLE;
    TABLE_FUNCTIONS(RESOLVE)
    feature = FEATURE_ROUTING;
    ROUTING_FUNCTIONS(RESOLVE)
    feature = FEATURE_CACHE;
    CACHE_FUNCTIONS(RESOLVE)
    feature = FEATURE_SURVEY;
    SURVEY_FUNCTIONS(RESOLVE)
    feature = FEATURE_GUESSES;
    GUESS_FUNCTIONS(RESOLVE)
    if (missing[FEATURE_SURVEY]) missing[feature] = missing[FEATURE_SURVEY];
}

const host_functions *host(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, resolve);
    return &functions;
}

const char *missing_function(host_feature feature) {
    host();
    return missing[FEATURE_MODELS] ? missing[FEATURE_MODELS] : missing[feature];
}

/* A build may have a library for each kind of CPU. The one in use is that of any function of the CPU's device. */
bool find_cpu_functions(cpu_functions *found) {
    device *cpu = host()->ggml_backend_dev_by_type(GGML_CPU_DEVICE);
    void *registry = cpu ? host()->ggml_backend_dev_backend_reg(cpu) : NULL;
    void *own = registry ? host()->ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads") : NULL;
    void *library = library_at(own);
    if (!library) return false;
    void *plan = symbol_in(library, "ggml_graph_plan"), *compute = symbol_in(library, "ggml_graph_compute");
    memcpy(&found->plan, &plan, sizeof plan);
    memcpy(&found->compute, &compute, sizeof compute);
    return plan && compute;
}

/* ---- Keys. ggml aborts if it is asked for the wrong type. ---- */

static int64_t key_of(const gguf *header, const char *name, int kind) {
    const int64_t key = host()->gguf_find_key(header, name);
    return key >= 0 && host()->gguf_get_kv_type(header, key) == kind ? key : -1;
}

const char *string_key(const gguf *header, const char *name) {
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

const char *arch_key(const gguf *header, const char *suffix, char name[KEY_SIZE]) {
    const char *architecture = string_key(header, "general.architecture");
    snprintf(name, KEY_SIZE, "%.64s.%s", architecture ? architecture : "", suffix);
    return name;
}

uint32_t arch_u32(const gguf *header, const char *suffix) {
    char name[KEY_SIZE];
    uint32_t value;
    return u32_key(header, arch_key(header, suffix, name), &value) ? value : 0;
}

/* ---- Checking struct ggml_tensor, once, against tensors that ggml has created ---- */

static bool known;

static bool has_shape(const tensor *t, int type, int64_t a, int64_t b, int64_t c) {
    const int64_t ne[] = {a, b, c, 1};
    const size_t nb[] = {4, (size_t)(4 * a), (size_t)(4 * a * b), (size_t)(4 * a * b * c)};
    return t->type == type && !t->buffer && !memcmp(t->ne, ne, sizeof ne) && !memcmp(t->nb, nb, sizeof nb) &&
           t->data == host()->ggml_get_data(t) && t->name == host()->ggml_get_name(t);
}

static void check_layout(void) {
    if (missing_function(FEATURE_ROUTING) || missing_function(FEATURE_CACHE)) return;
    ggml *context = check_alloc(host()->ggml_init((ggml_options){.size = 1 << 16}));
    tensor *sources[] = {host()->ggml_new_tensor_3d(context, GGML_F32, 2, 3, 5),
                         host()->ggml_new_tensor_3d(context, GGML_I32, 7, 4, 2)};
    const tensor *node = host()->ggml_custom_4d(context, GGML_F32, 3, 2, 6, 1, sources, 2, NULL, 1, NULL);
    known = has_shape(sources[0], GGML_F32, 2, 3, 5) && has_shape(sources[1], GGML_I32, 7, 4, 2) &&
            has_shape(node, GGML_F32, 3, 2, 6) && !memcmp(node->src, sources, sizeof sources);
    host()->ggml_free(context);
}

bool tensor_layout_is_known(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, check_layout);
    return known;
}

bool is_in_buffer(const tensor *weight, const char *name) {
    return tensor_layout_is_known() && weight->buffer &&
           !strcmp(host()->ggml_backend_buffer_name(weight->buffer), name);
}
