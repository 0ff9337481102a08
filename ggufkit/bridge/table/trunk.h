/* The metadata of a paged model's trunk, the GGUF file that llama.cpp loads. The trunk holds a small stub tensor
 * in place of the n-gram table, and has the head sizes and offsets of both the table and the stub. */
#pragma once

#include "../recording.h"

enum { MAX_HEADS = 64, MAGIC_BYTES = 8, LABEL_BYTES = 24, ID_CHARS = 32, NAME_SIZE = 256 };
#define STUB_MAGIC "GKSTUB01"

typedef struct {
    uint8_t label[LABEL_BYTES]; /* how the stub's data begins: the magic and the table's id */
    char id[ID_CHARS + 1], binding[BINDING_CHARS + 1];
    char hot_file[NAME_SIZE], cold_file[NAME_SIZE];
    uint32_t width;
    size_t stub_bytes;

    uint32_t heads;   /* per band. A band is the heads that share one hash. */
    uint32_t bands;   /* per module. A module is the bands that one ggml_get_rows looks up. */
    uint32_t n_heads; /* in all */
    uint64_t sizes[MAX_HEADS], offsets[MAX_HEADS];
    uint64_t stub_sizes[MAX_HEADS], stub_offsets[MAX_HEADS];
    uint64_t inverses[MAX_HEADS]; /* of the product of a band's earlier moduli, mod each modulus */
} trunk;

bool is_trunk(const gguf *header);

/* Fills `t` from the header, and replaces the header's head sizes and offsets with the stub's. It opens no file.
 * If the header is unusable, it prints why and returns false. */
bool adopt_trunk(gguf *header, const char *path, trunk *t);

/* Turns the row ids that llama.cpp computed for one band, which are residues of its hash, into
 * that hash and the true rows. It returns false if they cannot be residues for this band. */
bool recover_rows(const trunk *t, uint32_t band, const int32_t *ids, uint64_t *hash, uint32_t *rows);
