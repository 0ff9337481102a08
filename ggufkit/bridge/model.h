/* The models of this process that have a paged table, or experts to stream or record.
 *
 * llama.cpp keeps a model's first header until that model is loaded. So the ggml contexts that the
 * thread makes meanwhile, and the files that it opens and maps, are the model's; and the model is
 * gone when its header and all those contexts are. Parsing a header costs nothing that outlasts it.
 */
#ifndef GGUFKIT_MODEL_H
#define GGUFKIT_MODEL_H

#include "experts/stream.h"
#include "table/gather.h"

typedef struct model model;

/* Registers a header that was just parsed. If it must not be used, this says why and returns false. */
bool note_header(gguf *header, const char *path);
void note_header_freed(const gguf *header);
void note_context(ggml *context);
void note_context_freed(const ggml *context);

/* Returns the model that this thread is loading, or NULL. */
model *loading_model(void);

/* Returns the model that a weight belongs to, or NULL. */
model *model_of(const tensor *weight);

/* These accept NULL for no model, and then return NULL or false. */
served_table *table_of(const model *m);
const stream *stream_of(const model *m);
bool has_experts(const model *m);
bool may_stream(const model *m);

void note_mapping(model *m, const void *start, size_t size, int fd);

/* Tells whether this process has opened any paged trunk. */
bool trunks_were_seen(void);

/* Prints the statistics of the models that are still loaded. It may run in a signal handler. */
void report_models(void);

#endif
