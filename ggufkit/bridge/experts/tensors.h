/* The fields of ggml's tensors. ggml has no functions for strides or sources, so the cache has to
 * know the structure. Nothing may use it unless tensors_are_known(). */
#ifndef GGUFKIT_TENSORS_H
#define GGUFKIT_TENSORS_H

#include "../host.h"

struct ggml_tensor {
    int type;
    void *buffer;
    int64_t ne[4];
    size_t nb[4];
    int32_t op, op_parameters[16], flags;
    tensor *src[10], *view_source;
    size_t view_offset;
    void *data;
    char name[64];
};

/* Whether the host has all that the cache calls, and its tensors are laid out as above. */
bool tensors_are_known(void);

/* Whether a weight lies in a buffer of that name. False if there is no telling. */
bool is_in_buffer(const tensor *weight, const char *name);

#endif
