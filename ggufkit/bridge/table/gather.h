/* Serves a paged n-gram table to llama.cpp, which knows only the small stub tensor that replaces the table.
 *
 * llama.cpp computes each head's row id as a 64-bit n-gram hash modulo that head's size. When a paged model is
 * opened, the bridge replaces the head sizes in memory with small coprime moduli that fit the stub, so the row
 * ids become residues of the hash. A graph node after ggml_get_rows recovers each hash from its residues, by the
 * Chinese remainder theorem, and fetches the real rows.
 */
#pragma once

#include "trunk.h"

typedef struct served_table served_table;

/* No file is opened until a graph needs it. `path` and `r`, which may be NULL, must outlive the table. */
served_table *new_table(const trunk *t, const char *path, recording *r);

const trunk *trunk_of(const served_table *s);

/* Returns false if the file has a table tensor that is not this trunk's stub. */
bool has_stub_or_no_table(const trunk *t, const gguf *header, const char *path);

/* Tells whether a tensor is the stub of any paged model. Its data must be loaded. */
bool is_a_stub(const tensor *table);

/* Builds the node that turns what llama.cpp gathered from the stub into the true rows. */
tensor *gather_rows(served_table *s, ggml *context, tensor *stub, tensor *ids, tensor *gathered);

void report_table(const served_table *s, const char *name);
void release_table(served_table *s);
