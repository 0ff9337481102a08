/* Parsing a paged table's files (docs/format.md): the header, the checksums and trellis-coded rows. Only
 * paged_table.c uses this. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { PT_MAX_TENSORS = 5, PT_HEADER_BYTES = 4096 }; /* A header never fills its first page. */

/* The keys under ggufkit.table that the hot and cold files share. All are u64, so there is no padding for
 * memcmp. */
typedef struct {
    uint64_t version, page_size, width, hot_type, cold_type;
    uint64_t rows, profiled_rows, tail_start, stored_rows, hot_rows, index_checksum;
    uint64_t list_checksum; /* from version 2 */
} pt_paging;

typedef struct {
    char name[64];
    uint64_t offset, bytes; /* inside the file, and checked against its size */
} pt_tensor;

typedef struct {
    pt_paging paging;
    char id[64], part[64];
    uint64_t n_tensors;
    pt_tensor tensors[PT_MAX_TENSORS];
} pt_header;

/* Parses the first PT_HEADER_BYTES of a file. It returns NULL, or a phrase that says what is wrong. */
const char *pt_parse_header(const uint8_t *bytes, uint64_t file_size, pt_header *header);

/* Returns the sum of word[i] * (2 i + 1) over `size` bytes of 32-bit words, mod 2^64 and then mod 2^32 - 5. */
uint32_t pt_checksum(const void *words, size_t size);

enum { PT_TRELLIS2 = 65538, PT_TRELLIS3 = 65539 }; /* These are type ids. */

uint32_t pt_trellis_row_bytes(uint32_t bits, uint32_t width);

/* Each of these decodes one trellis row. ggml has no decoder for these types. */
void pt_decode_trellis2(const void *row, float *values, int64_t width);
void pt_decode_trellis3(const void *row, float *values, int64_t width);
