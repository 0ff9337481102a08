/* The functions that replace ggml's in an unmodified llama.cpp. entry.h says how they get there. model.c tracks
 * the loaded models, table/ serves paged n-gram tables, experts/ streams experts, and survey.c measures. */
#include <string.h>

#include "entry.h"
#include "experts/graph.h"
#include "messages.h"
#include "model.h"
#include "survey.h"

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
    if (!trunks_were_seen() || is_survey() || strcmp(host()->ggml_get_name(weight), TABLE_NAME)) return gathered;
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

/* llama.cpp's --moe-cache-mib uploads the experts that its cache on the GPU lacks, outside any graph node. */
WRAPPER void ggml_backend_tensor_set_async(backend *b, tensor *t, const void *data, size_t offset, size_t size) {
    const stream *s = stream_of(model_mapped_at(data));
    if (s) prefetch_upload(s, t, data, size);
    host()->ggml_backend_tensor_set_async(b, t, data, offset, size);
}

WRAPPER void ggml_backend_sched_set_eval_callback(scheduler *s, node_observer observer, void *data) {
    if (observer) keep_original_nodes();
    host()->ggml_backend_sched_set_eval_callback(s, observer, data);
}

/* ---- Room for the bridge's nodes ----
 *
 * llama.cpp sizes a graph for its own nodes, and aborts if there are more. The bridge adds two to each layer of
 * experts, which has over eight of its own, so a quarter more is enough.
 */

static size_t extra_nodes(size_t nodes) { return models_were_seen() ? nodes / 4 : 0; }

/* The caller adds the memory for its own tensors to this, and creates the graph's context with the sum. */
WRAPPER size_t ggml_graph_overhead_custom(size_t nodes, bool gradients) {
    const size_t extra = extra_nodes(nodes);
    return host()->ggml_graph_overhead_custom(nodes + extra, gradients) + extra * host()->ggml_tensor_overhead();
}

/* A context that was sized in some other way keeps the graph that it was sized for. */
WRAPPER graph *ggml_new_graph_custom(ggml *context, size_t nodes, bool gradients) {
    const size_t more = nodes + extra_nodes(nodes);
    const size_t needed = host()->ggml_graph_overhead_custom(more, gradients) + more * host()->ggml_tensor_overhead();
    const bool has_room = host()->ggml_get_mem_size(context) - host()->ggml_used_mem(context) >= needed;
    return host()->ggml_new_graph_custom(context, has_room ? more : nodes, gradients);
}

WRAPPER scheduler *ggml_backend_sched_new(backend **backends, buffer_type **types, int count, size_t nodes,
                                          bool parallel, bool offload) {
    nodes += extra_nodes(nodes);
    scheduler *s = host()->ggml_backend_sched_new(backends, types, count, nodes, parallel, offload);
    note_scheduler(s);
    return s;
}

/* ---- Callbacks from entry.h. Mapping a streamed model's files must not read them in full. ---- */

bool wants_mappings(void) { return is_survey() || has_experts(loading_model()); }
bool blocks_prefetch(void) { return is_survey() || may_stream(loading_model()); }
bool keeps_affinity(void) { return is_in_product(); }
void on_process_exit(void) { report_models(); }

void on_mapping(const void *start, size_t size, int fd) {
    if (!is_survey()) note_mapping(loading_model(), start, size, fd);
}
