/* The public ggml functions that the adapter calls, found at run time in whichever libggml the
 * process has loaded. Contexts and tensors stay opaque. */
#ifndef GGUFKIT_HOST_H
#define GGUFKIT_HOST_H

#include <stdnoreturn.h>

#include "table/paged_table.h"

typedef struct gguf_context gguf;
typedef struct ggml_context ggml;
typedef struct ggml_tensor tensor;

/* Passed by value, so it has to be spelt out. */
typedef struct {
    bool no_alloc;
    ggml **context;
} gguf_options;

typedef void (*custom_op)(tensor *out, const tensor *a, const tensor *b, const tensor *c,
                          int thread, int threads, void *data);

enum { GGML_F32 = 0 };
enum { GGUF_U32 = 4, GGUF_STRING = 8, GGUF_ARRAY = 9, GGUF_U64 = 10 };

#define HOST_FUNCTIONS(X)                                                                  \
    X(gguf *, gguf_init_from_file, (const char *, gguf_options))                           \
    X(gguf *, gguf_init_from_buffer, (const void *, size_t, gguf_options))                 \
    X(void, gguf_free, (gguf *))                                                           \
    X(void, gguf_set_kv, (gguf *, const gguf *))                                           \
    X(int64_t, gguf_find_key, (const gguf *, const char *))                                \
    X(int, gguf_get_kv_type, (const gguf *, int64_t))                                      \
    X(uint32_t, gguf_get_val_u32, (const gguf *, int64_t))                                 \
    X(const char *, gguf_get_val_str, (const gguf *, int64_t))                             \
    X(int, gguf_get_arr_type, (const gguf *, int64_t))                                     \
    X(size_t, gguf_get_arr_n, (const gguf *, int64_t))                                     \
    X(const void *, gguf_get_arr_data, (const gguf *, int64_t))                            \
    X(void, gguf_set_arr_data, (gguf *, const char *, int, const void *, size_t))          \
    X(int64_t, gguf_find_tensor, (const gguf *, const char *))                             \
    X(size_t, gguf_get_data_offset, (const gguf *))                                        \
    X(size_t, gguf_get_tensor_offset, (const gguf *, int64_t))                             \
    X(size_t, gguf_get_tensor_size, (const gguf *, int64_t))                               \
    X(tensor *, ggml_get_rows, (ggml *, tensor *, tensor *))                               \
    X(tensor *, ggml_map_custom3, (ggml *, tensor *, tensor *, tensor *, custom_op, int, void *)) \
    X(const char *, ggml_get_name, (const tensor *))                                       \
    X(void *, ggml_get_data, (const tensor *))                                             \
    X(int64_t, ggml_nelements, (const tensor *))                                           \
    X(size_t, ggml_nbytes, (const tensor *))                                               \
    X(const void *, ggml_get_type_traits, (int))

typedef struct {
#define FIELD(result, name, parameters) result(*name) parameters;
    HOST_FUNCTIONS(FIELD)
#undef FIELD
} host_functions;

/* Stops the process if a function is missing. */
const host_functions *host(void);

/* A pt_find_codec that uses the host's own decoders. */
bool host_codec(uint32_t type, pt_codec *codec);

/* Prints "ggufkit bridge: error: ..." and ends the process with status 2. */
noreturn void stop(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
