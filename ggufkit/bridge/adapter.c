/* The llama.cpp adapter. Preloaded, these functions take the place of ggml's and the C library's. */
#define _GNU_SOURCE

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "experts/graph.h"
#include "messages.h"
#include "model.h"
#include "shards.h"

#define WRAPPER __attribute__((visibility("default")))

/* ---- The life of a model ---- */

/* An unusable header fails as one that cannot be parsed would, which a server of many survives. */
WRAPPER gguf *gguf_init_from_file(const char *path, gguf_options options) {
    gguf *header = host()->gguf_init_from_file(path, options);
    if (!header || (belongs_to_its_set(header, path) && note_header(header, path))) return header;
    host()->gguf_free(header);
    if (options.context) {
        note_context_freed(*options.context);
        host()->ggml_free(*options.context);
        *options.context = NULL;
    }
    return NULL;
}

WRAPPER void gguf_free(gguf *header) {
    note_header_freed(header);
    host()->gguf_free(header);
}

WRAPPER void gguf_set_kv(gguf *target, const gguf *source) {
    if (is_trunk(source))
        stop("this program is about to copy a paged model's keys, and the copy would load and be "
             "wrong. Use `ggufkit quantize`, `ggufkit split` or `ggufkit merge` instead");
    host()->gguf_set_kv(target, source);
}

WRAPPER ggml *ggml_init(ggml_options options) {
    ggml *context = host()->ggml_init(options);
    forget_graph();
    if (context) note_context(context);
    return context;
}

WRAPPER void ggml_free(ggml *context) {
    note_context_freed(context);
    host()->ggml_free(context);
}

__attribute__((destructor)) static void at_exit(void) { report_models(); }

/* llama.cpp's interactive programs leave this way on Ctrl-C, which skips destructors. */
WRAPPER void _exit(int status) {
    report_models();
    _Exit(status);
}

/* ---- Graphs ---- */

WRAPPER tensor *ggml_get_rows(ggml *context, tensor *weight, tensor *ids) {
    tensor *gathered = host()->ggml_get_rows(context, weight, ids);
    if (!trunks_were_seen() || strcmp(host()->ggml_get_name(weight), TABLE_NAME)) return gathered;
    const bool has_data = host()->ggml_get_data(weight) != NULL;
    const model *m = model_of(weight);
    served_table *table = table_of(m || has_data ? m : loading_model());
    if (table) return gather_rows(table, context, weight, ids, gathered);
    if (has_data && is_a_stub(weight))
        stop("this program loads a paged model in a way that the bridge does not know. "
             "Upgrade ggufkit, or get the original back with `ggufkit restore`");
    return gathered;
}

WRAPPER tensor *ggml_mul_mat_id(ggml *context, tensor *weight, tensor *input, tensor *ids) {
    const stream *s = stream_of(model_of(weight));
    return s ? multiply_experts(s, context, weight, input, ids) : host()->ggml_mul_mat_id(context, weight, input, ids);
}

/* The loader asks this of each kind of buffer. Repacking would copy every expert into memory. */
WRAPPER bool ggml_backend_dev_supports_op(device *d, const tensor *operation) {
    return !(may_stream(loading_model()) && would_repack_experts(operation)) &&
           host()->ggml_backend_dev_supports_op(d, operation);
}

WRAPPER void ggml_backend_sched_set_eval_callback(void *scheduler, node_observer observer, void *data) {
    if (observer) keep_own_nodes();
    host()->ggml_backend_sched_set_eval_callback(scheduler, observer, data);
}

/* ---- Mapping a model's files, without reading them whole ---- */

#ifdef __LP64__

static void *(*next_mmap)(void *, size_t, int, int, int, off_t);

/* Not on first use: dlsym may allocate, and an allocator may map. */
__attribute__((constructor)) static void find_mmap(void) {
    void *symbol = dlsym(RTLD_NEXT, "mmap");
    memcpy(&next_mmap, &symbol, sizeof symbol);
}

WRAPPER void *mmap(void *hint, size_t size, int protection, int flags, int fd, off_t offset) {
    struct stat status;
    model *m = fd >= 0 && !offset && protection == PROT_READ && flags & MAP_SHARED ? loading_model() : NULL;
    if (m && (!has_experts(m) || fstat(fd, &status) || !S_ISREG(status.st_mode))) m = NULL;
    if (may_stream(m)) flags &= ~MAP_POPULATE;
    void *start = next_mmap ? next_mmap(hint, size, protection, flags, fd, offset)
                            : (void *)syscall(SYS_mmap, hint, size, protection, flags, fd, offset);
    if (m && start != MAP_FAILED) note_mapping(m, start, size, fd);
    return start;
}

#ifdef __GLIBC__
WRAPPER void *mmap64(void *hint, size_t size, int protection, int flags, int fd, off64_t offset)
    __attribute__((alias("mmap")));
#endif

WRAPPER int posix_madvise(void *start, size_t size, int advice) {
    if (advice == POSIX_MADV_DONTNEED) return 0; /* as in the C library: Linux's would lose data */
    if (advice == POSIX_MADV_WILLNEED && may_stream(loading_model())) return 0;
    return madvise(start, size, advice) ? errno : 0;
}

#endif
