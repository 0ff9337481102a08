#define _GNU_SOURCE

#include "traffic.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

struct traffic {
    const trunk *trunk;
    pid_t owner; /* a forked child must not report its parent's figures */
    char model[NAME_MAX + 1];
    pthread_mutex_t lock;

    bool reporting;
    pt_stats stats;
    meter spent;

    char *record_path; /* NULL when not recording */
    int record_fd;
};

traffic *watch_traffic(const trunk *t, const char *model_path) {
    const char *stats = getenv("GGUFKIT_STATS"), *record = getenv("GGUFKIT_RECORD");
    const bool reporting = stats && *stats && strcmp(stats, "0"), recording = record && *record;
    if (!reporting && !recording) return NULL;
    traffic *w = calloc(1, sizeof *w);
    if (!w || (recording && !(w->record_path = strdup(record)))) stop("out of memory");
    w->trunk = t, w->owner = getpid(), w->reporting = reporting, w->record_fd = -1;
    pthread_mutex_init(&w->lock, NULL);
    const char *slash = strrchr(model_path, '/');
    snprintf(w->model, sizeof w->model, "%s", slash ? slash + 1 : model_path);
    return w;
}

static uint64_t clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static uint64_t storage_bytes(void) {
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return (uint64_t)usage.ru_inblock * 512;
}

meter start_meter(void) {
    const uint64_t bytes = storage_bytes(); /* a system call, so it stays outside the timing */
    return (meter){clock_ns(), bytes};
}

/* ---- Recording:  "GKRECORD" | u32 version | u32 bands | binding | ngram records ---- */

static bool append(const traffic *w, const void *data, size_t size) {
    for (const char *rest = data; size;) {
        const ssize_t done = write(w->record_fd, rest, size);
        if (done < 0 && errno != EINTR) return false;
        if (done > 0) rest += done, size -= (size_t)done;
    }
    return true;
}

/* No file is ever overwritten: a second process or model gets FILE.1, then FILE.2, and so on. */
static bool begin_recording(traffic *w) {
    char path[PATH_MAX];
    for (int n = 0; w->record_fd < 0; n++) {
        if (n) snprintf(path, sizeof path, "%s.%d", w->record_path, n);
        else snprintf(path, sizeof path, "%s", w->record_path);
        w->record_fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        if (w->record_fd < 0 && errno != EEXIST) return false;
    }
    fprintf(stderr, "ggufkit bridge: recording the n-grams of %s in %s\n", w->model, path);
    const uint32_t numbers[] = {1, w->trunk->n_heads / w->trunk->heads};
    return append(w, "GKRECORD", 8) && append(w, numbers, sizeof numbers) &&
           append(w, w->trunk->binding, BINDING_CHARS);
}

/* Unbuffered, so that a killed server loses nothing. A failure must not stop the model. */
static void record(traffic *w, const ngram *ngrams, size_t count) {
    if ((w->record_fd >= 0 || begin_recording(w)) && append(w, ngrams, count * sizeof *ngrams))
        return;
    fprintf(stderr, "ggufkit bridge: warning: recording to %s has stopped: %s\n", w->record_path,
            strerror(errno));
    free(w->record_path);
    w->record_path = NULL;
}

void note_gather(traffic *w, meter started, const pt_stats *stats, const ngram *ngrams, size_t count) {
    const uint64_t ended = clock_ns();
    pthread_mutex_lock(&w->lock);
    w->spent.ns += ended - started.ns;
    w->spent.storage_bytes += storage_bytes() - started.storage_bytes;
    w->stats.rows += stats->rows;
    w->stats.hot_rows += stats->hot_rows;
    w->stats.pages += stats->pages;
    w->stats.waiting_ns += stats->waiting_ns;
    if (w->record_path) record(w, ngrams, count);
    pthread_mutex_unlock(&w->lock);
}

/* ---- Reporting ---- */

/* It takes no lock, not even stdio's, because it may run in a signal handler. */
static void report(const traffic *w) {
    const pt_info info = pt_describe(w->trunk->table);
    const double rows = (double)w->stats.rows, tokens = rows / w->trunk->n_heads;
    char text[1024];
    const int length = snprintf(
        text, sizeof text,
        "\nggufkit bridge: %s, process %d, hot file of %.1f MiB (%s)\n"
        "  tokens            %.0f\n"
        "  rows served       %.0f\n"
        "  hot hits          %.1f %%\n"
        "  page reads        %.2f per token\n"
        "  from storage      %.0f bytes per token\n"
        "  waiting           %.1f us per token\n"
        "  in the bridge     %.1f us per token\n",
        w->model, (int)w->owner, (double)info.hot_bytes / (1 << 20),
        info.locked ? "locked" : "not locked: see ulimit -l", tokens, rows,
        100 * (double)w->stats.hot_rows / rows, (double)w->stats.pages / tokens,
        (double)w->spent.storage_bytes / tokens, (double)w->stats.waiting_ns / 1e3 / tokens,
        (double)w->spent.ns / 1e3 / tokens);
    if (write(STDERR_FILENO, text, (size_t)length) < 0) return;
}

void report_traffic(void) {
    static atomic_flag reported = ATOMIC_FLAG_INIT;
    for (const trunk *t = all_trunks(); t; t = t->next)
        if (t->traffic && t->traffic->owner != getpid()) return;
    if (atomic_flag_test_and_set(&reported)) return;
    for (const trunk *t = all_trunks(); t; t = t->next)
        if (t->traffic && t->traffic->reporting && t->traffic->stats.rows) report(t->traffic);
}
