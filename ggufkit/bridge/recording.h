/* A recording (GGUFKIT_RECORD=FILE) of one model's traffic. docs/format.md has the format. */
#ifndef GGUFKIT_RECORDING_H
#define GGUFKIT_RECORDING_H

#include "host.h"

enum { BINDING_CHARS = 64 };

typedef struct recording recording;

typedef struct {
    uint64_t band, hash;
} ngram;

/* Returns NULL if no recording is asked for. The file is made when there is first something to put in it.
 * `name` must outlive the recording. A model with no paged table has no bands and no `binding`. */
recording *open_recording(const gguf *header, const char *name, uint32_t bands, const char *binding);

bool wants_recording(void);

/* Any thread may call these. They never stop the model. */
void record_ngrams(recording *r, const ngram *ngrams, size_t count);
void record_picks(recording *r, uint32_t block, const int32_t *ids, size_t count, size_t tokens);

void close_recording(recording *r);

#endif
