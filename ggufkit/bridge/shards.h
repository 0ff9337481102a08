/* Refusing a set of shards that were not written together, which llama.cpp itself would run. */
#ifndef GGUFKIT_SHARDS_H
#define GGUFKIT_SHARDS_H

#include "host.h"

/* Call it with each header that a thread opens. For the last shard of a mixed set, it reports an
 * error and returns false. */
bool belongs_to_its_set(const gguf *header, const char *path);

#endif
