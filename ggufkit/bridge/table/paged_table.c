#define _POSIX_C_SOURCE 200809L

#include "paged_table.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../system.h"
#include "format.h"

/* The index maps a row to its position in the files. `marks` has a bit for each row, set if the row was in the
 * profile. `ranks` counts the set bits before each stride of 256 rows. `slots` has the position of each profiled
 * row, by rank. The other rows follow from `tail_start`, in their original order. */
enum { RANK_STRIDE = 256, STRIDE_WORDS = RANK_STRIDE / 64 };
enum { MAX_REQUEST = 128 << 10 }; /* Linux cuts longer read-ahead requests short */
enum { LOADED_AT_ONCE = 1 << 20 }; /* a multiple of every page size */
#ifdef __GNUC__
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define PREFETCH(address) (void)(address)
#endif

enum { MARKS, RANKS, SLOTS, CHECKSUMS }; /* the hot file's tensors, before its pages */

/* How the rows of the hot or the cold file are encoded. */
typedef struct {
    pt_codec codec;
    uint64_t rows_per_page;
} section;

struct pt_table {
    pt_paging paging;
    section hot, cold;

    uint8_t *memory; /* the whole hot file */
    size_t memory_size;
    bool locked;
    const uint64_t *marks;
    const uint32_t *ranks, *slots;
    const uint32_t *checksums, *cold_checksums; /* NULL in version 1 */
    const uint8_t *hot_pages;

    int cold_fd;
    char *cold_path;
    uint64_t cold_offset;
};

static bool fail(pt_error *error, const char *path, const char *cause, int error_number) {
    snprintf(error->text, sizeof error->text, "%s %s%s%s", path, cause, error_number ? ": " : "",
             error_number ? strerror(error_number) : "");
    return false;
}

static uint64_t ceil_div(uint64_t count, uint64_t divisor) {
    return (count + divisor - 1) / divisor;
}

static uint64_t popcount(uint64_t word) {
    word -= word >> 1 & 0x5555555555555555;
    word = (word & 0x3333333333333333) + (word >> 2 & 0x3333333333333333);
    return ((word + (word >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56;
}

static bool read_all(int fd, const char *path, uint8_t *into, size_t size, uint64_t offset,
                     pt_error *error) {
    const int failure = sys_read(fd, into, size, offset);
    if (failure == SYS_TRUNCATED) return fail(error, path, "is cut off", 0);
    return !failure || fail(error, path, "cannot be read", failure);
}

static bool check_page(const pt_table *t, const uint8_t *page, const uint32_t *checksums,
                       uint64_t number, const char *path, pt_error *error) {
    if (!checksums || pt_checksum(page, t->paging.page_size) == checksums[number]) return true;
    snprintf(error->text, sizeof error->text,
             "page %llu of %s fails its checksum: the file is damaged, or was changed while in use",
             (unsigned long long)number, path);
    return false;
}

/* ---- Opening ---- */

/* Opens the hot or the cold file and checks its header. The caller closes `*fd`, even on failure. */
static bool open_part(const char *path, const char *id, const char *part, int *fd,
                      pt_header *header, pt_error *error) {
    uint64_t size;
    uint8_t bytes[PT_HEADER_BYTES];
    if ((*fd = sys_open(path, &size)) < 0) return fail(error, path, "cannot be opened", errno);
    if (!read_all(*fd, path, bytes, sizeof bytes, 0, error)) return false;
    const char *fault = pt_parse_header(bytes, size, header);
    if (fault) return fail(error, path, fault, 0);
    if (strcmp(header->id, id) || strcmp(header->part, part))
        return fail(error, path, "is not the table file that this model was made with", 0);
    return true;
}

static bool set_up_section(section *s, uint64_t type, const pt_paging *p, pt_find_codec find) {
    const uint32_t width = (uint32_t)p->width;
    if (type == PT_TRELLIS2)
        s->codec = (pt_codec){width, pt_trellis_row_bytes(2, width), pt_decode_trellis2};
    else if (type == PT_TRELLIS3)
        s->codec = (pt_codec){width, pt_trellis_row_bytes(3, width), pt_decode_trellis3};
    else if (!find((uint32_t)type, &s->codec) || !s->codec.block_bytes)
        return false;
    s->rows_per_page = p->page_size / s->codec.block_bytes * s->codec.block_values / p->width;
    return s->rows_per_page > 0;
}

static bool is_tensor(const pt_tensor *tensor, const char *name, uint64_t bytes) {
    return !strcmp(tensor->name, name) && tensor->bytes == bytes;
}

static bool tensors_fit_keys(const pt_table *t, const pt_header *hot, const pt_header *cold) {
    const pt_paging *p = &t->paging;
    const uint64_t strides = ceil_div(p->rows, RANK_STRIDE);
    const uint64_t hot_pages = ceil_div(p->hot_rows, t->hot.rows_per_page);
    const uint64_t cold_pages = ceil_div(p->stored_rows - p->hot_rows, t->cold.rows_per_page);
    const bool checked = p->version > 1;
    return hot->n_tensors == 4u + checked &&
           is_tensor(&hot->tensors[MARKS], "index.marks", strides * STRIDE_WORDS * 8) &&
           is_tensor(&hot->tensors[RANKS], "index.ranks", strides * 4) &&
           is_tensor(&hot->tensors[SLOTS], "index.slots", p->profiled_rows * 4) &&
           (!checked || is_tensor(&hot->tensors[CHECKSUMS], "checksums", (hot_pages + cold_pages) * 4)) &&
           is_tensor(&hot->tensors[hot->n_tensors - 1], "pages", hot_pages * p->page_size) &&
           is_tensor(&cold->tensors[0], "pages", cold_pages * p->page_size);
}

/* The pages are read in pieces, so that each is checked while the processor's cache still has it. */
static bool load_hot_pages(pt_table *t, int fd, const char *path, const pt_tensor *pages,
                           pt_error *error) {
    const uint64_t page = t->paging.page_size;
    uint8_t *into = t->memory + pages->offset;
    for (uint64_t at = 0; at < pages->bytes; at += page) {
        const uint64_t piece = pages->bytes - at < LOADED_AT_ONCE ? pages->bytes - at : LOADED_AT_ONCE;
        if (at % LOADED_AT_ONCE == 0 && !read_all(fd, path, into + at, piece, pages->offset + at, error))
            return false;
        if (!check_page(t, into + at, t->checksums, at / page, path, error)) return false;
    }
    return true;
}

/* The hot file is read into private memory, and not mapped. A read error then shows here, by name,
 * and not later as a signal; and without swap the rows stay resident even where they cannot be locked. */
static bool load_hot(pt_table *t, int fd, const char *path, const pt_header *hot, pt_error *error) {
    const pt_tensor *tensors = hot->tensors, *pages = &tensors[hot->n_tensors - 1];
    const uint64_t size = pages->offset + pages->bytes;
    if (size > SIZE_MAX / 2 || !(t->memory = sys_reserve(t->memory_size = size)) || !sys_commit(t->memory, size))
        return fail(error, path, "does not fit in memory", 0);
    sys_set_readahead(fd, true);
    if (!read_all(fd, path, t->memory, pages->offset, 0, error)) return false;
    t->marks = (const uint64_t *)(t->memory + tensors[MARKS].offset);
    t->ranks = (const uint32_t *)(t->memory + tensors[RANKS].offset);
    t->slots = (const uint32_t *)(t->memory + tensors[SLOTS].offset);
    t->hot_pages = t->memory + pages->offset;
    if (t->paging.version > 1) {
        t->checksums = (const uint32_t *)(t->memory + tensors[CHECKSUMS].offset);
        t->cold_checksums = t->checksums + pages->bytes / t->paging.page_size;
        if (pt_checksum(t->checksums, tensors[CHECKSUMS].bytes) != t->paging.list_checksum)
            return fail(error, path, "has a damaged list of page checksums", 0);
    }
    if (!load_hot_pages(t, fd, path, pages, error)) return false;
    t->locked = sys_lock(t->memory, size);
    return true;
}

/* Checks the index and its checksum. If it is valid, no row below `rows` can cause an out-of-bounds access. */
static bool index_is_valid(const pt_table *t) {
    const uint64_t strides = ceil_div(t->paging.rows, RANK_STRIDE);
    uint64_t profiled = 0, sum = 0, weight = 1;
    bool sound = true;
    for (uint64_t i = 0; i < strides * STRIDE_WORDS; i++, weight += 4) {
        sound &= i % STRIDE_WORDS || t->ranks[i / STRIDE_WORDS] == profiled;
        profiled += popcount(t->marks[i]);
        sum += (t->marks[i] & UINT32_MAX) * weight + (t->marks[i] >> 32) * (weight + 2);
    }
    for (uint64_t i = 0; i < strides; i++, weight += 2) sum += t->ranks[i] * weight;
    for (uint64_t i = 0; i < t->paging.profiled_rows; i++, weight += 2) {
        sound &= t->slots[i] < t->paging.profiled_rows;
        sum += t->slots[i] * weight;
    }
    for (uint64_t row = t->paging.rows; row < strides * RANK_STRIDE; row++)
        sound &= !(t->marks[row / 64] >> (row % 64) & 1);
    return sound && profiled == t->paging.profiled_rows && sum == t->paging.index_checksum;
}

static bool open_into(pt_table *t, int *hot_fd, const char *hot_path, const char *id,
                      pt_find_codec find_codec, pt_error *error) {
    pt_header hot, cold;
    if (!open_part(hot_path, id, "hot", hot_fd, &hot, error) ||
        !open_part(t->cold_path, id, "cold", &t->cold_fd, &cold, error))
        return false;
    t->paging = hot.paging;
    t->cold_offset = cold.tensors[0].offset;
    if (memcmp(&hot.paging, &cold.paging, sizeof hot.paging))
        return fail(error, t->cold_path, "and its hot file disagree, so one is damaged", 0);
    if (!set_up_section(&t->hot, t->paging.hot_type, &t->paging, find_codec) ||
        !set_up_section(&t->cold, t->paging.cold_type, &t->paging, find_codec))
        return fail(error, hot_path, "uses a tensor type that this runtime cannot decode", 0);
    if (!tensors_fit_keys(t, &hot, &cold))
        return fail(error, hot_path, "or its cold file has tensors that do not fit its keys", 0);
    if (!load_hot(t, *hot_fd, hot_path, &hot, error)) return false;
    sys_set_readahead(t->cold_fd, false);
    return index_is_valid(t) || fail(error, hot_path, "has a damaged index", 0);
}

pt_table *pt_open(const char *hot_path, const char *cold_path, const char *id,
                  pt_find_codec find_codec, pt_error *error) {
    pt_table *table = calloc(1, sizeof *table);
    if (!table || !(table->cold_path = strdup(cold_path))) {
        free(table);
        fail(error, hot_path, "does not fit in memory", 0);
        return NULL;
    }
    int hot_fd = table->cold_fd = -1;
    const bool opened = open_into(table, &hot_fd, hot_path, id, find_codec, error);
    sys_close(hot_fd);
    if (!opened) pt_close(table);
    return opened ? table : NULL;
}

pt_info pt_describe(const pt_table *t) {
    return (pt_info){t->paging.rows, (uint32_t)t->paging.width, t->memory_size, t->locked};
}

void pt_close(pt_table *table) {
    if (!table) return;
    if (table->locked) sys_unlock(table->memory, table->memory_size);
    sys_close(table->cold_fd);
    if (table->memory) sys_release(table->memory, table->memory_size);
    free(table->cold_path);
    free(table);
}

/* ---- Gathering ---- */

typedef struct {
    uint64_t position;
    float *out;
} request;

/* Returns the number of profiled rows before `row`. */
static uint64_t rank_of(const pt_table *t, uint32_t row) {
    const uint64_t earlier = t->marks[row / 64] & (((uint64_t)1 << (row % 64)) - 1);
    uint64_t rank = t->ranks[row / RANK_STRIDE] + popcount(earlier);
    for (uint32_t i = row / RANK_STRIDE * STRIDE_WORDS; i < row / 64; i++)
        rank += popcount(t->marks[i]);
    return rank;
}

static uint64_t position_of(const pt_table *t, uint32_t row, uint64_t rank) {
    const bool profiled = (t->marks[row / 64] >> (row % 64)) & 1;
    return profiled ? t->slots[rank] : t->paging.tail_start + row - rank;
}

/* Returns the byte offset of the block in which a row starts. Rows are packed contiguously, so a row may begin
 * or end inside a quantization block. */
static uint64_t offset_in_page(const section *s, uint64_t width, uint64_t row_in_page) {
    return row_in_page * width / s->codec.block_values * s->codec.block_bytes;
}

static void decode_row(const section *s, uint64_t width, const uint8_t *page, uint64_t row_in_page,
                       float *scratch, float *out) {
    const uint64_t block = s->codec.block_values, skip = row_in_page * width % block;
    const uint8_t *blocks = page + offset_in_page(s, width, row_in_page);
    if (width % block == 0) {
        s->codec.decode(blocks, out, (int64_t)width);
    } else {
        s->codec.decode(blocks, scratch, (int64_t)(ceil_div(skip + width, block) * block));
        memcpy(out, scratch + skip, width * sizeof *out);
    }
}

static int by_position(const void *a, const void *b) {
    const uint64_t x = ((const request *)a)->position, y = ((const request *)b)->position;
    return (x > y) - (x < y);
}

static uint64_t cold_page(const pt_table *t, const request *r) {
    return (r->position - t->paging.hot_rows) / t->cold.rows_per_page;
}

/* Starts every read without waiting for any. Neighbouring pages make one request. */
static void request_pages(const pt_table *t, const request *sorted, size_t count) {
    const uint64_t size = t->paging.page_size;
    for (size_t i = 0; i < count;) {
        const uint64_t first = cold_page(t, &sorted[i]);
        uint64_t last = first;
        for (; i < count; i++) {
            const uint64_t page = cold_page(t, &sorted[i]);
            if (page > last + 1 || (page > last && (page - first) * size >= MAX_REQUEST)) break;
            last = page;
        }
        sys_prefetch_file(t->cold_fd, t->cold_offset + first * size, (last - first + 1) * size);
    }
}

/* Decodes rows from the cold file, reading each page once. `page` is a buffer of one page. */
static bool serve_cold(const pt_table *t, request *requests, size_t count, uint8_t *page,
                       float *scratch, pt_stats *stats, pt_error *error) {
    const section *s = &t->cold;
    const uint64_t width = t->paging.width;
    qsort(requests, count, sizeof *requests, by_position);
    bool requested = false; /* At the first uncached page, all the remaining ones are prefetched. */
    for (size_t i = 0, end = 0; i < count; stats->pages++) {
        const uint64_t number = cold_page(t, &requests[i]);
        const uint64_t first = t->paging.hot_rows + number * s->rows_per_page;
        while (end < count && requests[end].position - first < s->rows_per_page) end++;
        uint64_t low = 0, high = t->paging.page_size;
        if (t->checksums) {
            PREFETCH(&t->cold_checksums[number]);
        } else { /* Version 1 has no checksums, so only the wanted rows are read. */
            const uint64_t values = (requests[end - 1].position - first + 1) * width;
            low = offset_in_page(s, width, requests[i].position - first);
            high = ceil_div(values, s->codec.block_values) * s->codec.block_bytes;
        }
        const size_t size = high - low;
        const uint64_t offset = t->cold_offset + number * t->paging.page_size + low;

        const uint64_t began = sys_clock_ns();
        if (requested || !sys_read_cached(t->cold_fd, page + low, size, offset)) {
            if (!requested) request_pages(t, requests + i, count - i);
            requested = true;
            if (!read_all(t->cold_fd, t->cold_path, page + low, size, offset, error)) return false;
        }
        stats->waiting_ns += sys_clock_ns() - began;
        if (!check_page(t, page, t->cold_checksums, number, t->cold_path, error)) return false;
        for (; i < end; i++)
            decode_row(s, width, page, requests[i].position - first, scratch, requests[i].out);
    }
    return true;
}

static const uint8_t *hot_page(const pt_table *t, uint64_t position) {
    return t->hot_pages + position / t->hot.rows_per_page * t->paging.page_size;
}

bool pt_gather(const pt_table *t, const uint32_t *rows, size_t count, float *out, pt_stats *stats,
               pt_error *error) {
    const pt_paging *p = &t->paging;
    pt_stats ignored_stats = {0};
    if (!stats) stats = &ignored_stats;
    for (size_t i = 0; i < count; i++)
        if (rows[i] >= p->rows) return fail(error, t->cold_path, "was asked for no such row", 0);

    const size_t blocks = 2 * ((size_t)t->hot.codec.block_values + t->cold.codec.block_values);
    uint8_t *page = malloc(p->page_size + count * sizeof(request) + (p->width + blocks) * sizeof *out);
    if (!page) return fail(error, t->cold_path, "cannot be read", ENOMEM);
    request *requests = (request *)(page + p->page_size);
    float *scratch = (float *)(requests + count);

    /* Nearly every lookup misses the CPU cache. Prefetching in separate passes lets the misses overlap. In
     * between, `position` temporarily holds the row's rank. */
    for (size_t i = 0; i < count; i++) {
        PREFETCH(&t->marks[rows[i] / 64]);
        PREFETCH(&t->marks[rows[i] / RANK_STRIDE * STRIDE_WORDS]);
        PREFETCH(&t->ranks[rows[i] / RANK_STRIDE]);
    }
    for (size_t i = 0; i < count; i++) {
        requests[i] = (request){rank_of(t, rows[i]), out + i * p->width};
        PREFETCH(&t->slots[requests[i].position]);
    }
    for (size_t i = 0; i < count; i++) {
        const uint64_t at = requests[i].position = position_of(t, rows[i], requests[i].position);
        if (at < p->hot_rows)
            PREFETCH(hot_page(t, at) + offset_in_page(&t->hot, p->width, at % t->hot.rows_per_page));
    }
    size_t n_cold = 0;
    for (size_t i = 0; i < count; i++) {
        const request r = requests[i];
        if (r.position < p->hot_rows) {
            const uint8_t *hot = hot_page(t, r.position);
            decode_row(&t->hot, p->width, hot, r.position % t->hot.rows_per_page, scratch, r.out);
        } else if (r.position < p->stored_rows) {
            requests[n_cold++] = r;
        } else {
            memset(r.out, 0, p->width * sizeof *out); /* a dropped row */
        }
    }
    stats->rows += count;
    stats->hot_rows += count - n_cold;
    const bool served = !n_cold || serve_cold(t, requests, n_cold, page, scratch, stats, error);
    free(page);
    return served;
}
