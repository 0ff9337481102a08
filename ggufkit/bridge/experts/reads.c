#include "reads.h"

#include <errno.h>
#include <stdlib.h>

enum { POOL_THREADS = 16 };

struct rd_reader {
    rd_finished finished;
    void *owner;

    sys_queue queue;
    int fallback; /* 0, or the errno that prevented asynchronous I/O */
    pthread_t collector;
    atomic_bool polling;

    /* With asynchronous I/O the pool has one thread, for reads that the kernel rejects or leaves incomplete. */
    pthread_mutex_t lock;
    pthread_cond_t queued;
    rd_request *first, *last;
    bool closing;
    pthread_t pool[POOL_THREADS];
    int pool_size;
};

static void *serve_queue(void *reader) {
    rd_reader *rd = reader;
    for (;;) {
        pthread_mutex_lock(&rd->lock);
        while (!rd->first && !rd->closing) pthread_cond_wait(&rd->queued, &rd->lock);
        rd_request *r = rd->first;
        if (r) rd->first = r->next;
        pthread_mutex_unlock(&rd->lock);
        if (!r) return NULL;
        rd->finished(rd->owner, &r, 1, sys_read_direct(&r->read));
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

/* Handles finished reads, and returns false once the queue is closed. An incomplete read is retried as a
 * blocking one, which either completes it or gives the error. */
static bool collect(rd_reader *rd, bool wait) {
    sys_request *ended[SYS_QUEUE_DEPTH];
    const int count = sys_collect_reads(rd->queue, wait, ended);
    rd_request *complete[SYS_QUEUE_DEPTH];
    size_t n_complete = 0;
    for (int i = 0; i < count; i++) {
        rd_request *r = (rd_request *)ended[i];
        if (r->read.complete) complete[n_complete++] = r;
        else enqueue(rd, r);
    }
    if (n_complete) rd->finished(rd->owner, complete, n_complete, 0);
    return count >= 0;
}

static void *collect_until_closed(void *reader) {
    while (collect(reader, true)) continue;
    return NULL;
}

void rd_poll(rd_reader *rd) {
    if (rd->fallback || atomic_exchange(&rd->polling, true)) return;
    collect(rd, false);
    rd->polling = false;
}

void rd_start(rd_reader *rd, rd_request *const *requests, size_t count) {
    sys_request *reads[SYS_QUEUE_DEPTH];
    for (size_t i = 0; i < count; i++) reads[i] = &requests[i]->read;
    const size_t accepted = rd->fallback || !count ? 0 : sys_submit_reads(rd->queue, reads, count);
    for (size_t i = accepted; i < count; i++) enqueue(rd, requests[i]);
}

static int go_asynchronous(rd_reader *rd) {
    if (!sys_open_queue(&rd->queue)) return errno;
    const int error = sys_start_thread(&rd->collector, collect_until_closed, rd);
    if (error) sys_close_queue(rd->queue);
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
    while (rd->pool_size < wanted && !sys_start_thread(&rd->pool[rd->pool_size], serve_queue, rd))
        rd->pool_size++;
    if (rd->pool_size) return rd;
    rd_close(rd);
    return NULL;
}

int rd_fallback(const rd_reader *rd) { return rd->fallback; }

void rd_close(rd_reader *rd) {
    if (!rd->fallback) {
        sys_close_queue(rd->queue);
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
