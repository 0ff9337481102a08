/* The streaming state of one loaded model: its mode (GGUFKIT_STREAM), its expert cache (GGUFKIT_CACHE_BYTES), and
 * its statistics.
 *
 * The mode "auto" is for models that `exec` cannot see beforehand, as those of llama-server's router. Such a model
 * streams only if it does not fit, and its cache has no set size, but follows the free memory.
 */
#pragma once

#include "../recording.h"
#include "governor.h"
#include "router.h"
#include "weights.h"

typedef enum { STREAM_OFF, STREAM_HINTS, STREAM_CACHE, STREAM_AUTO } stream_mode;
enum { MAX_MATRICES = 4 };

/* The expert matrices that share one router's picks, in their order of use. Only those that are mapped from a
 * file are listed, since only they can be streamed. If there are none, the others are listed, for recording. */
typedef struct layer {
    struct stream *stream;
    const struct layer *next; /* the next streamed layer of the same graph, or NULL */
    bool is_next; /* whether it is another layer's `next`, so that its picks can be guessed */
    _Atomic(router *) router; /* for those guesses, a copy of this layer's from the first graph that has it; or NULL */
    bool is_last; /* whether it is in the last block before any MTP blocks */
    const expert_matrix *matrices[MAX_MATRICES];
    uint32_t count;
    const tensor *partner; /* the gate or up matrix that is on a GPU while the other is mapped, or NULL */
    ec_layer cached; /* these matrices' indices in the cache */
    bool counts_tokens; /* true for one layer only, so that each token is counted once */
} layer;

typedef struct stream {
    stream_mode mode; /* It is never STREAM_AUTO. */
    bool asked; /* whether the mode, and a cache's size, were asked for and do not come from "auto" */
    bool measured; /* whether statistics are wanted */
    int owner; /* the id of the process that opened it */
    recording *recording;

    expert_matrix *matrices;
    layer *layers;
    uint32_t n_layers;

    ec_cache *cache;
    governor *governor;
    workspace_pool *workspaces;
    uint64_t budget; /* for the cache and the copies of the routers */
    bool guesses;    /* whether there are such copies */

    _Atomic uint64_t tokens, waiting_ns;
    _Atomic uint64_t hinted, hinted_read, hinted_ns; /* for hints: bytes wanted, bytes read, and time waited */
} stream;

stream_mode wanted_mode(void);

/* Resolves "auto" for a model with so many bytes of weights, if so many were available before it was loaded. */
stream_mode mode_for(uint64_t weights, uint64_t available);

/* Returns NULL if there is nothing to stream or to record. `r` may be NULL. */
stream *open_stream(const gguf *header, const char *name, const loaded_weights *w, stream_mode mode, recording *r);

/* Returns the layer that a weight belongs to, or NULL. `*index` is set to its place in that layer, which for
 * the partner is just after the listed matrices. */
layer *layer_of(const stream *s, const tensor *weight, uint32_t *index);

/* Counts and records a layer's choice of experts. */
void note_picks(const layer *l, const int32_t *ids, size_t count, size_t tokens);

void report_stream(const stream *s, const char *name);
void close_stream(stream *s);
