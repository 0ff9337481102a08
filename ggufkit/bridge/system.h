/* All that the bridge asks of the operating system. Each system implements it in one file, such as
 * linux.c. The other files use only C11 and POSIX threads. Nothing here knows of ggml.
 *
 * Files are descriptors. A function that fails returns false or -1, and sets errno.
 */
#ifndef GGUFKIT_SYSTEM_H
#define GGUFKIT_SYSTEM_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { SYS_PATH_SIZE = 4096 };

/* ---- Files ---- */

enum { SYS_ALIGNMENT = 4096 }; /* Every drive takes direct reads at these addresses and offsets. */
enum { SYS_CUT_OFF = -1 };     /* This stands in for an errno when a file ends too soon. */

int sys_open(const char *path, uint64_t *size); /* `size` may be NULL. */
int sys_open_direct(const char *path);          /* Its reads bypass the page cache. */
int sys_create_private(const char *path);       /* It fails with EEXIST rather than overwrite. */
void sys_close(int fd);

/* Reads until `size` bytes are there, and returns 0, an errno or SYS_CUT_OFF. */
int sys_read(int fd, void *into, size_t size, uint64_t offset);

/* Reads without waiting. It returns false unless the page cache is known to hold all the bytes. */
bool sys_read_cached(int fd, void *into, size_t size, uint64_t offset);

bool sys_append(int fd, const void *data, size_t size);
void sys_write_stderr(const char *text); /* It takes no lock, so a signal handler may call it. */

void sys_set_readahead(int fd, bool sequential);
void sys_prefetch_file(int fd, uint64_t offset, uint64_t size);

/* Returns an absolute form of `path` in new memory, with its symlinks left as they are. */
char *sys_absolute_path(const char *path);

/* Finds `name` in the folder of `file`, or else in the folder of the file that `file` links to. */
bool sys_find_beside(const char *file, const char *name, char found[SYS_PATH_SIZE]);

/* ---- Direct reads, many at a time ---- */

enum { SYS_QUEUE_DEPTH = 64 }; /* This many reads may be under way at once. */

typedef struct {
    int fd;
    uint8_t *into;
    uint64_t offset;
    size_t size;
    size_t least; /* A file may end within the last aligned block, but not before this many bytes. */
    atomic_bool complete; /* sys_collect_reads sets it, if at least those bytes arrived. */
} sys_request;

typedef uintptr_t sys_queue;

/* Makes one direct read on this thread, and returns 0, an errno or SYS_CUT_OFF. */
int sys_read_direct(const sys_request *request);

bool sys_open_queue(sys_queue *queue);
void sys_close_queue(sys_queue queue);

/* Starts the reads, and returns how many of them, from the first, the system has accepted. */
size_t sys_submit_reads(sys_queue queue, sys_request *const *requests, size_t count);

/* Lists the reads that have ended and returns their number, or -1 once the queue is closed. */
int sys_collect_reads(sys_queue queue, bool wait, sys_request *ended[SYS_QUEUE_DEPTH]);

/* ---- Memory ---- */

/* Returns the bytes that this process could still take within any container's limit, counting the
 * page cache as free; or UINT64_MAX if that is unknown. `root` is put before /proc and /sys. */
uint64_t sys_available_memory(const char *root);

/* Reserves addresses for direct reads to land in. They take memory only once they are written. */
void *sys_reserve(size_t size);
void sys_release(void *start, size_t size);

/* Gives the memory after the first `kept` bytes back to the system, and keeps the addresses. */
void sys_discard_after(void *start, size_t size, size_t kept);

void sys_prefer_huge_pages(void *start, size_t size);
bool sys_lock(const void *start, size_t size);
void sys_unlock(const void *start, size_t size);

/* ---- Mapped files. These functions widen a range to whole pages. ---- */

void sys_prefetch(const void *start, size_t size); /* It starts the reads, and does not wait. */
void sys_populate(const void *start, size_t size); /* It waits until the pages are in memory. */
void sys_disable_readahead(const void *start, size_t size);

/* Gives the name of an open file, and a path that opens that very file even after a rename. */
void sys_name_file(int fd, char name[SYS_PATH_SIZE], char reopening[SYS_PATH_SIZE]);

/* Has `handler` called, in a signal handler, with the address of a mapped page that cannot be read.
 * If it returns, the fault takes its usual course. Call this once. */
void sys_on_mapping_fault(void (*handler)(const void *address));

/* ---- Time, threads and processes ---- */

uint64_t sys_clock_ns(void);
uint64_t sys_bytes_from_storage(void); /* It counts only the calling thread's reads. */
int sys_process_id(void);
void sys_yield(void);

/* Starts a thread that leaves all signals to the program's own threads. It returns 0 or an errno. */
int sys_start_thread(pthread_t *thread, void *(*run)(void *), void *argument);

/* A condition that is made this way can be awaited for a time. The wait is false if that ran out. */
void sys_init_timed_condition(pthread_cond_t *condition);
bool sys_wait_at_most(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t ns);

/* Holds `lock` across every fork, so that no child inherits it locked. Call this once. */
void sys_hold_across_forks(pthread_mutex_t *lock);

/* ---- The way into a program. It is compiled only with -DGGUFKIT_PRELOAD. ---- */

#define WRAPPER __attribute__((visibility("default")))

/* Returns the loaded library that defines a function, which must be one that the bridge does not wrap. */
void *sys_library_of(const char *function);
void *sys_symbol(void *library, const char *name);

/* The system's file intercepts exits and read-only mappings of files, and calls these in wrappers.c. */
bool wants_mappings(void);
bool blocks_prefetch(void);
void on_mapping(const void *start, size_t size, int fd);
void on_process_exit(void);

#endif
