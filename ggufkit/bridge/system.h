/* The bridge's interface to the operating system. Each system implements it in one file, such as linux/system.c.
 * The files outside those folders use only C11 and POSIX threads. Nothing here depends on ggml.
 *
 * Paths are in UTF-8, and files are passed as descriptors, which on Windows are handles.
 * Unless noted, a function that fails returns false or -1, and sets errno.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { SYS_PATH_SIZE = 4096 };

/* ---- Files ---- */

enum { SYS_ALIGNMENT = 4096 }; /* of the addresses, offsets and sizes of direct reads */
enum { SYS_TRUNCATED = -1 };     /* returned in place of an errno at an unexpected end of file */

int sys_open(const char *path, uint64_t *size); /* `size` may be NULL. */
int sys_open_direct(const char *path);          /* Its reads bypass the page cache. */
int sys_create_private(const char *path);       /* It fails with EEXIST rather than overwrite. */
void sys_close(int fd);

/* Reads exactly `size` bytes, and returns 0, an errno or SYS_TRUNCATED. */
int sys_read(int fd, void *into, size_t size, uint64_t offset);

/* Reads without blocking. It returns false unless all the bytes were in the page cache. */
bool sys_read_cached(int fd, void *into, size_t size, uint64_t offset);

bool sys_append(int fd, const void *data, size_t size);
void sys_write_stderr(const char *text); /* It takes no lock, so a signal handler may call it. */

void sys_set_readahead(int fd, bool sequential);
void sys_prefetch_file(int fd, uint64_t offset, uint64_t size);

/* Returns `path` made absolute, in memory that the caller frees. Symlinks are not resolved. */
char *sys_absolute_path(const char *path);

/* Returns the last component of a path. */
const char *sys_file_name(const char *path);

/* Returns the path that an environment variable holds, in memory that the caller frees; or NULL if it is empty. */
char *sys_path_in(const char *variable);

/* Finds `name` in the directory of `file`, or else, if `file` is a symlink, in the directory of its target. */
bool sys_find_beside(const char *file, const char *name, char found[SYS_PATH_SIZE]);

/* ---- Asynchronous direct reads ---- */

enum { SYS_QUEUE_DEPTH = 64 }; /* the most reads in flight at once */

typedef struct {
    int fd;
    uint8_t *into;
    uint64_t offset;
    size_t size;
    size_t least; /* the bytes that must arrive; `size` is rounded up, and may reach past the end of the file */
    atomic_bool complete; /* set by sys_collect_reads if `least` bytes arrived */
    uintptr_t state[4];   /* for the system's own use while the read is in flight */
} sys_request;

typedef uintptr_t sys_queue;

/* Performs one blocking direct read, and returns 0, an errno or SYS_TRUNCATED. */
int sys_read_direct(const sys_request *request);

bool sys_open_queue(sys_queue *queue);
void sys_close_queue(sys_queue queue);

/* Submits the reads, and returns the number n that the system accepted. Those are the first n. */
size_t sys_submit_reads(sys_queue queue, sys_request *const *requests, size_t count);

/* Fills `ended` with the finished reads and returns their number, or -1 once the queue is closed. */
int sys_collect_reads(sys_queue queue, bool wait, sys_request *ended[SYS_QUEUE_DEPTH]);

/* ---- Memory ---- */

/* Returns the bytes that this process could still allocate within any container's limit, counting the page cache
 * as free; or UINT64_MAX if that is unknown. `root` is a prefix for /proc and /sys: "" except in tests. */
uint64_t sys_available_memory(const char *root);

/* Returns how much of that is in pages of files that other processes have mapped, and so may be using. */
uint64_t sys_mapped_by_others(const char *root);

/* Reserves aligned address space. A part must be committed before it is written, and uses no memory until then. */
void *sys_reserve(size_t size);
bool sys_commit(void *start, size_t size);
void sys_release(void *start, size_t size);

/* Returns the memory after the first `kept` bytes to the system, but keeps the address range reserved. */
void sys_discard_after(void *start, size_t size, size_t kept);

/* Leaves reserved memory out of forked processes, in whose copy a read in flight could otherwise land. */
void sys_keep_from_children(void *start, size_t size);

bool sys_lock(const void *start, size_t size);
void sys_unlock(const void *start, size_t size);

/* ---- Mapped files. These functions widen a range to whole pages. ---- */

void sys_prefetch(const void *start, size_t size); /* It starts the reads, and does not wait. */
void sys_populate(const void *start, size_t size); /* It waits until the pages are in memory. */
void sys_disable_readahead(const void *start, size_t size);

/* Gets an open file's path for messages, and a path that reopens the same file even after a rename. */
void sys_name_file(int fd, char name[SYS_PATH_SIZE], char reopen_path[SYS_PATH_SIZE]);

/* Installs `handler`, which is called from a signal handler with the address of a mapped page that cannot be
 * read. If it returns, the signal is handled as it was before. Call this only once. */
void sys_on_mapping_fault(void (*handler)(const void *address));

/* ---- Time, threads and processes ---- */

uint64_t sys_clock_ns(void);
int sys_process_id(void);
void sys_yield(void);
_Noreturn void sys_exit(int status); /* It runs no destructors. */

/* Returns the bytes that the calling thread has read from storage, or 0 unless sys_counts_storage(). */
uint64_t sys_bytes_from_storage(void);
bool sys_counts_storage(void);

/* Starts a thread with all signals blocked, so that the program's own threads get them. Returns 0 or an errno. */
int sys_start_thread(pthread_t *thread, void *(*run)(void *), void *argument);

/* A condition variable for sys_wait_at_most, which returns false on a timeout. */
void sys_init_timed_condition(pthread_cond_t *condition);
bool sys_wait_at_most(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t ns);

/* Holds `lock` across every fork, so that no child inherits it locked. Call this once. */
void sys_hold_across_forks(pthread_mutex_t *lock);
