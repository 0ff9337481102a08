#include "format.h"

#include <string.h>

/* ---- The header ---- */

enum { KIND_U32 = 4, KIND_STRING = 8, KIND_U64 = 10 };
enum { TYPE_I8 = 24, TYPE_I32 = 26, TYPE_I64 = 27 };
enum { MAX_PAGE_SIZE = 1 << 20, MAX_KEYS = 64, STRING_SIZE = 64 };

static const char DAMAGED[] = "has a damaged header";

#define KEY(name) {"ggufkit.table." #name, offsetof(pt_paging, name)}
static const struct {
    const char *name;
    size_t at;
} NUMERIC_KEYS[] = {
    {"general.alignment", offsetof(pt_paging, page_size)},
    KEY(version),       KEY(width),      KEY(hot_type),    KEY(cold_type), KEY(rows),
    KEY(profiled_rows), KEY(tail_start), KEY(stored_rows), KEY(hot_rows),  KEY(index_checksum),
    KEY(list_checksum), /* the last, since version 1 lacks it */
};
enum { N_NUMERIC_KEYS = sizeof NUMERIC_KEYS / sizeof *NUMERIC_KEYS };

/* A read position in the header. Once `failed` is set it stays set, and everything reads as zero. */
typedef struct {
    const uint8_t *bytes;
    size_t at;
    bool failed;
} cursor;

static void take(cursor *c, void *into, uint64_t size) {
    c->failed |= size > PT_HEADER_BYTES - c->at;
    if (c->failed) return;
    memcpy(into, c->bytes + c->at, size);
    c->at += size;
}

static uint64_t take_number(cursor *c, size_t size) {
    uint64_t number = 0;
    take(c, &number, size);
    return number;
}

static void take_string(cursor *c, char text[STRING_SIZE]) {
    const uint64_t length = take_number(c, 8);
    c->failed |= length >= STRING_SIZE;
    memset(text, 0, STRING_SIZE);
    take(c, text, length);
}

/* Parses one key and its value. Returns 1 << i if the key is NUMERIC_KEYS[i], and otherwise 0. */
static unsigned take_key(cursor *c, pt_header *header) {
    char name[STRING_SIZE], ignored[STRING_SIZE];
    take_string(c, name);
    const uint64_t kind = take_number(c, 4);
    if (kind == KIND_STRING) {
        take_string(c, !strcmp(name, "ggufkit.table.id")     ? header->id
                     : !strcmp(name, "ggufkit.table.part") ? header->part
                                                           : ignored);
        return 0;
    }
    c->failed |= kind != KIND_U32 && kind != KIND_U64;
    const uint64_t number = take_number(c, kind == KIND_U32 ? 4 : 8);
    for (unsigned i = 0; i < N_NUMERIC_KEYS; i++) {
        if (strcmp(name, NUMERIC_KEYS[i].name)) continue;
        memcpy((char *)&header->paging + NUMERIC_KEYS[i].at, &number, sizeof number);
        return 1u << i;
    }
    return 0;
}

static void take_tensor(cursor *c, pt_tensor *tensor) {
    take_string(c, tensor->name);
    const uint64_t dims = take_number(c, 4);
    const uint64_t width = take_number(c, 8), height = dims == 2 ? take_number(c, 8) : 1;
    const uint64_t type = take_number(c, 4);
    const uint64_t item = type == TYPE_I64 ? 8 : type == TYPE_I32 ? 4 : type == TYPE_I8;
    c->failed |= (dims != 1 && dims != 2) || !item || width > INT32_MAX || height > INT32_MAX ||
                 (dims == 2 && item != 1);
    tensor->bytes = c->failed ? 0 : width * height * item;
    tensor->offset = take_number(c, 8);
}

static bool is_consistent(const pt_paging *p) {
    const uint64_t tail = p->stored_rows - p->tail_start;
    return p->page_size >= PT_HEADER_BYTES && p->page_size <= MAX_PAGE_SIZE &&
           !(p->page_size & (p->page_size - 1)) && p->width && p->width <= MAX_PAGE_SIZE &&
           p->hot_type <= UINT32_MAX && p->cold_type <= UINT32_MAX && p->rows &&
           p->rows <= INT32_MAX && p->profiled_rows <= p->rows &&
           p->profiled_rows <= p->tail_start && p->tail_start <= p->stored_rows &&
           p->stored_rows <= UINT32_MAX && p->hot_rows <= p->stored_rows &&
           (tail == 0 || tail == p->rows - p->profiled_rows);
}

const char *pt_parse_header(const uint8_t *bytes, uint64_t file_size, pt_header *header) {
    cursor c = {bytes, 4, false};
    memset(header, 0, sizeof *header);
    if (memcmp(bytes, "GGUF", 4) || take_number(&c, 4) != 3) return "is not a table file";
    header->n_tensors = take_number(&c, 8);
    const uint64_t n_keys = take_number(&c, 8);
    if (header->n_tensors > PT_MAX_TENSORS || n_keys > MAX_KEYS) return "is not a table file";

    unsigned found = 0;
    for (uint64_t i = 0; i < n_keys; i++) found |= take_key(&c, header);
    if (header->paging.version > 2) return "is in a newer version of the paged format";
    for (uint64_t i = 0; i < header->n_tensors; i++) take_tensor(&c, &header->tensors[i]);
    const unsigned wanted = (1u << (header->paging.version == 1 ? N_NUMERIC_KEYS - 1 : N_NUMERIC_KEYS)) - 1;
    if (c.failed || found != wanted || !header->paging.version || !is_consistent(&header->paging))
        return DAMAGED;

    const uint64_t page = header->paging.page_size;
    uint64_t next = 0;
    for (uint64_t i = 0; i < header->n_tensors; i++) {
        pt_tensor *tensor = &header->tensors[i];
        if (tensor->offset != next) return DAMAGED;
        tensor->offset += page;
        if (tensor->offset + tensor->bytes > file_size) return "is cut off";
        next += (tensor->bytes + page - 1) / page * page;
    }
    return NULL;
}

/* ---- Checksums ---- */

enum { PAIRS = 4, ROUND = 2 * PAIRS }; /* words in each round of the main loop */

#if defined(__GNUC__) && defined(__x86_64__)
#include <cpuid.h>
#define ALSO_FOR_AVX2 /* the same loop, in wider registers */
__attribute__((always_inline))
#endif
/* Computes pt_checksum with no multiplication in the main loop, as Fletcher's checksum does. After R rounds, the
 * sum of the running sums includes the word of round r exactly R - r times, so subtracting it from R times the
 * plain sum weights each word by r. Two words are added at once, as one 64-bit number. The high words are also
 * summed separately, so that the low words' sum can be recovered. */
static inline uint32_t weighted_sum(const void *words, size_t size) {
    const uint8_t *bytes = words;
    const uint64_t rounds = size / (4 * ROUND);
    uint64_t both[PAIRS] = {0}, high[PAIRS] = {0}, both_sums[PAIRS] = {0}, high_sums[PAIRS] = {0};
    for (uint64_t r = 0; r < rounds; r++) {
#pragma GCC unroll 2
        for (size_t k = 0; k < PAIRS; k++) {
            uint64_t pair;
            memcpy(&pair, bytes + 8 * (PAIRS * r + k), sizeof pair);
            both_sums[k] += both[k] += pair;
            high_sums[k] += high[k] += pair >> 32;
        }
    }
    uint64_t sum = 0;
    for (size_t k = 0; k < PAIRS; k++) {
        const uint64_t low = both[k] - (high[k] << 32), low_sums = both_sums[k] - (high_sums[k] << 32);
        const uint64_t by_round = rounds * (low + high[k]) - (low_sums + high_sums[k]);
        sum += 2 * ROUND * by_round + (4 * k + 1) * low + (4 * k + 3) * high[k];
    }
    for (uint64_t i = rounds * ROUND; i < size / 4; i++) {
        uint32_t word;
        memcpy(&word, bytes + 4 * i, sizeof word);
        sum += word * (2 * i + 1);
    }
    return (uint32_t)(sum % (UINT32_MAX - 4));
}

#ifdef ALSO_FOR_AVX2
__attribute__((target("avx2"))) static uint32_t weighted_sum_avx2(const void *words, size_t size) {
    return weighted_sum(words, size);
}

/* __builtin_cpu_supports needs a runtime library that not every compiler links into a shared one. */
static bool has_avx2(void) {
    enum { SYSTEM_SAVES_VECTORS = 6 };
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE)) return false;
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if ((a & SYSTEM_SAVES_VECTORS) != SYSTEM_SAVES_VECTORS) return false;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && b & bit_AVX2;
}
#endif

uint32_t pt_checksum(const void *words, size_t size) {
#ifdef ALSO_FOR_AVX2
    static _Atomic int avx2 = -1; /* The question is slow in a virtual machine. */
    if (avx2 < 0) avx2 = has_avx2();
    if (avx2) return weighted_sum_avx2(words, size);
#endif
    return weighted_sum(words, size);
}

/* ---- Trellis rows ----
 *
 *     | scale: 13 bits, first state: 3 | path: 1 bit per value | choice: 1 or 2 more bit planes |
 *
 *     subset = path[i - 2] + 2 * (path[i] ^ path[i - 1] ^ path[i - 3])
 *     value  = scale * LEVELS[subset + 4 * choice]
 *
 * No value depends on the decoding of the previous one, so 32 are decoded at once with bitwise operations.
 */

enum { HEAD_BYTES = 2, STATE_BITS = 3, WORD = 32 };

static const float LEVELS2[16] = {-127, -73, -41, -13, 13, 41, 73, 127};
static const float LEVELS3[16] = {-127, -92, -69, -53, -39, -27, -16, -6, 6, 16, 27, 39, 53, 69, 92, 127};

/* Swaps the bits of `mask` in `*b` with those `distance` above them in `*a`. */
static inline void swap_bits(uint32_t *a, uint32_t *b, unsigned distance, uint32_t mask) {
    const uint32_t differing = ((*a >> distance) ^ *b) & mask;
    *b ^= differing, *a ^= differing << distance;
}

/* `planes` are the path and the choices of 32 values. Returns the state after them. */
static inline uint32_t decode_word(const uint32_t planes[3], uint32_t state, const float *levels, float *out) {
    const uint64_t path = state | (uint64_t)planes[0] << STATE_BITS;
    uint32_t codes[4] = {(uint32_t)(path >> 1), (uint32_t)(path ^ (path >> 2) ^ (path >> 3)), planes[1], planes[2]};
    /* Transpose the four bit planes, so that codes[k] holds the 4-bit codes of values k, k + 4, k + 8 and so on. */
    swap_bits(&codes[0], &codes[1], 1, 0x55555555), swap_bits(&codes[2], &codes[3], 1, 0x55555555);
    swap_bits(&codes[0], &codes[2], 2, 0x33333333), swap_bits(&codes[1], &codes[3], 2, 0x33333333);
#pragma GCC unroll 32
    for (unsigned i = 0; i < WORD; i++) out[i] = levels[(codes[i % 4] >> (i / 4 * 4)) & 15];
    return (uint32_t)(path >> WORD);
}

static inline void decode(const uint8_t *row, size_t bits, const float *unscaled, float *out, size_t width) {
    /* The scale is a float32 without its sign bit and its low 18 bits. */
    const uint32_t head = row[0] | (uint32_t)row[1] << 8, scale_bits = head >> STATE_BITS << 18;
    const size_t plane = (width + 7) / 8;
    float scale, levels[16], last[WORD];
    memcpy(&scale, &scale_bits, sizeof scale);
    for (size_t i = 0; i < 16; i++) levels[i] = scale * unscaled[i];

    uint32_t state = head & 7, planes[3] = {0};
    size_t i = 0;
    for (; i + WORD <= width; i += WORD) {
        for (size_t k = 0; k < bits; k++) memcpy(&planes[k], row + HEAD_BYTES + k * plane + i / 8, 4);
        state = decode_word(planes, state, levels, out + i);
    }
    if (i == width) return;
    for (size_t k = 0; k < bits; k++) memcpy(&planes[k], row + HEAD_BYTES + k * plane + i / 8, plane - i / 8);
    decode_word(planes, state, levels, last);
    memcpy(out + i, last, (width - i) * sizeof *out);
}

void pt_decode_trellis2(const void *row, float *out, int64_t width) { decode(row, 2, LEVELS2, out, (size_t)width); }
void pt_decode_trellis3(const void *row, float *out, int64_t width) { decode(row, 3, LEVELS3, out, (size_t)width); }

uint32_t pt_trellis_row_bytes(uint32_t bits, uint32_t width) { return HEAD_BYTES + bits * ((width + 7) / 8); }
