/* entry.h for Linux. With LD_PRELOAD, a function that this library exports replaces the original. */
#define _GNU_SOURCE

#include "../entry.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct {
    int wanted;
    char name[PATH_MAX];
} library_query;

static int nth_library(struct dl_phdr_info *info, size_t size, void *data) {
    (void)size;
    library_query *query = data;
    if (query->wanted--) return 0;
    snprintf(query->name, sizeof query->name, "%s", info->dlpi_name);
    return 1;
}

void *library_at(const void *address) {
    Dl_info owner;
    return address && dladdr(address, &owner) ? dlopen(owner.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

/* RTLD_NEXT misses a libggml that was loaded privately, as llama-cpp-python does. So ask each
 * loaded library for a function that is not wrapped here, and open the one that defines it. */
void *library_of(const char *function) {
    for (int n = 0;; n++) {
        library_query query = {.wanted = n};
        if (!dl_iterate_phdr(nth_library, &query)) return RTLD_NEXT;
        void *library = *query.name ? dlopen(query.name, RTLD_LAZY | RTLD_NOLOAD) : NULL;
        if (!library) continue;
        void *found = library_at(dlsym(library, function));
        dlclose(library);
        if (found) return found;
    }
}

void *symbol_in(void *library, const char *name) { return dlsym(library, name); }

__attribute__((destructor)) static void at_exit(void) { on_process_exit(); }

/* llama.cpp's interactive programs leave this way on Ctrl-C, which skips destructors. */
WRAPPER void _exit(int status) {
    on_process_exit();
    _Exit(status);
}

/* ggml pins the thread that starts a graph to the first NUMA node, and frees it afterwards. */
WRAPPER int pthread_setaffinity_np(pthread_t thread, size_t size, const cpu_set_t *cores) {
    if (keeps_affinity()) return 0;
    int (*original)(pthread_t, size_t, const cpu_set_t *);
    void *symbol = dlsym(RTLD_NEXT, "pthread_setaffinity_np");
    memcpy(&original, &symbol, sizeof symbol);
    return original(thread, size, cores);
}

#ifdef __LP64__

static void *(*next_mmap)(void *, size_t, int, int, int, off_t);

/* A lazy lookup could recurse: dlsym may allocate, and the allocator may call mmap. */
__attribute__((constructor)) static void find_mmap(void) {
    void *symbol = dlsym(RTLD_NEXT, "mmap");
    memcpy(&next_mmap, &symbol, sizeof symbol);
}

WRAPPER void *mmap(void *hint, size_t size, int protection, int flags, int fd, off_t offset) {
    struct stat status;
    const bool watched = fd >= 0 && !offset && protection == PROT_READ && flags & MAP_SHARED &&
                         wants_mappings() && !fstat(fd, &status) && S_ISREG(status.st_mode);
    if (watched && blocks_prefetch()) flags &= ~MAP_POPULATE;
    void *start = next_mmap ? next_mmap(hint, size, protection, flags, fd, offset)
                            : (void *)syscall(SYS_mmap, hint, size, protection, flags, fd, offset);
    if (watched && start != MAP_FAILED) on_mapping(start, size, fd);
    return start;
}

#ifdef __GLIBC__
WRAPPER void *mmap64(void *hint, size_t size, int protection, int flags, int fd, off64_t offset)
    __attribute__((alias("mmap")));
#endif

WRAPPER int posix_madvise(void *start, size_t size, int advice) {
    if (advice == POSIX_MADV_DONTNEED) return 0; /* as in libc: Linux's MADV_DONTNEED would discard data */
    if (advice == POSIX_MADV_WILLNEED && blocks_prefetch()) return 0;
    return madvise(start, size, advice) ? errno : 0;
}

#endif /* __LP64__ */
