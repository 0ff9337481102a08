#define _GNU_SOURCE

#include "host.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static host_functions functions;

noreturn void stop(const char *format, ...) {
    char text[sizeof(pt_error) + 400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (char *c = text; *c; c++) /* names come from files, and must stay text */
        if ((unsigned char)*c < ' ' || *c == 0x7F) *c = '?';
    fprintf(stderr, "\nggufkit bridge: error: %s\n", text);
    _Exit(2); /* other threads are in the middle of a graph, so no destructors */
}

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
static void *find_ggml(void) {
    for (int n = 0;; n++) {
        library_query query = {.wanted = n};
        if (!dl_iterate_phdr(nth_library, &query)) return RTLD_NEXT;
        void *library = *query.name ? dlopen(query.name, RTLD_LAZY | RTLD_NOLOAD) : NULL;
        if (!library) continue;
        void *symbol = dlsym(library, "gguf_get_arr_data");
        Dl_info owner;
        void *ggml = symbol && dladdr(symbol, &owner) ? dlopen(owner.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
        dlclose(library);
        if (ggml) return ggml;
    }
}

static void resolve(void) {
    void *ggml = find_ggml(), *symbol;
#define RESOLVE(result, name, parameters)                                                  \
    if (!(symbol = dlsym(ggml, #name)))                                                    \
        stop("this program's ggml has no " #name ". Use a current build of llama.cpp");    \
    memcpy(&functions.name, &symbol, sizeof symbol);
    HOST_FUNCTIONS(RESOLVE)
}

const host_functions *host(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, resolve);
    return &functions;
}

/* The start of ggml_type_traits. ggml has no function that returns a decoder by itself. */
typedef struct {
    const char *name;
    int64_t block_values, interleave;
    size_t block_bytes;
    bool quantized;
    void (*to_float)(const void *, float *, int64_t);
} type_traits;

static void copy_floats(const void *blocks, float *values, int64_t count) {
    memcpy(values, blocks, (size_t)count * sizeof *values);
}

/* ggml cannot be asked how many types it has, and aborts on an id beyond them. But it parses a
 * header only if it knows every type in it, so show it one with an empty tensor of this type. */
static bool host_has_type(uint32_t type) {
    uint8_t header[64] = {'G', 'G', 'U', 'F', 3, [8] = 1, [24] = 1, [32] = 't', 1};
    memcpy(header + 45, &type, sizeof type);
    gguf *parsed = host()->gguf_init_from_buffer(header, sizeof header, (gguf_options){true, NULL});
    if (parsed) host()->gguf_free(parsed);
    return parsed != NULL;
}

bool host_codec(uint32_t type, pt_codec *codec) {
    if (!host_has_type(type)) return false;
    const type_traits *traits = host()->ggml_get_type_traits((int)type);
    *codec = (pt_codec){(uint32_t)traits->block_values, (uint32_t)traits->block_bytes,
                        type == GGML_F32 ? copy_floats : traits->to_float};
    return codec->decode != NULL;
}
