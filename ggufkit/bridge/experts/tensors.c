#include "tensors.h"

#include <pthread.h>
#include <string.h>

#include "../messages.h"

static bool known;

static bool has_shape(const tensor *t, int type, int64_t a, int64_t b, int64_t c) {
    const int64_t ne[] = {a, b, c, 1};
    const size_t nb[] = {4, (size_t)(4 * a), (size_t)(4 * a * b), (size_t)(4 * a * b * c)};
    return t->type == type && !t->buffer && !memcmp(t->ne, ne, sizeof ne) && !memcmp(t->nb, nb, sizeof nb) &&
           t->data == host()->ggml_get_data(t) && t->name == host()->ggml_get_name(t);
}

static void check(void) {
    if (host_lacks(JOB_ROUTING) || host_lacks(JOB_CACHE)) return;
    ggml *context = granted(host()->ggml_init((ggml_options){.size = 1 << 16}));
    tensor *sources[] = {host()->ggml_new_tensor_3d(context, GGML_F32, 2, 3, 5),
                         host()->ggml_new_tensor_3d(context, GGML_I32, 7, 4, 2)};
    const tensor *node = host()->ggml_custom_4d(context, GGML_F32, 3, 2, 6, 1, sources, 2, NULL, 1, NULL);
    known = has_shape(sources[0], GGML_F32, 2, 3, 5) && has_shape(sources[1], GGML_I32, 7, 4, 2) &&
            has_shape(node, GGML_F32, 3, 2, 6) && !memcmp(node->src, sources, sizeof sources);
    host()->ggml_free(context);
}

bool tensors_are_known(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, check);
    return known;
}

bool is_in_buffer(const tensor *weight, const char *name) {
    return tensors_are_known() && weight->buffer && !strcmp(host()->ggml_backend_buffer_name(weight->buffer), name);
}
