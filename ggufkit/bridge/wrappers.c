/* The bridge's entry points: functions that replace ggml's in an unmodified llama.cpp, through LD_PRELOAD.
 * model.c tracks the loaded models, table/ serves paged n-gram tables, and experts/ streams experts. */
#include <string.h>

#include "experts/graph.h"
#include "messages.h"
#include "model.h"

/* ---- Loading and freeing a model ---- */

/* An unusable header is reported as a parse failure and not by exiting, so a server with other models survives. */
WRAPPER gguf *gguf_init_from_file(const char *path, gguf_options options) {
    gguf *header = host()->gguf_init_from_file(path, options);
    if (!header || note_header(header, path)) return header;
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
        die("this program is about to copy a paged model's keys, and the copy would load and be "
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

/* ---- Graphs ---- */

WRAPPER tensor *ggml_get_rows(ggml *context, tensor *weight, tensor *ids) {
    tensor *gathered = host()->ggml_get_rows(context, weight, ids);
    if (!trunks_were_seen() || strcmp(host()->ggml_get_name(weight), TABLE_NAME)) return gathered;
    const bool has_data = host()->ggml_get_data(weight) != NULL;
    const model *m = model_of(weight);
    /* While it chooses buffers, the loader builds trial nodes on tensors that have no data and no model yet. */
    served_table *table = table_of(m || has_data ? m : loading_model());
    if (table) return gather_rows(table, context, weight, ids, gathered);
    if (has_data && is_a_stub(weight))
        die("this program loads a paged model in a way that the bridge does not know. "
            "Upgrade ggufkit, or get the original back with `ggufkit restore`");
    return gathered;
}

WRAPPER tensor *ggml_mul_mat_id(ggml *context, tensor *weight, tensor *input, tensor *ids) {
    const stream *s = stream_of(model_of(weight));
    return s ? multiply_experts(s, context, weight, input, ids) : host()->ggml_mul_mat_id(context, weight, input, ids);
}

/* The loader calls this to choose each weight's buffer type. A repacking buffer is refused for streamed experts,
 * because repacking would copy every expert into memory. */
WRAPPER bool ggml_backend_dev_supports_op(device *d, const tensor *operation) {
    return !(may_stream(loading_model()) && would_repack_experts(operation)) &&
           host()->ggml_backend_dev_supports_op(d, operation);
}

WRAPPER void ggml_backend_sched_set_eval_callback(void *scheduler, node_observer observer, void *data) {
    if (observer) keep_original_nodes();
    host()->ggml_backend_sched_set_eval_callback(scheduler, observer, data);
}

/* ---- Callbacks from system.h. Mapping a streamed model's files must not read them in full. ---- */

bool wants_mappings(void) { return has_experts(loading_model()); }
bool blocks_prefetch(void) { return may_stream(loading_model()); }
void on_mapping(const void *start, size_t size, int fd) { note_mapping(loading_model(), start, size, fd); }
void on_process_exit(void) { report_models(); }
