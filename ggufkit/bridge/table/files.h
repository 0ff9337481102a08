/* Finding and opening a trunk's table files. Models that have the same table share them. */
#ifndef GGUFKIT_FILES_H
#define GGUFKIT_FILES_H

#include "paged_table.h"
#include "trunk.h"

/* `path` is the trunk's. Stops the process on any failure. */
pt_table *open_table_files(const trunk *t, const char *path);

void close_table_files(pt_table *table);

#endif
