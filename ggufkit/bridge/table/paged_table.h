/* A reader for ggufkit's paged n-gram tables (docs/format.md, versions 1 and 2). The hot file, with the index
 * and the most used rows, is loaded into memory. Pages of the cold file are read on demand.
 *
 * It is plain C11, for little-endian machines. To use it in another runtime, copy paged_table.[ch], format.[ch],
 * ../system.h and its implementation, such as ../linux/system.c. It checks every size and index that it reads
 * from a file, and in version 2 every page. It never prints or exits.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct pt_table pt_table;

/* Why a call failed: one line, which names the file. */
typedef struct {
    char text[4400];
} pt_error;

/* How the host decodes one ggml type: `block_values` values from every `block_bytes` bytes. */
typedef struct {
    uint32_t block_values;
    uint32_t block_bytes;
    void (*decode)(const void *blocks, float *values, int64_t n_values);
} pt_codec;

/* Fills `codec` for a ggml type id, or returns false if the host does not have that type.
 * It is not asked for the trellis types, which the reader decodes itself. */
typedef bool (*pt_find_codec)(uint32_t type, pt_codec *codec);

typedef struct {
    uint64_t rows;
    uint32_t width;     /* values in a row */
    uint64_t hot_bytes; /* held in memory, the index included */
    bool locked;        /* whether the system let them be locked there */
} pt_info;

typedef struct {
    uint64_t rows;       /* served */
    uint64_t hot_rows;   /* of those, the rows that needed no cold page */
    uint64_t pages;      /* requested from the cold file; the page cache may have had them */
    uint64_t waiting_ns; /* spent on those requests */
} pt_stats;

/* Reads and checks the whole hot file, and opens the cold one. Both must carry `id`, the trunk's
 * ggufkit.table.id. Returns NULL on failure. */
pt_table *pt_open(const char *hot_path, const char *cold_path, const char *id,
                  pt_find_codec find_codec, pt_error *error);

pt_info pt_describe(const pt_table *table);

/* Decodes `count` rows into out[count * width], and adds to `stats` unless it is NULL. Each cold
 * page is read and checked once, and all uncached ones are requested before any is waited for.
 * Threads may call it at the same time. If it returns false, `out` must not be used. */
bool pt_gather(const pt_table *table, const uint32_t *rows, size_t count, float *out,
               pt_stats *stats, pt_error *error);

void pt_close(pt_table *table);
