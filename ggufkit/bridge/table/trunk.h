/* A paged model's trunk, as the adapter sees it: the real hash keys, the stub's, and the table. */
#ifndef GGUFKIT_TRUNK_H
#define GGUFKIT_TRUNK_H

#include "../host.h"

enum { MAX_HEADS = 64, LABEL_BYTES = 24, BINDING_CHARS = 64 };

typedef struct trunk {
    struct trunk *next;
    uint8_t label[LABEL_BYTES]; /* how the stub's data begins: a magic and the table's id */
    char binding[BINDING_CHARS];
    pt_table *table;
    uint32_t width;
    size_t stub_bytes;

    uint32_t heads;  /* in a band: those that share one hash */
    uint32_t bands;  /* in a module, which is what one gather serves */
    uint32_t n_heads; /* in all */
    uint64_t sizes[MAX_HEADS], offsets[MAX_HEADS];
    uint64_t stub_sizes[MAX_HEADS], stub_offsets[MAX_HEADS];
    uint64_t inverses[MAX_HEADS]; /* of the product of a band's earlier moduli, mod each modulus */

    struct traffic *traffic;
} trunk;

bool is_trunk(const gguf *header);

/* Opens the trunk's table unless it is open already, and gives the header the stub's moduli in
 * place of the real ones. Trunks stay open until the process ends. Stops it on any failure. */
const trunk *adopt_trunk(gguf *header, const char *path);

/* Every adopted trunk, newest first. */
const trunk *all_trunks(void);

/* Turns the row ids that llama.cpp computed for one band, which are residues of its hash, into
 * that hash and the true rows. False if they cannot be residues for this band. */
bool recover_rows(const trunk *t, uint32_t band, const int32_t *ids, uint64_t *hash, uint32_t *rows);

#endif
