/* Preloaded into llama.cpp, this computes GELU in floats, from ggml's own operations.
 *
 * On a CPU, ggml looks GELU up in a table of f16 values. That moves logits by over 1e-3, and would
 * hide smaller faults elsewhere.
 */
#include "ggml.h"

/* x/2 * (1 + tanh(u)) = x * sigmoid(2u), where u = sqrt(2/pi) * x * (1 + 0.044715 x^2) */
struct ggml_tensor *ggml_geglu_split(struct ggml_context *context, struct ggml_tensor *x,
                                     struct ggml_tensor *up) {
    struct ggml_tensor *bend = ggml_scale_bias(context, ggml_sqr(context, x), 0.044715f, 1);
    struct ggml_tensor *u = ggml_scale(context, ggml_mul(context, x, bend), 0.7978845608f);
    struct ggml_tensor *share = ggml_sigmoid(context, ggml_scale(context, u, 2));
    return ggml_mul(context, ggml_mul(context, x, share), up);
}
