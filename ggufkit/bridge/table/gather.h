/* This serves a paged table to llama.cpp.
 *
 * When a paged trunk is opened, its head sizes are swapped in memory for small coprime moduli that
 * fit the stub. llama.cpp then hashes as usual, and its "row ids" are residues of the 64-bit hash.
 * A node after its gather recovers each hash from them, and fetches the true rows.
 */
#ifndef GGUFKIT_GATHER_H
#define GGUFKIT_GATHER_H

#include "trunk.h"

typedef struct served_table served_table;

/* No file is opened until a graph needs it. `path` and `r`, which may be NULL, must outlive the table. */
served_table *new_table(const trunk *t, const char *path, recording *r);

const trunk *trunk_of(const served_table *s);

/* Returns false if the file holds a table, and that is not this trunk's stub. */
bool holds_no_other_table(const trunk *t, const gguf *header, const char *path);

/* Tells whether a tensor that has its data is the stub of any paged model. */
bool is_a_stub(const tensor *table);

/* Builds the node that turns what llama.cpp gathered from the stub into the true rows. */
tensor *gather_rows(served_table *s, ggml *context, tensor *stub, tensor *ids, tensor *gathered);

void report_table(const served_table *s, const char *name);
void release_table(served_table *s);

#endif
