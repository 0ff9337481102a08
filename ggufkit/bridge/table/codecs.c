#include "codecs.h"

#include <string.h>

#include "../host.h"

/* The start of ggml_type_traits. ggml has no function that returns a decoder by itself. */
typedef struct {
    const char *name;
    int64_t block_values, interleave;
    size_t block_bytes;
    bool quantized;
    void (*to_float)(const void *, float *, int64_t);
} type_traits;

static void copy_floats(const void *blocks, float *values, int64_t count) {
    memcpy(values, blocks, (size_t)count * sizeof *values);
}

/* ggml cannot be asked how many types it has, and aborts on an id beyond them. But it parses a
 * header only if it knows every type in it, so show it one with an empty tensor of this type. */
static bool host_has_type(uint32_t type) {
    uint8_t header[64] = {'G', 'G', 'U', 'F', 3, [8] = 1, [24] = 1, [32] = 't', 1};
    memcpy(header + 45, &type, sizeof type);
    gguf *parsed = host()->gguf_init_from_buffer(header, sizeof header, (gguf_options){true, NULL});
    if (parsed) host()->gguf_free(parsed);
    return parsed != NULL;
}

bool host_codec(uint32_t type, pt_codec *codec) {
    if (!host_has_type(type)) return false;
    const type_traits *traits = host()->ggml_get_type_traits((int)type);
    *codec = (pt_codec){(uint32_t)traits->block_values, (uint32_t)traits->block_bytes,
                        type == GGML_F32 ? copy_floats : traits->to_float};
    return codec->decode != NULL;
}
