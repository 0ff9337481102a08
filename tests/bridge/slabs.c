/* Drives the cache of experts by itself, and checks every byte that it serves.
 *
 *   slabs FILE BUDGET SCENE [THREADS]
 *
 * The byte at offset i of FILE is pattern(i); with SCENE "write" this program makes it so. It prints
 * a line of figures, or the cache's error and exits with 3. Wrong data exits with 4.
 */
#define _GNU_SOURCE

#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "experts/governor.h"
#include "system.h"

enum { LAYERS = 12, PER_LAYER = 3, MATRICES = LAYERS * PER_LAYER, EXPERTS = 64, USED = 4, HOT = 12 };
static const size_t SLAB_BYTES[PER_LAYER] = {9001, 9001, 16384}; /* at every alignment */

static ec_matrix matrices[MATRICES];
static ec_cache *cache;
static const ec_stats *stats;
static uint64_t budget, file_size = 96;
static _Atomic uint64_t most_held;
static atomic_int shrinks;

static uint8_t pattern(uint64_t offset) { return (uint8_t)(offset * 0x9E3779B97F4A7C15 >> 56); }
static uint32_t next_random(unsigned *seed) { return (*seed = *seed * 1103515245 + 12345) >> 16; }
static ec_layer layer_at(uint32_t i) { return (ec_layer){i * PER_LAYER, PER_LAYER}; }

static void use(uint32_t matrix, uint32_t expert) {
    const ec_matrix *m = &matrices[matrix];
    uint64_t waiting = 0;
    ec_error error;
    const uint8_t *data = ec_acquire(cache, matrix, expert, &waiting, &error);
    if (!data) {
        fprintf(stderr, "%s\n", error.text);
        _Exit(3);
    }
    for (size_t i = 0; i < m->slab_bytes; i += i < 40 || i > m->slab_bytes - 140 ? 1 : 97)
        if (data[i] != pattern(m->offset + expert * m->slab_bytes + i)) _Exit(4);
    if (stats->held > most_held) most_held = stats->held;
    ec_release(cache, matrix, expert, true);
}

/* `count` neighbours among the first `among` experts of each layer. It gives up at `last`. */
static void step(unsigned *seed, uint32_t count, uint32_t among, uint32_t picks, uint32_t last) {
    for (uint32_t l = 0; l < LAYERS; l++) {
        ec_use uses[EXPERTS];
        const uint32_t first = next_random(seed);
        for (uint32_t i = 0; i < count; i++) uses[i] = (ec_use){(first + i) % among, picks};
        ec_expect(cache, layer_at(l), uses, count);
        if (picks > 1 && l + 1 < LAYERS) ec_prefetch(cache, layer_at(l + 1), count);
        if (l == last) return;
        for (uint32_t m = 0; m < PER_LAYER; m++)
            for (uint32_t i = 0; i < count; i++) use(l * PER_LAYER + m, uses[i].expert);
    }
}

static void decode(unsigned *seed, int tokens, uint32_t among) {
    while (tokens--) step(seed, USED, among, 1, LAYERS);
}

/* Decodes with guesses for each next layer, of which so many in a hundred are right. Those of the lowest grade never
 * are. With `pause_us`, the drive has time to read them. Returns the number of rounds of guesses that were wanted. */
static int decode_guessing(unsigned *seed, int tokens, uint32_t right, unsigned pause_us) {
    int rounds = 0;
    for (uint32_t l = 0, first = 0; tokens; l = (l + 1) % LAYERS, tokens -= !l) {
        ec_use uses[USED];
        for (uint32_t i = 0; i < USED; i++) uses[i] = (ec_use){(first + i) % EXPERTS, 1};
        ec_expect(cache, layer_at(l), uses, USED);
        first = next_random(seed);
        if (l + 1 < LAYERS && ec_wants_guesses(cache)) {
            const uint32_t guessed = next_random(seed) % 100 < right ? first : first + USED;
            ec_guess guesses[2 * USED];
            for (uint32_t i = 0; i < USED; i++) {
                guesses[i] = (ec_guess){(first + 2 * USED + i) % EXPERTS, 0};
                guesses[USED + i] = (ec_guess){(guessed + i) % EXPERTS, EC_GRADES - 1};
            }
            ec_offer_guesses(cache, layer_at(l + 1), guesses, 2 * USED, 0);
            rounds++;
        }
        for (uint32_t m = 0; m < PER_LAYER; m++)
            for (uint32_t i = 0; i < USED; i++) use(l * PER_LAYER + m, uses[i].expert);
        if (pause_us) usleep(pause_us);
    }
    return rounds;
}

static void *mixed_traffic(void *number) {
    unsigned seed = (unsigned)(uintptr_t)number;
    for (int round = 0; round < 6; round++) {
        decode(&seed, 2, EXPERTS);
        decode_guessing(&seed, 3, 80, 0);
        step(&seed, round % 3 ? 20 : EXPERTS, EXPERTS, 8, round % 2 ? LAYERS : next_random(&seed) % LAYERS);
        if (!number) ec_resize(cache, round % 2 ? budget : budget / 3);
    }
    return NULL;
}

static void warm(void) {
    static ec_expert order[LAYERS * EXPERTS];
    for (uint32_t i = 0; i < LAYERS * EXPERTS; i++) order[i] = (ec_expert){layer_at(i % LAYERS), i / LAYERS};
    ec_warm(cache, order, LAYERS * EXPERTS);
}

static void note_shrunk(uint64_t from, uint64_t to) { shrinks += to < from; }

static void set_memory(uint64_t available, uint64_t mapped) {
    FILE *file = fopen("proc/new", "w");
    fprintf(file, "MemAvailable: %" PRIu64 " kB\nMapped: %" PRIu64 " kB\n", available >> 10, mapped >> 10);
    fclose(file);
    rename("proc/new", "proc/meminfo");
}

/* Decodes until what the cache holds lies within a range, with so much memory said to be free. */
static uint64_t settle(unsigned *seed, uint64_t available, uint64_t least, uint64_t most) {
    set_memory(available, 0);
    for (int i = 0; i < 2000 && (stats->held < least || stats->held > most); i++) decode(seed, 1, EXPERTS), usleep(5000);
    return stats->held;
}

/* Other programs map all the available memory while the cache is busy, and more once it is idle. Returns what the
 * cache held while it was busy. */
static uint64_t busy_then_idle(unsigned *seed) {
    set_memory(1 << 30, 0);
    governor *g = start_governor(cache, (governor_terms){".", budget, 0, NULL, true});
    set_memory(1 << 30, 1 << 30);
    for (const uint64_t began = sys_clock_ns(); sys_clock_ns() - began < 2500000000;) decode(seed, 1, EXPERTS);
    const uint64_t busy = stats->held;
    for (uint64_t i = 2; i < 100 && stats->held > budget / 10; i++) usleep(300000), set_memory(1 << 30, i << 30);
    stop_governor(g);
    return busy;
}

static void play(const char *scene, const char *path, uintptr_t threads) {
    unsigned seed = 1;
    if (!strcmp(scene, "mixed")) {
        pthread_t others[16];
        warm();
        for (uintptr_t i = 0; i < threads; i++) pthread_create(&others[i], NULL, mixed_traffic, (void *)i);
        for (uintptr_t i = 0; i < threads; i++) pthread_join(others[i], NULL);
    } else if (!strcmp(scene, "prompts")) { /* what is missed when decoding resumes after them */
        decode(&seed, 60, HOT);
        for (int i = 0; i < 4; i++) step(&seed, EXPERTS, EXPERTS, 32, LAYERS);
        const uint64_t before = stats->missed;
        decode(&seed, 20, HOT);
        printf("resumed=%" PRIu64 " ", stats->missed - before);
    } else if (!strcmp(scene, "right")) {
        decode_guessing(&seed, 20, 100, 100);
    } else if (!strcmp(scene, "wrong")) {
        printf("rounds=%d ", decode_guessing(&seed, 100, 0, 100));
    } else if (!strcmp(scene, "yielding")) {
        printf("busy=%" PRIu64, busy_then_idle(&seed));
        printf(" idle=%" PRIu64 " ", stats->held);
    } else if (!strcmp(scene, "warm")) {
        warm();
        for (int i = 0; i < 2000 && stats->held < budget / 100 * 99; i++) usleep(5000);
        decode(&seed, 20, HOT);
    } else if (!strcmp(scene, "governed")) {
        governor *g = start_governor(cache, (governor_terms){".", budget, 0, note_shrunk, false});
        printf("roomy=%" PRIu64, settle(&seed, 1 << 30, budget / 10 * 9, budget));
        printf(" short=%" PRIu64, settle(&seed, 0, 0, budget / 10));
        printf(" again=%" PRIu64, settle(&seed, 1 << 30, budget / 10 * 9, budget));
        stop_governor(g);
        printf(" shrinks=%d available=%" PRIu64 " ", shrinks, sys_available_memory("container"));
    } else if (!strcmp(scene, "spared")) { /* The system's own figure counts, less what must be left to others. */
        governor *g = start_governor(cache, (governor_terms){"", budget, 0, note_shrunk, false});
        decode(&seed, 40, EXPERTS);
        printf("roomy=%" PRIu64 " available=%" PRIu64, stats->held, sys_available_memory(""));
        stop_governor(g);
        g = start_governor(cache, (governor_terms){"", budget, 2 * sys_available_memory(""), note_shrunk, false});
        decode(&seed, 1, EXPERTS);
        printf(" short=%" PRIu64 " ", stats->held);
        stop_governor(g);
    } else if (!strcmp(scene, "cut")) {
        if (ftruncate(open(path, O_WRONLY), (off_t)file_size - 1)) exit(1);
        use(MATRICES - 1, EXPERTS - 1);
    } else if (!strcmp(scene, "unreadable")) {
        dup2(open(path, O_WRONLY), matrices[0].fd);
        use(0, 0);
    } else {
        use(MATRICES - 1, EXPERTS - 1); /* it ends within a block */
    }
}

int main(int argc, char **argv) {
    for (int i = 0; i < MATRICES; i++) {
        matrices[i] = (ec_matrix){argv[1], -1, file_size, SLAB_BYTES[i % PER_LAYER], EXPERTS};
        file_size += EXPERTS * matrices[i].slab_bytes;
    }
    if (!strcmp(argv[3], "write")) {
        FILE *file = fopen(argv[1], "wb");
        for (uint64_t i = 0; i < file_size; i++) putc(pattern(i), file);
        fclose(file);
    }
    const int fd = sys_open_direct(argv[1]);
    if (fd < 0) return perror(argv[1]), 1;
    for (int i = 0; i < MATRICES; i++) matrices[i].fd = fd;
    const uint64_t whole = ec_whole_size(matrices, MATRICES);
    if (!(cache = ec_open(matrices, MATRICES, budget = (uint64_t)(atof(argv[2]) * (double)whole)))) return 1;
    stats = ec_statistics(cache);
    play(argv[3], argv[1], argc > 4 ? (uintptr_t)atoi(argv[4]) : 1);
    printf("foreseen=%" PRIu64 " wasted=%" PRIu64 " ", stats->foreseen, stats->wasted);
    printf("budget=%" PRIu64 " held=%" PRIu64 " wanted=%" PRIu64 " missed=%" PRIu64 " warmed=%" PRIu64 " fallback=%d\n",
           budget, most_held, stats->wanted, stats->missed, stats->warmed, ec_fallback(cache));
    ec_close(cache);
    return 0;
}
