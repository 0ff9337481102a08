/* Preloaded, it makes ggml find two NUMA nodes, and prints a line whenever a thread is pinned. */
#define _GNU_SOURCE

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

int stat(const char *path, struct stat *status) {
    if (!strcmp(path, "/sys/devices/system/node/node0") || !strcmp(path, "/sys/devices/system/node/node1")) return 0;
    if (!strncmp(path, "/sys/devices/system/node/", 25)) return -1;
    return ((int (*)(const char *, struct stat *))dlsym(RTLD_NEXT, "stat"))(path, status);
}

int pthread_setaffinity_np(pthread_t thread, size_t size, const cpu_set_t *cores) {
    return write(STDERR_FILENO, "<pinned>\n", 9) < 0;
}
