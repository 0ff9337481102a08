/* One model's experts, from the end of its loading to its release: the way that they are streamed
 * (GGUFKIT_STREAM=cache or hints), the cache (GGUFKIT_CACHE_BYTES), and the statistics. */
#ifndef GGUFKIT_STREAM_H
#define GGUFKIT_STREAM_H

#include "../recording.h"
#include "governor.h"
#include "product.h"
#include "weights.h"

typedef enum { STREAM_OFF, STREAM_HINTS, STREAM_CACHE } stream_mode;
enum { MAX_MATRICES = 4 };

/* The matrices that one choice of experts indexes, in the order of use. Those that are mapped from
 * a file are streamed. A layer that has none of those lists the others, to be recorded. */
typedef struct layer {
    struct stream *stream;
    const struct layer *next; /* that is streamed, if a batch is sure to go through it whole */
    const expert_matrix *matrices[MAX_MATRICES];
    uint32_t count;
    ec_layer cached;
    bool counts_tokens;
} layer;

typedef struct stream {
    stream_mode mode;
    bool measured;
    int owner;
    recording *recording;

    expert_matrix *matrices;
    layer *layers;
    uint32_t n_layers;

    ec_cache *cache;
    governor *governor;
    workspace_pool *workspaces;
    uint64_t budget;

    _Atomic uint64_t tokens, waiting_ns;
    _Atomic uint64_t hinted, hinted_read, hinted_ns;
} stream;

stream_mode wanted_mode(void);

/* Returns NULL if there is nothing to stream or to record. `r` may be NULL. */
stream *open_stream(const gguf *header, const char *name, const loaded_weights *w, recording *r);

/* Returns the layer that a weight belongs to, or NULL. `*index` is set to its place in that layer. */
const layer *layer_of(const stream *s, const tensor *weight, uint32_t *index);

/* Counts and records a layer's choice of experts. */
void note_choice(const layer *l, const int32_t *ids, size_t count, size_t tokens);

void report_stream(const stream *s, const char *name);
void close_stream(stream *s);

#endif
