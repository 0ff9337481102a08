#include "survey.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "entry.h"
#include "experts/weights.h"
#include "messages.h"
#include "system.h"

/* The uses of memory. All but the last are of RAM, which an integrated GPU's buffers take too. */
typedef enum { MAPPED_EXPERTS, WEIGHTS, CONTEXT, COMPUTE, ON_GPU, N_USES } use;

/* A scheduler or a buffer that is alive. */
typedef struct owner {
    struct owner *next;
    scheduler *scheduler;
    buffer *buffer;
    bool is_mapped;          /* The buffer is a mapped file, of which only the tensors count. */
    uint64_t experts, dense; /* the bytes of those tensors */
    int graphs;              /* that the scheduler was asked to compute */
} owner;

static int report = -1;
static owner *owners;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool is_allocating; /* A buffer of tensors may be made of other buffers. */

static bool is_wanted;

__attribute__((constructor)) static void read_variable(void) { is_wanted = getenv("GGUFKIT_SURVEY") != NULL; }

bool is_survey(void) { return is_wanted; }

/* A ggml that lacks a function gets no report, and so `exec` asks it nothing more. */
static void open_report(void) {
    if (missing_function(FEATURE_ROUTING) || missing_function(FEATURE_CACHE) || missing_function(FEATURE_SURVEY)) return;
    char *path = sys_path_in("GGUFKIT_SURVEY");
    report = path ? sys_create_private(path) : -1;
    free(path);
}

static void write_line(const char *line) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_report);
    if (report >= 0 && !sys_append(report, line, strlen(line))) die("the survey cannot be written");
}

/* ---- What is alive ---- */

/* Returns the entry of a scheduler or of a buffer, and adds one if there is none. */
static owner *owner_of(scheduler *s, buffer *b) {
    pthread_mutex_lock(&lock);
    owner *o = owners;
    while (o && (o->scheduler != s || o->buffer != b)) o = o->next;
    if (!o) {
        o = check_alloc(malloc(sizeof *o));
        *o = (owner){.next = owners, .scheduler = s, .buffer = b};
        owners = o;
    }
    pthread_mutex_unlock(&lock);
    return o;
}

static void forget(scheduler *s, buffer *b) {
    if (!is_survey()) return;
    owner *o = owner_of(s, b);
    *o = (owner){.next = o->next};
}

void note_scheduler(scheduler *s) {
    if (is_survey()) owner_of(s, NULL);
}

WRAPPER void ggml_backend_sched_free(scheduler *s) {
    forget(s, NULL);
    host()->ggml_backend_sched_free(s);
}

WRAPPER buffer *ggml_backend_buft_alloc_buffer(buffer_type *type, size_t size) {
    buffer *b = host()->ggml_backend_buft_alloc_buffer(type, size);
    if (is_survey() && !is_allocating) owner_of(NULL, b);
    return b;
}

WRAPPER buffer *ggml_backend_alloc_ctx_tensors_from_buft(ggml *context, buffer_type *type) {
    is_allocating = true;
    buffer *b = host()->ggml_backend_alloc_ctx_tensors_from_buft(context, type);
    is_allocating = false;
    if (is_survey()) owner_of(NULL, b);
    return b;
}

WRAPPER void ggml_backend_buffer_free(buffer *b) {
    forget(NULL, b);
    host()->ggml_backend_buffer_free(b);
}

/* The n-gram table is left out, since a token reads only a few of its rows. */
WRAPPER int ggml_backend_tensor_alloc(buffer *b, tensor *t, void *address) {
    if (is_survey() && !strcmp(host()->ggml_backend_buffer_name(b), MAPPED_BUFFER)) {
        owner *o = owner_of(NULL, b);
        o->is_mapped = true;
        if (holds_experts(t)) o->experts += host()->ggml_nbytes(t);
        else if (strcmp(host()->ggml_get_name(t), TABLE_NAME)) o->dense += host()->ggml_nbytes(t);
    }
    return host()->ggml_backend_tensor_alloc(b, t, address);
}

/* ---- Findings ---- */

static use use_in(buffer_type *type, use in_ram) {
    device *d = host()->ggml_backend_buft_get_device(type);
    if (!d || host()->ggml_backend_buft_is_host(type)) return in_ram;
    const int kind = host()->ggml_backend_dev_type(d);
    return kind == GGML_GPU_DEVICE || kind == GGML_META_DEVICE ? ON_GPU : in_ram;
}

static void add_buffer(const owner *o, uint64_t bytes[N_USES]) {
    bytes[MAPPED_EXPERTS] += o->experts, bytes[WEIGHTS] += o->dense;
    const int usage = host()->ggml_backend_buffer_get_usage(o->buffer);
    if (o->is_mapped || usage == GGML_COMPUTE_BUFFER) return; /* Its scheduler answers for the second kind. */
    const use in_ram = usage == GGML_WEIGHTS_BUFFER ? WEIGHTS : CONTEXT;
    bytes[use_in(host()->ggml_backend_buffer_get_type(o->buffer), in_ram)] +=
        host()->ggml_backend_buffer_get_size(o->buffer);
}

static void add_scheduler(scheduler *s, uint64_t bytes[N_USES]) {
    for (int i = 0; i < host()->ggml_backend_sched_get_n_backends(s); i++) {
        backend *each = host()->ggml_backend_sched_get_backend(s, i);
        bytes[use_in(host()->ggml_backend_sched_get_buffer_type(s, each), COMPUTE)] +=
            host()->ggml_backend_sched_get_buffer_size(s, each);
    }
}

static void report_memory(void) {
    uint64_t bytes[N_USES] = {0};
    pthread_mutex_lock(&lock);
    for (const owner *o = owners; o; o = o->next) {
        if (o->buffer) add_buffer(o, bytes);
        if (o->scheduler) add_scheduler(o->scheduler, bytes);
    }
    pthread_mutex_unlock(&lock);
    char line[256] = "memory";
    for (use u = 0; u < N_USES; u++)
        snprintf(line + strlen(line), sizeof line - strlen(line), " %llu", (unsigned long long)bytes[u]);
    write_line(strcat(line, "\n"));
}

/* A program asks this of each device that it lists or chooses from. */
WRAPPER int ggml_backend_dev_type(device *d) {
    const int type = host()->ggml_backend_dev_type(d);
    if (!is_survey()) return type;
    char line[256];
    snprintf(line, sizeof line, "device %d %.200s\n", type, host()->ggml_backend_dev_name(d));
    write_line(line);
    return type;
}

/* ---- What a survey leaves undone ---- */

WRAPPER void ggml_backend_buffer_clear(buffer *b, uint8_t value) {
    if (!is_survey()) host()->ggml_backend_buffer_clear(b, value);
}

WRAPPER void ggml_backend_tensor_set(tensor *t, const void *data, size_t offset, size_t size) {
    if (!is_survey()) host()->ggml_backend_tensor_set(t, data, offset, size);
}

/* A context's first graph is its warm-up, after which a server still loads its draft model and projector. The
 * process ends at a second graph, so that no result of a graph that was not computed is ever used. */
WRAPPER int ggml_backend_sched_graph_compute_async(scheduler *s, graph *g) {
    if (!is_survey()) return host()->ggml_backend_sched_graph_compute_async(s, g);
    report_memory();
    if (owner_of(s, NULL)->graphs++) sys_exit(0);
    return 0;
}
