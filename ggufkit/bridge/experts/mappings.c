#define _GNU_SOURCE

#include "mappings.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../messages.h"
#include "cache.h"

/* A signal handler walks this list, so a mapping that is dropped stays in it, with no size. */
static _Atomic(mapping *) newest;
static struct sigaction earlier_action;

static bool holds(const mapping *m, const void *start, size_t size) {
    const uintptr_t offset = (uintptr_t)start - (uintptr_t)m->start;
    return offset < m->size && size <= m->size - offset;
}

static void on_bus_error(int number, siginfo_t *facts, void *unused) {
    (void)unused;
    for (const mapping *m = newest; m && facts->si_code > 0; m = m->older)
        if (holds(m, facts->si_addr, 1))
            stop("%s is cut off, or cannot be read. Check the drive, and the file with: ggufkit validate", m->path);
    sigaction(number, &earlier_action, NULL);
    if (facts->si_code <= 0) raise(number); /* a fault comes again by itself */
}

static void catch_bus_errors(void) {
    const struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
    sigaction(SIGBUS, &action, &earlier_action);
}

void add_mapping(mapping **list, const void *start, size_t size, int fd, bool direct) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, catch_bus_errors);

    char link[32], path[PATH_MAX] = ""; /* the link leads to this very file, whatever is renamed */
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) < 0) strcpy(path, "a file of the model");
    mapping *m = granted(calloc(1, sizeof *m + strlen(path) + 1));
    strcpy(m->path, path);
    m->start = start;
    m->size = size;
    m->fd = direct ? ec_open_file(link) : -1;
    m->error = m->fd < 0 ? errno : 0;
    m->next = *list;
    *list = m;
    m->older = newest;
    while (!atomic_compare_exchange_weak(&newest, &m->older, m)) continue;
}

const mapping *mapping_of(const mapping *list, const void *start, size_t size) {
    while (list && !holds(list, start, size)) list = list->next;
    return list;
}

void drop_mappings(mapping *list) {
    for (mapping *m = list; m; m = m->next) {
        m->size = 0;
        if (m->fd >= 0) close(m->fd);
    }
}
