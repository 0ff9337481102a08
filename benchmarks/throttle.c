/* A read-only FUSE view of a folder, as slow as a network drive or a SATA one:
 *
 *   throttle FOLDER MOUNT LATENCY_US DEPTH MB_S
 *
 * Every read takes LATENCY_US, and at most DEPTH are served at a time. Unless MB_S is 0, their bytes then cross a
 * link of that bandwidth, one read after another.
 */
#define _GNU_SOURCE
#define FUSE_USE_VERSION 312
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

static int folder;
static long latency_ns, mb_s;
static _Atomic long link_free_ns;
static sem_t queue;

static void *start(struct fuse_conn_info *connection, struct fuse_config *config) {
    connection->max_background = connection->congestion_threshold = 4096; /* we do the queueing */
    config->kernel_cache = 1;
    return NULL;
}

static int describe(const char *path, struct stat *status, struct fuse_file_info *file) {
    return fstatat(folder, path[1] ? path + 1 : ".", status, 0) ? -errno : 0;
}

/* Files are opened by name, so the folder may look empty. */
static int list_nothing(const char *path, void *list, fuse_fill_dir_t add, off_t at, struct fuse_file_info *file,
                        enum fuse_readdir_flags flags) {
    return 0;
}

static int open_file(const char *path, struct fuse_file_info *file) {
    const int fd = openat(folder, path + 1, O_RDONLY | O_DIRECT); /* A drive takes none of the page cache. */
    if (fd < 0) return -errno;
    file->fh = fd;
    return 0;
}

/* Returns the time at which a read that starts now is complete. */
static struct timespec completion_of(size_t size) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    const long ready = now.tv_sec * 1000000000 + now.tv_nsec + latency_ns;
    long due = ready, taken = link_free_ns;
    while (mb_s) {
        due = (taken > ready ? taken : ready) + 1000 * (long)size / mb_s;
        if (atomic_compare_exchange_weak(&link_free_ns, &taken, due)) break;
    }
    return (struct timespec){due / 1000000000, due % 1000000000};
}

/* libfuse frees the buffer. The kernel asks for whole pages, as a direct read needs. */
static int read_file(const char *path, struct fuse_bufvec **reply, size_t size, off_t at, struct fuse_file_info *file) {
    void *into;
    if (!(*reply = malloc(sizeof **reply)) || posix_memalign(&into, 4096, size)) abort();
    while (sem_wait(&queue)) continue;
    const struct timespec due = completion_of(size);
    const ssize_t done = pread(file->fh, into, size, at);
    const int result = done < 0 ? -errno : 0;
    **reply = FUSE_BUFVEC_INIT(done < 0 ? 0 : done);
    (*reply)->buf[0].mem = into;
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
    sem_post(&queue);
    return result;
}

static int close_file(const char *path, struct fuse_file_info *file) { return close(file->fh); }

int main(int argc, char **argv) {
    static const struct fuse_operations operations = {
        .init = start, .getattr = describe, .readdir = list_nothing, .open = open_file,
        .read_buf = read_file, .release = close_file};
    if (argc != 6 || (folder = open(argv[1], O_RDONLY | O_DIRECTORY)) < 0) return 2;
    latency_ns = 1000 * atol(argv[3]), mb_s = atol(argv[5]);
    sem_init(&queue, 0, atoi(argv[4]));
    prctl(PR_SET_TIMERSLACK, 1);
    char *words[] = {argv[0], "-f", "-o", "ro,max_threads=64", argv[2]};
    return fuse_main(5, words, &operations, NULL);
}
