#define _DEFAULT_SOURCE

#include "files.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../messages.h"
#include "codecs.h"

typedef struct shared {
    struct shared *next;
    char id[ID_CHARS + 1];
    pt_table *table;
    int users;
} shared;

static shared *tables;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void beside(const char *file, const char *name, char path[PATH_MAX]) {
    const char *slash = strrchr(file, '/');
    snprintf(path, PATH_MAX, "%.*s%s", slash ? (int)(slash + 1 - file) : 0, file, name);
}

/* Next to the trunk as it was named, or else next to the file that it links to. */
static void find(const char *trunk_path, const char *name, char path[PATH_MAX]) {
    char target[PATH_MAX];
    beside(trunk_path, name, path);
    if (access(path, F_OK) && realpath(trunk_path, target)) beside(target, name, path);
    if (access(path, F_OK))
        stop("%s is a paged model, and its table file %s is not beside it. "
             "Put the file there, or a symlink to it", trunk_path, name);
}

static shared *open_anew(const trunk *t, const char *path) {
    char hot[PATH_MAX], cold[PATH_MAX];
    pt_error error;
    find(path, t->hot_file, hot);
    find(path, t->cold_file, cold);
    shared *s = granted(calloc(1, sizeof *s));
    if (!(s->table = pt_open(hot, cold, t->id, host_codec, &error)))
        stop("%s. Download all of the model's files from one release", error.text);
    strcpy(s->id, t->id);
    s->next = tables;
    return tables = s;
}

pt_table *open_table_files(const trunk *t, const char *path) {
    pthread_mutex_lock(&lock);
    shared *s = tables;
    while (s && strcmp(s->id, t->id)) s = s->next;
    if (!s) s = open_anew(t, path);
    s->users++;
    pthread_mutex_unlock(&lock);

    const pt_info info = pt_describe(s->table);
    bool fits = info.width == t->width;
    for (uint32_t h = 0; h < t->n_heads; h++) fits &= t->offsets[h] + t->sizes[h] <= info.rows;
    if (!fits) stop("%s is damaged: its keys do not fit its table. Check it with: ggufkit validate", path);
    return s->table;
}

void close_table_files(pt_table *table) {
    pthread_mutex_lock(&lock);
    shared **link = &tables;
    while ((*link)->table != table) link = &(*link)->next;
    shared *s = *link;
    if (!--s->users) {
        *link = s->next;
        pt_close(table);
        free(s);
    }
    pthread_mutex_unlock(&lock);
}
