/* Logs the experts and n-grams that one model uses to $GGUFKIT_RECORD. docs/format.md has the format. */
#pragma once

#include "host.h"

enum { BINDING_CHARS = 64 };

typedef struct recording recording;

typedef struct {
    uint64_t band, hash;
} ngram;

/* Returns NULL unless GGUFKIT_RECORD is set. The file is created at the first record. `name` must outlive the
 * recording. `binding` is the digest that identifies a paged table's hash keys, and `bands` is the number of
 * n-gram hashes per token; without a paged table they are NULL and 0. */
recording *open_recording(const gguf *header, const char *name, uint32_t bands, const char *binding);

bool wants_recording(void);

/* These are thread-safe. A write error ends the recording with a warning, and the model keeps running. */
void record_ngrams(recording *r, const ngram *ngrams, size_t count);
void record_picks(recording *r, uint32_t block, const int32_t *ids, size_t count, size_t tokens);

void close_recording(recording *r);
