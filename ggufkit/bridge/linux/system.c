/* system.h for Linux. It needs only glibc 2.17, so newer system calls are made by number. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64

#include "../system.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/aio_abi.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22 /* It came with Linux 5.14, and older kernels ignore it. */
#endif

enum { MAX_PREFETCH = 128 << 10 }; /* Linux may cut longer read-ahead requests short. */
enum { MAX_READ = 1 << 30, SECOND_NS = 1000 * 1000 * 1000 };

/* ---- Files ---- */

static int close_after_failure(int fd) {
    const int error = errno;
    close(fd);
    errno = error;
    return -1;
}

int sys_open(const char *path, uint64_t *size) {
    struct stat status;
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || !size) return fd;
    if (fstat(fd, &status)) return close_after_failure(fd);
    *size = (uint64_t)status.st_size;
    return fd;
}

/* Some file systems open a file for direct reads, and refuse only when they are asked to read. */
int sys_open_direct(const char *path) {
    _Alignas(SYS_ALIGNMENT) uint8_t block[SYS_ALIGNMENT];
    const int fd = open(path, O_RDONLY | O_CLOEXEC | O_DIRECT);
    return fd < 0 || pread(fd, block, sizeof block, 0) >= 0 ? fd : close_after_failure(fd);
}

int sys_create_private(const char *path) { return open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600); }

void sys_close(int fd) {
    if (fd >= 0) close(fd);
}

/* Reads at least `r->least` bytes. A direct read that stops at an unaligned length has hit the end of the file. */
static int read_at_least(const sys_request *r, size_t alignment) {
    for (size_t got = 0; got < r->least;) {
        if (got % alignment) return SYS_TRUNCATED;
        const size_t size = r->size - got < MAX_READ ? r->size - got : MAX_READ;
        const ssize_t done = pread(r->fd, r->into + got, size, (off_t)(r->offset + got));
        if (done < 0 && errno != EINTR) return errno;
        if (done == 0) return SYS_TRUNCATED;
        if (done > 0) got += (size_t)done;
    }
    return 0;
}

int sys_read(int fd, void *into, size_t size, uint64_t offset) {
    return read_at_least(&(sys_request){.fd = fd, .into = into, .offset = offset, .size = size, .least = size}, 1);
}

bool sys_read_cached(int fd, void *into, size_t size, uint64_t offset) {
#if defined(RWF_NOWAIT) && defined(__LP64__)
    const struct iovec part = {into, size};
    return syscall(SYS_preadv2, (long)fd, &part, 1L, offset, 0L, (long)RWF_NOWAIT) == (long)size;
#else
    (void)fd, (void)into, (void)size, (void)offset;
    return false;
#endif
}

bool sys_append(int fd, const void *data, size_t size) {
    for (const char *rest = data; size;) {
        const ssize_t done = write(fd, rest, size);
        if (done < 0 && errno != EINTR) return false;
        if (done > 0) rest += done, size -= (size_t)done;
    }
    return true;
}

void sys_write_stderr(const char *text) { sys_append(STDERR_FILENO, text, strlen(text)); }

void sys_set_readahead(int fd, bool sequential) {
    posix_fadvise(fd, 0, 0, sequential ? POSIX_FADV_SEQUENTIAL : POSIX_FADV_RANDOM);
}

void sys_prefetch_file(int fd, uint64_t offset, uint64_t size) {
    posix_fadvise(fd, (off_t)offset, (off_t)size, POSIX_FADV_WILLNEED);
}

char *sys_absolute_path(const char *path) {
    char *folder = *path == '/' ? NULL : getcwd(NULL, 0), *whole;
    if (asprintf(&whole, "%s%s%s", folder ? folder : "", folder ? "/" : "", path) < 0) whole = NULL;
    free(folder);
    return whole;
}

const char *sys_file_name(const char *path) { return strrchr(path, '/') ? strrchr(path, '/') + 1 : path; }

char *sys_path_in(const char *variable) {
    const char *path = getenv(variable);
    return path && *path ? strdup(path) : NULL;
}

static bool exists_beside(const char *file, const char *name, char path[SYS_PATH_SIZE]) {
    snprintf(path, SYS_PATH_SIZE, "%.*s%s", (int)(sys_file_name(file) - file), file, name);
    return !access(path, F_OK);
}

bool sys_find_beside(const char *file, const char *name, char found[SYS_PATH_SIZE]) {
    char target[PATH_MAX];
    return exists_beside(file, name, found) || (realpath(file, target) && exists_beside(target, name, found));
}

/* ---- Direct reads. They use io_submit rather than io_uring, which containers forbid. ---- */

int sys_read_direct(const sys_request *request) { return read_at_least(request, SYS_ALIGNMENT); }

bool sys_open_queue(sys_queue *queue) { return !syscall(SYS_io_setup, (long)SYS_QUEUE_DEPTH, queue); }
void sys_close_queue(sys_queue queue) { syscall(SYS_io_destroy, queue); }

size_t sys_submit_reads(sys_queue queue, sys_request *const *requests, size_t count) {
    struct iocb blocks[SYS_QUEUE_DEPTH], *pointers[SYS_QUEUE_DEPTH];
    for (size_t i = 0; i < count; i++) {
        sys_request *r = requests[i];
        blocks[i] = (struct iocb){
            .aio_data = (uintptr_t)r, .aio_lio_opcode = IOCB_CMD_PREAD, .aio_fildes = (uint32_t)r->fd,
            .aio_buf = (uintptr_t)r->into, .aio_nbytes = r->size, .aio_offset = (int64_t)r->offset};
        pointers[i] = &blocks[i];
        r->complete = false; /* This atomic store orders all earlier writes before the collector's reads. */
    }
    const long accepted = syscall(SYS_io_submit, queue, (long)count, pointers);
    return accepted < 0 ? 0 : (size_t)accepted;
}

int sys_collect_reads(sys_queue queue, bool wait, sys_request *ended[SYS_QUEUE_DEPTH]) {
    struct io_event events[SYS_QUEUE_DEPTH];
    const struct timespec no_time = {0};
    const long count = syscall(SYS_io_getevents, queue, 1L, (long)SYS_QUEUE_DEPTH, events, wait ? NULL : &no_time);
    for (long i = 0; i < count; i++) {
        sys_request *r = ended[i] = (sys_request *)(uintptr_t)events[i].data;
        (void)atomic_load(&r->complete); /* It pairs with the store in sys_submit_reads. */
        r->complete = events[i].res >= (int64_t)r->least;
    }
    return count < 0 && errno == EINTR ? 0 : (int)count;
}

/* ---- Memory ---- */

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "re") : NULL;
}

/* Returns the number after `key`, on the first line that starts with it. */
static uint64_t number_in(const char *folder, const char *name, const char *key, uint64_t otherwise) {
    FILE *file = open_in(folder, name);
    if (!file) return otherwise;
    char line[256];
    uint64_t number = otherwise;
    while (fgets(line, sizeof line, file))
        if (!strncmp(line, key, strlen(key)) && sscanf(line + strlen(key), "%" SCNu64, &number) == 1) break;
    fclose(file);
    return number;
}

static const struct cgroup_limit {
    const char *line, *mount, *limit, *usage, *active, *inactive;
} CGROUPS[] = {
    {"::", "", "memory.max", "memory.current", "active_file ", "inactive_file "},
    {"::", "", "memory.high", "memory.current", "active_file ", "inactive_file "}, /* Beyond it, a process stalls. */
    {":memory:", "/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file ",
     "total_inactive_file "},
};

/* Returns the smallest of `room` and the free memory of `group` and of each of its ancestors. */
static uint64_t room_in(const char *root, const struct cgroup_limit *v, const char *group, uint64_t room) {
    char folder[PATH_MAX];
    const int top = snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s", root, v->mount);
    if (top >= PATH_MAX) return room;
    snprintf(folder + top, sizeof folder - (size_t)top, "%.*s", (int)strcspn(group, "\n"), group);
    for (;;) {
        const uint64_t limit = number_in(folder, v->limit, "", UINT64_MAX);
        if (limit < INT64_MAX / 2) { /* cgroup v1 writes "no limit" as a huge number. */
            const uint64_t used = number_in(folder, v->usage, "", 0);
            const uint64_t most = limit + number_in(folder, "memory.stat", v->active, 0) +
                                  number_in(folder, "memory.stat", v->inactive, 0);
            if (most < used) room = 0;
            else if (most - used < room) room = most - used;
        }
        char *slash = strrchr(folder + top, '/');
        if (!slash) return room;
        *slash = 0;
    }
}

uint64_t sys_available_memory(const char *root) {
    const uint64_t kib = number_in(root, "proc/meminfo", "MemAvailable:", UINT64_MAX);
    uint64_t room = kib == UINT64_MAX ? kib : kib << 10;
    FILE *groups = open_in(root, "proc/self/cgroup");
    if (!groups) return room;
    for (char line[PATH_MAX]; fgets(line, sizeof line, groups);) {
        const char *rest = line + strspn(line, "0123456789");
        for (const struct cgroup_limit *v = CGROUPS; v < CGROUPS + sizeof CGROUPS / sizeof *v; v++)
            if (!strncmp(rest, v->line, strlen(v->line))) room = room_in(root, v, rest + strlen(v->line), room);
    }
    fclose(groups);
    return room;
}

uint64_t sys_mapped_by_others(const char *root) {
    const uint64_t all = number_in(root, "proc/meminfo", "Mapped:", 0);
    const uint64_t own = number_in(root, "proc/self/status", "RssFile:", 0);
    return all > own ? (all - own) << 10 : 0;
}

void *sys_reserve(size_t size) {
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return NULL;
    madvise(start, size, MADV_HUGEPAGE); /* A direct read then pins one page, and a lookup misses the TLB less. */
    madvise(start, size, MADV_DONTDUMP);
    return start;
}

void sys_keep_from_children(void *start, size_t size) { madvise(start, size, MADV_DONTFORK); }
bool sys_commit(void *start, size_t size) { return (void)start, (void)size, true; }
void sys_release(void *start, size_t size) { munmap(start, size); }

void sys_discard_after(void *start, size_t size, size_t kept) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), first = (kept + page - 1) / page * page;
    if (first < size) madvise((uint8_t *)start + first, size - first, MADV_DONTNEED);
}

bool sys_lock(const void *start, size_t size) { return !mlock(start, size); }
void sys_unlock(const void *start, size_t size) { munlock(start, size); }

/* ---- Mapped files ---- */

/* Calls madvise on a range, from the start of its first page, in pieces of at most `at_once` bytes. */
static void advise(const void *start, size_t size, int advice, size_t at_once) {
    const uintptr_t end = (uintptr_t)start + size, page = (uintptr_t)sysconf(_SC_PAGESIZE);
    for (uintptr_t at = (uintptr_t)start / page * page, step; at < end; at += step) {
        step = end - at < at_once ? end - at : at_once;
        madvise((void *)at, step, advice);
    }
}

void sys_prefetch(const void *start, size_t size) { advise(start, size, MADV_WILLNEED, MAX_PREFETCH); }
void sys_populate(const void *start, size_t size) { advise(start, size, MADV_POPULATE_READ, SIZE_MAX); }
void sys_disable_readahead(const void *start, size_t size) { advise(start, size, MADV_RANDOM, SIZE_MAX); }

void sys_name_file(int fd, char name[SYS_PATH_SIZE], char reopen_path[SYS_PATH_SIZE]) {
    snprintf(reopen_path, SYS_PATH_SIZE, "/proc/self/fd/%d", fd);
    memset(name, 0, SYS_PATH_SIZE);
    if (readlink(reopen_path, name, SYS_PATH_SIZE - 1) < 0) strcpy(name, "a file of the model");
}

static void (*fault_handler)(const void *address);
static struct sigaction previous_bus_action;

static void on_bus_error(int number, siginfo_t *info, void *unused) {
    (void)unused;
    const bool is_fault = info->si_code > 0; /* Otherwise some process has sent the signal. */
    if (is_fault) fault_handler(info->si_addr);
    sigaction(number, &previous_bus_action, NULL);
    if (!is_fault) raise(number); /* A real fault recurs when the instruction is retried. */
}

void sys_on_mapping_fault(void (*handler)(const void *address)) {
    const struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
    fault_handler = handler;
    sigaction(SIGBUS, &action, &previous_bus_action);
}

/* ---- Time, threads and processes ---- */

uint64_t sys_clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND_NS + (uint64_t)now.tv_nsec;
}

bool sys_counts_storage(void) { return true; }

uint64_t sys_bytes_from_storage(void) {
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return (uint64_t)usage.ru_inblock * 512;
}

int sys_process_id(void) { return (int)getpid(); }
void sys_yield(void) { sched_yield(); }
void sys_exit(int status) { _Exit(status); }

int sys_start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

void sys_init_timed_condition(pthread_cond_t *condition) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &monotonic);
    pthread_condattr_destroy(&monotonic);
}

bool sys_wait_at_most(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t ns) {
    const uint64_t end = sys_clock_ns() + ns;
    const struct timespec until = {(time_t)(end / SECOND_NS), (long)(end % SECOND_NS)};
    return !pthread_cond_timedwait(condition, lock, &until);
}

static pthread_mutex_t *fork_lock;
static void before_fork(void) { pthread_mutex_lock(fork_lock); }
static void after_fork(void) { pthread_mutex_unlock(fork_lock); }

void sys_hold_across_forks(pthread_mutex_t *lock) {
    fork_lock = lock;
    pthread_atfork(before_fork, after_fork, after_fork);
}
