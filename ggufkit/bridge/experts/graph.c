#include "graph.h"

#include "../messages.h"
#include "cached.h"
#include "hints.h"
#include "tensors.h"

/* A layer's matrices are built one after another, and share the node that the first one made. */
static _Thread_local struct {
    const layer *layer;
    const ggml *context;
    const tensor *ids;
    unsigned matrices; /* a bit for each that has been built */
    tensor *node;
    bool cached;
} latest;

static atomic_bool nodes_are_watched;

void forget_graph(void) { latest.layer = NULL; }
void keep_own_nodes(void) { nodes_are_watched = true; }

/* A GPU takes large batches even when the weights are the CPU's, and reads them from the mapping. */
static bool a_device_may_take(tensor *weight, tensor *input, tensor *ids) {
    _Alignas(64) uint8_t memory[4096];
    ggml *scratch = granted(host()->ggml_init((ggml_options){sizeof memory, memory, true}));
    const tensor *operation = host()->ggml_mul_mat_id(scratch, weight, input, ids);
    bool taken = false;
    for (size_t i = 0; i < host()->ggml_backend_dev_count(); i++)
        taken |= host()->ggml_backend_dev_offload_op(host()->ggml_backend_dev_get(i), operation);
    host()->ggml_free(scratch);
    return taken;
}

static bool suits_cache(const layer *l, tensor *weight, tensor *input, tensor *ids) {
    if (!l->stream->cache || !l->cached.count) return false;
    static atomic_flag said = ATOMIC_FLAG_INIT;
    if (nodes_are_watched && !atomic_flag_test_and_set(&said))
        say("this program looks into its graphs, so the experts get hints and no cache");
    return !nodes_are_watched && !a_device_may_take(weight, input, ids);
}

tensor *multiply_experts(const stream *s, ggml *context, tensor *weight, tensor *input, tensor *ids) {
    uint32_t index;
    const layer *l = layer_of(s, weight, &index);
    if (!l) return host()->ggml_mul_mat_id(context, weight, input, ids);

    if (latest.layer != l || latest.context != context || latest.ids != ids || latest.matrices >> index & 1) {
        const bool cached = suits_cache(l, weight, input, ids);
        latest.node = (cached ? plan_node : hints_node)(context, l, host()->ggml_cont(context, ids));
        latest.layer = l, latest.context = context, latest.ids = ids, latest.matrices = 0, latest.cached = cached;
    }
    latest.matrices |= 1u << index;
    if (!latest.cached) return host()->ggml_mul_mat_id(context, weight, input, latest.node);
    if (input->type != GGML_F32 || input->nb[0] != sizeof(float)) return host()->ggml_mul_mat_id(context, weight, input, ids);
    return product_node(context, l, weight, input, latest.node);
}

bool would_repack_experts(const tensor *operation) {
    const tensor *weight = tensors_are_known() ? operation->src[0] : NULL;
    return weight && holds_experts(weight) && is_in_buffer(weight, "CPU_REPACK");
}
