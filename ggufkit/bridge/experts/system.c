#define _GNU_SOURCE

#include "system.h"

#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif

enum { MAX_REQUEST = 128 << 10 }; /* Linux may cut longer read-ahead requests short */

/* ---- Memory ---- */

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "re") : NULL;
}

/* The number after `key`, on the first line that starts with it. */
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

static const struct cgroup_version {
    const char *line, *mount, *limit, *usage, *active, *inactive;
} CGROUPS[] = {
    {"::", "", "memory.max", "memory.current", "active_file ", "inactive_file "},
    {":memory:", "/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file ",
     "total_inactive_file "},
};

/* The least room in a cgroup and those above it. */
static uint64_t room_in(const char *root, const struct cgroup_version *v, const char *group, uint64_t room) {
    char folder[PATH_MAX];
    const int top = snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s", root, v->mount);
    if (top >= PATH_MAX) return room;
    snprintf(folder + top, sizeof folder - (size_t)top, "%.*s", (int)strcspn(group, "\n"), group);
    for (;;) {
        const uint64_t limit = number_in(folder, v->limit, "", UINT64_MAX);
        if (limit < INT64_MAX / 2) {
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

uint64_t available_memory(const char *root) {
    const uint64_t kib = number_in(root, "proc/meminfo", "MemAvailable:", UINT64_MAX);
    uint64_t room = kib == UINT64_MAX ? kib : kib << 10;
    FILE *groups = open_in(root, "proc/self/cgroup");
    if (!groups) return room;
    for (char line[PATH_MAX]; fgets(line, sizeof line, groups);) {
        const char *rest = line + strspn(line, "0123456789");
        for (const struct cgroup_version *v = CGROUPS; v < CGROUPS + 2; v++)
            if (!strncmp(rest, v->line, strlen(v->line))) room = room_in(root, v, rest + strlen(v->line), room);
    }
    fclose(groups);
    return room;
}

/* ---- The page cache ---- */

static void advise(const void *start, size_t size, int advice, size_t at_once) {
    const uintptr_t end = (uintptr_t)start + size, page = (uintptr_t)sysconf(_SC_PAGESIZE);
    for (uintptr_t at = (uintptr_t)start / page * page, step; at < end; at += step) {
        step = end - at < at_once ? end - at : at_once;
        madvise((void *)at, step, advice);
    }
}

void request_range(const void *start, size_t size) { advise(start, size, MADV_WILLNEED, MAX_REQUEST); }
void await_range(const void *start, size_t size) { advise(start, size, MADV_POPULATE_READ, SIZE_MAX); }
void scatter_range(const void *start, size_t size) { advise(start, size, MADV_RANDOM, SIZE_MAX); }
bool lock_range(const void *start, size_t size) { return !mlock(start, size); }

/* ---- Threads ---- */

int start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}
