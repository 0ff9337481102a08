#define _POSIX_C_SOURCE 200809L

#include "recording.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "messages.h"
#include "system.h"

enum { VERSION = 2 };
static const uint32_t NGRAMS = UINT32_MAX; /* the block number that marks a record of n-grams */

struct recording {
    struct {
        char magic[8];
        uint32_t version, bands;
        char binding[BINDING_CHARS], architecture[32];
        uint32_t blocks, experts, vocabulary;
    } header;
    const char *name;
    char *path; /* It is NULL once a write has failed. */
    int fd;
    pthread_mutex_t lock;
};

bool wants_recording(void) {
    const char *path = getenv("GGUFKIT_RECORD");
    return path && *path;
}

recording *open_recording(const gguf *header, const char *name, uint32_t bands, const char *binding) {
    if (!wants_recording()) return NULL;
    recording *r = check_alloc(calloc(1, sizeof *r));
    r->name = name, r->path = check_alloc(sys_path_in("GGUFKIT_RECORD")), r->fd = -1;
    pthread_mutex_init(&r->lock, NULL);

    memcpy(r->header.magic, "GKRECORD", sizeof r->header.magic);
    r->header.version = VERSION, r->header.bands = bands;
    if (binding) memcpy(r->header.binding, binding, BINDING_CHARS);
    const char *architecture = string_key(header, "general.architecture");
    if (architecture)
        memcpy(r->header.architecture, architecture, strnlen(architecture, sizeof r->header.architecture));
    r->header.blocks = arch_u32(header, "block_count");
    r->header.experts = arch_u32(header, "expert_count");
    size_t vocabulary;
    array_key(header, "tokenizer.ggml.tokens", GGUF_STRING, &vocabulary);
    r->header.vocabulary = (uint32_t)vocabulary;
    return r;
}

/* No file is ever overwritten: a second process or model gets FILE.1, then FILE.2, and so on. */
static bool create_file(recording *r) {
    char path[SYS_PATH_SIZE];
    for (int n = 0; r->fd < 0; n++) {
        if (n) snprintf(path, sizeof path, "%s.%d", r->path, n);
        else snprintf(path, sizeof path, "%s", r->path);
        r->fd = sys_create_private(path);
        if (r->fd < 0 && errno != EEXIST) return false;
    }
    say("recording the traffic of %s in %s", r->name, path);
    return sys_append(r->fd, &r->header, sizeof r->header);
}

/* Nothing is buffered, so that a killed server loses nothing. */
static void record(recording *r, uint32_t block, size_t tokens, const void *data, size_t size) {
    const uint32_t head[] = {block, (uint32_t)tokens, (uint32_t)size};
    pthread_mutex_lock(&r->lock);
    if (r->path && !((r->fd >= 0 || create_file(r)) && sys_append(r->fd, head, sizeof head) &&
                     sys_append(r->fd, data, size))) {
        say("warning: recording to %s has stopped: %s", r->path, strerror(errno));
        free(r->path);
        r->path = NULL;
    }
    pthread_mutex_unlock(&r->lock);
}

void record_ngrams(recording *r, const ngram *ngrams, size_t count) {
    record(r, NGRAMS, 0, ngrams, count * sizeof *ngrams);
}

void record_picks(recording *r, uint32_t block, const int32_t *ids, size_t count, size_t tokens) {
    if (!count || r->header.experts > UINT16_MAX) return;
    uint16_t *picks = check_alloc(malloc(count * sizeof *picks));
    for (size_t i = 0; i < count; i++) picks[i] = (uint16_t)ids[i];
    record(r, block, tokens, picks, count * sizeof *picks);
    free(picks);
}

void close_recording(recording *r) {
    if (!r) return;
    sys_close(r->fd);
    pthread_mutex_destroy(&r->lock);
    free(r->path);
    free(r);
}
