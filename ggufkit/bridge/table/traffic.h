/* Statistics (GGUFKIT_STATS=1) and recordings (GGUFKIT_RECORD=FILE) of one table's traffic in this
 * process. With neither asked for there is no traffic object, and no cost. */
#ifndef GGUFKIT_TRAFFIC_H
#define GGUFKIT_TRAFFIC_H

#include "trunk.h"

typedef struct traffic traffic;

/* One record of a recording. */
typedef struct {
    uint64_t band, hash;
} ngram;

/* The calling thread's clock, and the bytes that it has had read from storage. */
typedef struct {
    uint64_t ns, storage_bytes;
} meter;

traffic *watch_traffic(const trunk *t, const char *model_path);
meter start_meter(void);
void note_gather(traffic *, meter started, const pt_stats *, const ngram *ngrams, size_t count);

/* Prints the statistics, the first time that it is called. */
void report_traffic(void);

#endif
