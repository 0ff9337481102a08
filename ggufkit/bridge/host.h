/* The public ggml functions that the bridge calls. They are looked up at run time in the libggml of the host
 * program, and are grouped by feature, so that a missing function disables only the feature that needs it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct gguf_context gguf;
typedef struct ggml_context ggml;
typedef struct ggml_tensor tensor;
typedef struct ggml_cgraph graph;
typedef struct ggml_backend backend;
typedef struct ggml_backend_device device;
typedef struct ggml_backend_buffer buffer;
typedef struct ggml_backend_buffer_type buffer_type;
typedef struct ggml_backend_sched scheduler;

/* These two structs are passed by value, so their layouts must be declared here. */
typedef struct {
    bool no_alloc;
    ggml **context;
} gguf_options;

typedef struct {
    size_t size;
    void *memory;
    bool no_alloc;
} ggml_options;

/* This is the start of ggml_type_traits. ggml has no function that returns a decoder by itself. */
typedef struct {
    const char *name;
    int64_t block_values, interleave;
    size_t block_bytes;
    bool quantized;
    void (*to_float)(const void *, float *, int64_t);
} type_traits;

/* ggml calls a custom op on every thread, whatever number of tasks was requested. */
typedef void (*custom_op)(tensor *out, int thread, int threads, void *data);
typedef void (*custom_op2)(tensor *out, const tensor *a, const tensor *b, int thread, int threads, void *data);
typedef void (*custom_op3)(tensor *out, const tensor *a, const tensor *b, const tensor *c,
                           int thread, int threads, void *data);
typedef bool (*node_observer)(tensor *node, bool ask, void *data);

#define TABLE_NAME "per_layer_token_embd.weight"
#define MAPPED_BUFFER "CPU_Mapped" /* the name of a buffer that the CPU reads from a mapped file */

enum { GGML_F32 = 0, GGML_Q8_0 = 8, GGML_I32 = 26, GGML_ALL_THREADS = -1 };
enum { GGML_CPU_DEVICE, GGML_GPU_DEVICE, GGML_META_DEVICE = 4 }; /* A meta device is several GPUs used as one. */
enum { GGML_WEIGHTS_BUFFER = 1, GGML_COMPUTE_BUFFER };
enum { GGUF_U16 = 2, GGUF_U32 = 4, GGUF_STRING = 8, GGUF_ARRAY = 9, GGUF_U64 = 10 };

/* Every feature needs these: the functions that wrappers.c replaces, and those that identify a model. */
#define MODEL_FUNCTIONS(X)                                                                 \
    X(gguf *, gguf_init_from_file, (const char *, gguf_options))                           \
    X(void, gguf_free, (gguf *))                                                           \
    X(void, gguf_set_kv, (gguf *, const gguf *))                                           \
    X(int64_t, gguf_find_key, (const gguf *, const char *))                                \
    X(int, gguf_get_kv_type, (const gguf *, int64_t))                                      \
    X(uint16_t, gguf_get_val_u16, (const gguf *, int64_t))                                 \
    X(uint32_t, gguf_get_val_u32, (const gguf *, int64_t))                                 \
    X(uint64_t, gguf_get_val_u64, (const gguf *, int64_t))                                 \
    X(const char *, gguf_get_val_str, (const gguf *, int64_t))                             \
    X(int, gguf_get_arr_type, (const gguf *, int64_t))                                     \
    X(size_t, gguf_get_arr_n, (const gguf *, int64_t))                                     \
    X(const void *, gguf_get_arr_data, (const gguf *, int64_t))                            \
    X(int64_t, gguf_get_n_tensors, (const gguf *))                                         \
    X(int64_t, gguf_find_tensor, (const gguf *, const char *))                             \
    X(size_t, gguf_get_tensor_size, (const gguf *, int64_t))                               \
    X(ggml *, ggml_init, (ggml_options))                                                   \
    X(void, ggml_free, (ggml *))                                                           \
    X(void *, ggml_get_mem_buffer, (const ggml *))                                         \
    X(size_t, ggml_get_mem_size, (const ggml *))                                           \
    X(tensor *, ggml_get_rows, (ggml *, tensor *, tensor *))                               \
    X(tensor *, ggml_mul_mat_id, (ggml *, tensor *, tensor *, tensor *))                   \
    X(size_t, ggml_used_mem, (const ggml *))                                               \
    X(size_t, ggml_tensor_overhead, (void))                                                \
    X(size_t, ggml_graph_overhead_custom, (size_t, bool))                                  \
    X(graph *, ggml_new_graph_custom, (ggml *, size_t, bool))                              \
    X(scheduler *, ggml_backend_sched_new, (backend **, buffer_type **, int, size_t, bool, bool)) \
    X(void, ggml_backend_sched_set_eval_callback, (scheduler *, node_observer, void *))    \
    X(bool, ggml_backend_dev_supports_op, (device *, const tensor *))                      \
    X(void, ggml_backend_tensor_set_async, (backend *, tensor *, const void *, size_t, size_t)) \
    X(void, ggml_backend_tensor_get, (const tensor *, void *, size_t, size_t))             \
    X(const type_traits *, ggml_get_type_traits, (int))                                    \
    X(const char *, ggml_get_name, (const tensor *))                                       \
    X(void *, ggml_get_data, (const tensor *))                                             \
    X(int64_t, ggml_nelements, (const tensor *))                                           \
    X(size_t, ggml_nbytes, (const tensor *))

#define TABLE_FUNCTIONS(X)                                                                 \
    X(gguf *, gguf_init_from_buffer, (const void *, size_t, gguf_options))                 \
    X(void, gguf_set_arr_data, (gguf *, const char *, int, const void *, size_t))          \
    X(size_t, gguf_get_data_offset, (const gguf *))                                        \
    X(size_t, gguf_get_tensor_offset, (const gguf *, int64_t))                             \
    X(tensor *, ggml_map_custom3, (ggml *, tensor *, tensor *, tensor *, custom_op3, int, void *))

/* These let the bridge see which experts are chosen, for hints and recordings. */
#define ROUTING_FUNCTIONS(X)                                                               \
    X(tensor *, ggml_get_first_tensor, (const ggml *))                                     \
    X(tensor *, ggml_get_next_tensor, (const ggml *, tensor *))                            \
    X(int64_t, ggml_nrows, (const tensor *))                                               \
    X(tensor *, ggml_cont, (ggml *, tensor *))                                             \
    X(tensor *, ggml_map_custom2, (ggml *, tensor *, tensor *, custom_op2, int, void *))   \
    X(size_t, ggml_backend_dev_count, (void))                                              \
    X(device *, ggml_backend_dev_get, (size_t))                                            \
    X(int, ggml_backend_dev_type, (device *))

#define CACHE_FUNCTIONS(X)                                                                 \
    X(void, ggml_reset, (ggml *))                                                          \
    X(tensor *, ggml_new_tensor_3d, (ggml *, int, int64_t, int64_t, int64_t))              \
    X(tensor *, ggml_custom_4d, (ggml *, int, int64_t, int64_t, int64_t, int64_t, tensor **, int, custom_op, int, void *)) \
    X(void, ggml_build_forward_expand, (graph *, tensor *))                                \
    X(const char *, ggml_backend_buffer_name, (buffer *))                                  \
    X(int, ggml_backend_buffer_get_usage, (buffer *))                                      \
    X(bool, ggml_backend_dev_offload_op, (device *, const tensor *))                       \
    X(device *, ggml_backend_dev_by_type, (int))                                           \
    X(void *, ggml_backend_dev_backend_reg, (device *))                                    \
    X(void *, ggml_backend_reg_get_proc_address, (void *, const char *))

/* Guessing experts needs these, and some of those for a survey. */
#define GUESS_FUNCTIONS(X)                                                                 \
    X(const char *, ggml_op_desc, (const tensor *))                                        \
    X(bool, ggml_is_contiguous, (const tensor *))                                          \
    X(size_t, ggml_quantize_chunk, (int, const float *, void *, int64_t, int64_t, int64_t, const float *))

#define SURVEY_FUNCTIONS(X)                                                                \
    X(const char *, ggml_backend_dev_name, (device *))                                     \
    X(buffer *, ggml_backend_alloc_ctx_tensors_from_buft, (ggml *, buffer_type *))         \
    X(buffer *, ggml_backend_buft_alloc_buffer, (buffer_type *, size_t))                   \
    X(bool, ggml_backend_buft_is_host, (buffer_type *))                                    \
    X(device *, ggml_backend_buft_get_device, (buffer_type *))                             \
    X(buffer_type *, ggml_backend_buffer_get_type, (buffer *))                             \
    X(size_t, ggml_backend_buffer_get_size, (buffer *))                                    \
    X(void, ggml_backend_buffer_clear, (buffer *, uint8_t))                                \
    X(void, ggml_backend_buffer_free, (buffer *))                                          \
    X(int, ggml_backend_tensor_alloc, (buffer *, tensor *, void *))                        \
    X(void, ggml_backend_tensor_set, (tensor *, const void *, size_t, size_t))             \
    X(int, ggml_backend_sched_get_n_backends, (scheduler *))                               \
    X(backend *, ggml_backend_sched_get_backend, (scheduler *, int))                       \
    X(buffer_type *, ggml_backend_sched_get_buffer_type, (scheduler *, backend *))         \
    X(size_t, ggml_backend_sched_get_buffer_size, (scheduler *, backend *))                \
    X(int, ggml_backend_sched_graph_compute_async, (scheduler *, graph *))                 \
    X(void, ggml_backend_sched_free, (scheduler *))

typedef enum {
    FEATURE_MODELS, FEATURE_TABLE, FEATURE_ROUTING, FEATURE_CACHE, FEATURE_SURVEY, FEATURE_GUESSES, N_FEATURES
} host_feature;

typedef struct {
#define FIELD(result, name, parameters) result(*name) parameters;
    MODEL_FUNCTIONS(FIELD) TABLE_FUNCTIONS(FIELD) ROUTING_FUNCTIONS(FIELD) CACHE_FUNCTIONS(FIELD)
    GUESS_FUNCTIONS(FIELD) SURVEY_FUNCTIONS(FIELD)
#undef FIELD
} host_functions;

/* Returns ggml's original functions, with NULL for any that is missing. A wrapper may assume that its own
 * original exists, since the program has called it. */
const host_functions *host(void);

/* Returns the name of a function that the feature needs and this ggml does not have, or NULL. */
const char *missing_function(host_feature feature);

/* This is the start of ggml_cplan, with ample room for the rest. */
typedef struct {
    size_t work_size;
    uint8_t *work_data;
    uint64_t rest[32];
} compute_plan;

/* The CPU backend's functions that compute a graph in work memory of the caller's. */
typedef struct {
    compute_plan (*plan)(const graph *g, int threads, void *thread_pool);
    int (*compute)(graph *g, compute_plan *plan);
} cpu_functions;

/* Finds them in the CPU backend that ggml has loaded, and returns false if they are not there. */
bool find_cpu_functions(cpu_functions *found);

/* These read a metadata key. One that is missing or has another type gives NULL or false. */
const char *string_key(const gguf *header, const char *name);
bool u16_key(const gguf *header, const char *name, uint16_t *value);
bool u32_key(const gguf *header, const char *name, uint32_t *value);
bool u64_key(const gguf *header, const char *name, uint64_t *value);
const void *array_key(const gguf *header, const char *name, int kind, size_t *count);

/* Writes "ARCHITECTURE.suffix" into `name`, and returns it. */
enum { KEY_SIZE = 128 };
const char *arch_key(const gguf *header, const char *suffix, char name[KEY_SIZE]);

/* Returns the u32 key "ARCHITECTURE.suffix", or 0 if it is missing or has another type. */
uint32_t arch_u32(const gguf *header, const char *suffix);

/* ggml has no accessors for a tensor's strides or sources, so the expert cache needs this copy of its struct. No
 * field may be used unless tensor_layout_is_known(). */
struct ggml_tensor {
    int type;
    buffer *buffer;
    int64_t ne[4];
    size_t nb[4];
    int32_t op, op_parameters[16], flags;
    tensor *src[10], *view_source;
    size_t view_offset;
    void *data;
    char name[64];
};

/* Tells whether ggml has every function that the cache calls, and lays tensors out as above. */
bool tensor_layout_is_known(void);

/* Tells whether a weight is in the backend buffer called `name`. It is false if the tensor layout is unknown. */
bool is_in_buffer(const tensor *weight, const char *name);
