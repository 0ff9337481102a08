#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64

#include "reads.h"

#include <errno.h>
#include <linux/aio_abi.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "system.h"

enum { POOL_THREADS = 16 };

struct rd_reader {
    rd_finished finished;
    void *owner;

    /* io_submit rather than io_uring, which containers forbid. */
    aio_context_t context;
    int fallback;
    pthread_t collector;
    atomic_bool polling;

    /* With asynchronous reads the pool has one thread, for those that the kernel turns down. */
    pthread_mutex_t lock;
    pthread_cond_t queued;
    rd_request *first, *last;
    bool closing;
    pthread_t pool[POOL_THREADS];
    int pool_size;
};

static int read_now(const rd_request *r) {
    for (size_t got = 0; got < r->least;) {
        if (got % RD_ALIGNMENT) return RD_CUT_OFF;
        const ssize_t done = pread(r->fd, r->into + got, r->size - got, (off_t)(r->offset + got));
        if (done < 0 && errno != EINTR) return errno;
        if (done == 0) return RD_CUT_OFF;
        if (done > 0) got += (size_t)done;
    }
    return 0;
}

static void *serve_queue(void *reader) {
    rd_reader *rd = reader;
    for (;;) {
        pthread_mutex_lock(&rd->lock);
        while (!rd->first && !rd->closing) pthread_cond_wait(&rd->queued, &rd->lock);
        rd_request *r = rd->first;
        if (r) rd->first = r->next;
        pthread_mutex_unlock(&rd->lock);
        if (!r) return NULL;
        rd->finished(rd->owner, r, read_now(r));
    }
}

static void enqueue(rd_reader *rd, rd_request *r) {
    pthread_mutex_lock(&rd->lock);
    r->next = NULL;
    if (rd->first) rd->last->next = r;
    else rd->first = r;
    rd->last = r;
    pthread_cond_signal(&rd->queued);
    pthread_mutex_unlock(&rd->lock);
}

/* A read that fell short is made again in the plain way, which completes it or tells why not. */
static bool collect(rd_reader *rd, const struct timespec *patience) {
    struct io_event events[RD_DEPTH];
    const long count = syscall(SYS_io_getevents, rd->context, 1L, (long)RD_DEPTH, events, patience);
    if (count < 0) return errno == EINTR;
    for (long i = 0; i < count; i++) {
        rd_request *r = (rd_request *)(uintptr_t)events[i].data;
        atomic_exchange(&r->started, false);
        if (events[i].res >= (int64_t)r->least) rd->finished(rd->owner, r, 0);
        else enqueue(rd, r);
    }
    return true;
}

static void *collect_until_closed(void *reader) {
    while (collect(reader, NULL)) continue;
    return NULL;
}

void rd_poll(rd_reader *rd) {
    if (rd->fallback || atomic_exchange(&rd->polling, true)) return;
    collect(rd, &(struct timespec){0});
    rd->polling = false;
}

void rd_start(rd_reader *rd, rd_request *const *requests, size_t count) {
    struct iocb blocks[RD_DEPTH], *pointers[RD_DEPTH];
    for (size_t i = 0; i < count; i++) {
        rd_request *r = requests[i];
        blocks[i] = (struct iocb){
            .aio_data = (uintptr_t)r, .aio_lio_opcode = IOCB_CMD_PREAD, .aio_fildes = (uint32_t)r->fd,
            .aio_buf = (uintptr_t)r->into, .aio_nbytes = r->size, .aio_offset = (int64_t)r->offset};
        pointers[i] = &blocks[i];
        r->started = true; /* orders these writes before the collector's reads, in C's own terms */
    }
    const long taken = rd->fallback || !count ? 0 : syscall(SYS_io_submit, rd->context, (long)count, pointers);
    for (size_t i = taken < 0 ? 0 : (size_t)taken; i < count; i++) enqueue(rd, requests[i]);
}

static int go_asynchronous(rd_reader *rd) {
    if (syscall(SYS_io_setup, (long)RD_DEPTH, &rd->context)) return errno;
    const int error = start_thread(&rd->collector, collect_until_closed, rd);
    if (error) syscall(SYS_io_destroy, rd->context);
    return error;
}

rd_reader *rd_open(rd_finished finished, void *owner) {
    rd_reader *rd = calloc(1, sizeof *rd);
    if (!rd) return NULL;
    rd->finished = finished, rd->owner = owner;
    pthread_mutex_init(&rd->lock, NULL);
    pthread_cond_init(&rd->queued, NULL);
    rd->fallback = go_asynchronous(rd);
    const int wanted = rd->fallback ? POOL_THREADS : 1;
    while (rd->pool_size < wanted && !start_thread(&rd->pool[rd->pool_size], serve_queue, rd))
        rd->pool_size++;
    if (rd->pool_size) return rd;
    rd_close(rd);
    return NULL;
}

int rd_fallback(const rd_reader *rd) { return rd->fallback; }

void rd_close(rd_reader *rd) {
    if (!rd->fallback) {
        syscall(SYS_io_destroy, rd->context);
        pthread_join(rd->collector, NULL);
    }
    pthread_mutex_lock(&rd->lock);
    rd->closing = true;
    pthread_cond_broadcast(&rd->queued);
    pthread_mutex_unlock(&rd->lock);
    for (int i = 0; i < rd->pool_size; i++) pthread_join(rd->pool[i], NULL);
    pthread_cond_destroy(&rd->queued);
    pthread_mutex_destroy(&rd->lock);
    free(rd);
}
