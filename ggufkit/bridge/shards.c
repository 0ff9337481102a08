/* Each shard after the first has an id, and the first has a weighted sum of those. A loader opens
 * them in order, on one thread. container/model.py holds the same rule. */
#include "shards.h"

#include "messages.h"

static const char ID_KEY[] = "ggufkit.split.id", COUNT_KEY[] = "split.count";
static const uint64_t WEIGHT = 0x9E3779B97F4A7C15; /* shard n's weight is its nth power */

static _Thread_local struct {
    uint16_t next, count; /* the number of the shard that is due, and the size of the set */
    uint64_t remainder;   /* of the first shard's sum */
    uint64_t weight;      /* of the latest shard */
} set;

/* An id that stands before the split keys was copied from another set by llama.cpp's tools. */
static uint64_t id_of(const gguf *header) {
    uint64_t id = 0;
    if (host()->gguf_find_key(header, ID_KEY) > host()->gguf_find_key(header, COUNT_KEY))
        u64_key(header, ID_KEY, &id);
    return id;
}

bool belongs_to_its_set(const gguf *header, const char *path) {
    uint16_t number, count;
    if (!u16_key(header, "split.no", &number) || !u16_key(header, COUNT_KEY, &count)) return true;
    if (!number) {
        set.next = 1, set.count = count, set.remainder = id_of(header), set.weight = 1;
        return true;
    }
    if (number != set.next || count != set.count) return true; /* it is opened by itself */
    set.weight *= WEIGHT;
    set.remainder -= set.weight * id_of(header);
    if (++set.next < count || !set.remainder) return true;
    say("error: %s and the shards before it were not written together, so they would give wrong answers. "
        "Download or write the whole set again", path);
    return false;
}
