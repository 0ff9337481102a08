/* Tracks the models in this process that have a paged table, or experts to stream or record.
 *
 * ggml has no notion of a model, so one is inferred. llama.cpp keeps a model's first GGUF header open for as
 * long as it is loading. The ggml contexts and file mappings that the same thread creates in that time belong to
 * the model, and the model is released once the header and all those contexts are freed. So a program that only
 * parses a header leaves nothing behind.
 */
#pragma once

#include "experts/stream.h"
#include "table/gather.h"

typedef struct model model;

/* Registers a header that was just parsed. If the file must not be loaded, this prints why and returns false. */
bool note_header(gguf *header, const char *path);
void note_header_freed(const gguf *header);
void note_context(ggml *context);
void note_context_freed(const ggml *context);

/* Returns the model that this thread is loading, or NULL. */
model *loading_model(void);

/* Returns the model that a weight belongs to, or NULL. */
model *model_of(const tensor *weight);

/* Returns the loaded model that has a file mapped at an address, or NULL. */
model *model_mapped_at(const void *address);

/* These accept NULL for no model, and then return NULL or false. */
served_table *table_of(const model *m);
const stream *stream_of(const model *m);
bool has_experts(const model *m);
bool may_stream(const model *m);

void note_mapping(model *m, const void *start, size_t size, int fd);

/* These tell whether this process has ever opened a model to track, or the trunk (main GGUF) of a paged one. */
bool models_were_seen(void);
bool trunks_were_seen(void);

/* Prints the statistics of the models that are still loaded. It may run in a signal handler. */
void report_models(void);
