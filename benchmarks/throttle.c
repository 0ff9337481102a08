/* A read-only FUSE view of a folder, as slow as a network drive:
 *
 *   throttle FOLDER MOUNT LATENCY_US DEPTH
 *
 * Every read takes LATENCY_US, and at most DEPTH are served at a time.
 */
#define FUSE_USE_VERSION 312
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

static int folder;
static long latency_ns;
static sem_t queue;

static void *start(struct fuse_conn_info *connection, struct fuse_config *config) {
    connection->max_background = connection->congestion_threshold = 4096; /* we do the queueing */
    config->kernel_cache = 1;
    return NULL;
}

static int describe(const char *path, struct stat *status, struct fuse_file_info *file) {
    return fstatat(folder, path[1] ? path + 1 : ".", status, 0) ? -errno : 0;
}

static int open_file(const char *path, struct fuse_file_info *file) {
    const int fd = openat(folder, path + 1, O_RDONLY);
    if (fd < 0) return -errno;
    posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
    file->fh = fd;
    return 0;
}

static int read_file(const char *path, char *into, size_t size, off_t at, struct fuse_file_info *file) {
    struct timespec due;
    while (sem_wait(&queue)) continue;
    clock_gettime(CLOCK_MONOTONIC, &due);
    due.tv_sec += (due.tv_nsec + latency_ns) / 1000000000;
    due.tv_nsec = (due.tv_nsec + latency_ns) % 1000000000;
    const ssize_t done = pread(file->fh, into, size, at);
    const int result = done < 0 ? -errno : done;
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
    sem_post(&queue);
    return result;
}

static int close_file(const char *path, struct fuse_file_info *file) { return close(file->fh); }

int main(int argc, char **argv) {
    static const struct fuse_operations operations = {
        .init = start, .getattr = describe, .open = open_file, .read = read_file, .release = close_file};
    if (argc != 5 || (folder = open(argv[1], O_RDONLY | O_DIRECTORY)) < 0) return 2;
    latency_ns = 1000 * atol(argv[3]);
    sem_init(&queue, 0, atoi(argv[4]));
    prctl(PR_SET_TIMERSLACK, 1);
    char *words[] = {argv[0], "-f", "-o", "ro,max_threads=64", argv[2]};
    return fuse_main(5, words, &operations, NULL);
}
