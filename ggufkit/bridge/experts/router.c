#include "router.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "../messages.h"

enum { Q8_0_BLOCK = 32, Q8_0_BYTES = 34 };
enum { MAX_DEPTH = 24, MAX_STEPS = 4 }; /* of the nodes between a router's product and the ids */

/* What may be done to a router's logits before the highest are picked. The names are ggml's. */
typedef enum { BIAS, SIGMOID, SOFT_MAX, SOFTPLUS, SQRT, N_KINDS } step_kind;
static const char *const STEP_NAMES[N_KINDS] = {"ADD", "SIGMOID", "SOFT_MAX", "SOFTPLUS", "SQRT"};

/* An expert's margin is its score less that at the edge of being picked, in standard deviations of all the scores.
 * These are the least margins of the grades. The cache learns what each grade is worth. */
static const float MARGINS[EC_GRADES] = {-.2f, -.1f, -.05f, 0, .05f, .1f, .15f, .2f, .3f, .45f, .65f, 1};

/* The nodes from a router's product to the ids. The steps are listed last first. */
typedef struct {
    const tensor *product, *steps[MAX_STEPS];
    uint32_t n_steps;
} route;

struct router {
    uint32_t width, experts, n_steps;
    step_kind steps[MAX_STEPS]; /* last first */
    uint8_t *matrix;
    float biases[]; /* a row for each step, and then the matrix */
};

/* ---- Finding and copying ---- */

static bool is_op(const tensor *node, const char *name) { return !strcmp(host()->ggml_op_desc(node), name); }

static step_kind kind_of(const tensor *node) {
    step_kind kind = 0;
    while (kind < N_KINDS && !is_op(node, STEP_NAMES[kind])) kind++;
    return kind;
}

/* A weight that the CPU has repacked cannot be read back. */
static bool is_readable_weight(const tensor *t) {
    if (!t->buffer || !t->data || host()->ggml_backend_buffer_get_usage(t->buffer) != GGML_WEIGHTS_BUFFER) return false;
    buffer_type *type = host()->ggml_backend_buffer_get_type(t->buffer);
    device *d = host()->ggml_backend_buft_get_device(type);
    return host()->ggml_backend_buft_is_host(type) || (d && host()->ggml_backend_dev_type(d) != GGML_CPU_DEVICE);
}

static bool is_bias(const tensor *t, uint32_t experts) {
    return is_readable_weight(t) && t->type == GGML_F32 && host()->ggml_nelements(t) == experts;
}

/* Follows first sources back from the ids. Nodes of other kinds, such as those that limit the picks to some groups
 * of experts, are passed over. So are functions after the last bias, which do not change the order of the scores. */
static route route_of(const tensor *ids, uint32_t experts) {
    route r = {0};
    const tensor *node = ids;
    for (int depth = 0; node && depth < MAX_DEPTH; node = node->src[0], depth++) {
        if (is_op(node, "MUL_MAT")) {
            if (is_readable_weight(node->src[0]) && host()->ggml_nrows(node->src[0]) == experts) r.product = node;
            break;
        }
        const step_kind kind = kind_of(node);
        const bool counts = kind == BIAS ? is_bias(node->src[1], experts) : kind < N_KINDS && r.n_steps;
        if (counts && r.n_steps < MAX_STEPS) r.steps[r.n_steps++] = node;
    }
    return r;
}

tensor *router_input(const tensor *ids, uint32_t experts) {
    const tensor *product = route_of(ids, experts).product;
    tensor *input = product ? product->src[1] : NULL;
    return input && input->type == GGML_F32 && host()->ggml_is_contiguous(input) ? input : NULL;
}

uint64_t router_size(uint32_t width, uint32_t experts) {
    return sizeof(router) + (uint64_t)experts * (MAX_STEPS * sizeof(float) + width / Q8_0_BLOCK * Q8_0_BYTES);
}

static void quantize_router(router *r, const tensor *weight) {
    const size_t count = (size_t)r->width * r->experts;
    float *values = check_alloc(malloc(count * sizeof *values));
    void *stored = weight->type == GGML_F32 ? values : check_alloc(malloc(host()->ggml_nbytes(weight)));
    host()->ggml_backend_tensor_get(weight, stored, 0, host()->ggml_nbytes(weight));
    if (stored != values) {
        host()->ggml_get_type_traits(weight->type)->to_float(stored, values, (int64_t)count);
        free(stored);
    }
    host()->ggml_quantize_chunk(GGML_Q8_0, values, r->matrix, 0, r->experts, r->width, NULL);
    free(values);
}

router *copy_router(const tensor *ids, uint32_t experts) {
    const route found = route_of(ids, experts);
    const tensor *weight = found.product ? found.product->src[0] : NULL;
    if (!weight || weight->ne[0] % Q8_0_BLOCK) return NULL;
    if (weight->type != GGML_F32 && !host()->ggml_get_type_traits(weight->type)->to_float) return NULL;
    router *r = check_alloc(malloc(router_size((uint32_t)weight->ne[0], experts)));
    r->width = (uint32_t)weight->ne[0], r->experts = experts, r->n_steps = found.n_steps;
    r->matrix = (uint8_t *)(r->biases + MAX_STEPS * experts);
    quantize_router(r, weight);
    for (uint32_t i = 0; i < r->n_steps; i++) {
        const tensor *bias = (r->steps[i] = kind_of(found.steps[i])) == BIAS ? found.steps[i]->src[1] : NULL;
        if (bias) host()->ggml_backend_tensor_get(bias, r->biases + i * experts, 0, experts * sizeof(float));
    }
    return r;
}

/* ---- Guessing ---- */

static void apply_step(step_kind kind, const float *bias, float *scores, uint32_t count) {
    float most = -INFINITY, sum = 0;
    for (uint32_t i = 0; kind == SOFT_MAX && i < count; i++) most = fmaxf(most, scores[i]);
    for (uint32_t i = 0; i < count; i++) {
        const float x = scores[i];
        scores[i] = kind == BIAS       ? x + bias[i]
                    : kind == SIGMOID  ? 1 / (1 + expf(-x))
                    : kind == SOFT_MAX ? expf(x - most)
                    : kind == SOFTPLUS ? fmaxf(x, 0) + log1pf(expf(-fabsf(x)))
                                       : sqrtf(x);
        sum += scores[i];
    }
    for (uint32_t i = 0; kind == SOFT_MAX && i < count; i++) scores[i] /= sum;
}

/* Returns the score halfway between the last expert that is picked and the first that is not. `top` has room for
 * `used` + 1 scores. */
static float edge_of(const float *scores, uint32_t count, uint32_t used, float *top) {
    for (uint32_t i = 0; i <= used; i++) top[i] = -INFINITY;
    for (const float *score = scores; score < scores + count; score++) {
        if (!(*score > top[used])) continue;
        uint32_t place = used;
        for (; place && *score > top[place - 1]; place--) top[place] = top[place - 1];
        top[place] = *score;
    }
    return (top[used - 1] + top[used]) / 2;
}

static float deviation_of(const float *scores, uint32_t count) {
    double sum = 0, squares = 0;
    for (uint32_t i = 0; i < count; i++) sum += scores[i], squares += (double)scores[i] * scores[i];
    return (float)(sqrt(fmax(count * squares - sum * sum, 0)) / count);
}

uint32_t apply_router(const router *r, workspace *w, const tensor *input, uint32_t used, ec_guess *guesses) {
    const uint32_t experts = r->experts, tokens = (uint32_t)host()->ggml_nrows(input);
    if (input->ne[0] != r->width || !used || used >= experts) return 0;
    float *margins = check_alloc(malloc((tokens + 2) * (size_t)experts * sizeof *margins));
    float *top = margins + experts, *scores = top + experts;
    multiply(w, (matrix_rows){"a router", r->matrix, GGML_Q8_0, r->width, experts}, input->data, tokens, scores);
    for (uint32_t i = 0; i < experts; i++) margins[i] = -INFINITY;
    for (uint32_t token = 0; token < tokens; token++, scores += experts) {
        for (uint32_t i = r->n_steps; i--;) apply_step(r->steps[i], r->biases + i * experts, scores, experts);
        const float edge = edge_of(scores, experts, used, top), deviation = deviation_of(scores, experts);
        for (uint32_t i = 0; i < experts; i++) {
            const float margin = (scores[i] - edge) / deviation;
            if (margin > margins[i]) margins[i] = margin;
        }
    }
    uint32_t count = 0;
    for (uint32_t expert = 0; expert < experts; expert++) {
        uint32_t grades = 0;
        while (grades < EC_GRADES && margins[expert] >= MARGINS[grades]) grades++;
        if (grades) guesses[count++] = (ec_guess){expert, grades - 1};
    }
    free(margins);
    return count;
}
