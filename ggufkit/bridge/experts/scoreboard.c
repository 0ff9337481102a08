#include "scoreboard.h"

#include <stdlib.h>

enum { PERIOD = 256, LONGEST_PAUSE = 16 * PERIOD }; /* in rounds. The ledger is judged after each period. */
static const float MOST_TRIES = 256; /* A tally is halved at this many tries, so that it follows the text. */
static const float PRIOR_TRIES = 4;  /* A layer's own rate starts from that of all layers, as if of so many tries. */
/* A read cannot be cancelled, so the guesses in flight are limited to what the drive does in this time. */
static const double IN_FLIGHT_NS = 1e6;
/* Even in idle time a read costs a slot, a system call and memory bandwidth, so it must be more likely than not. */
static const double LEAST_CHANCE = 0.5;

bool score_open(scoreboard *b, uint32_t matrices) {
    b->least_chance = LEAST_CHANCE, b->next_pause = PERIOD;
    return (b->by_layer = calloc(matrices, sizeof *b->by_layer));
}

void score_close(scoreboard *b) { free(b->by_layer); }

bool score_allows_round(scoreboard *b) {
    if (!b->pause) return true;
    b->pause--;
    return false;
}

double score_chance(const scoreboard *b, ec_layer layer, uint32_t grade) {
    const tally all = b->overall[grade], own = b->by_layer[layer.first][grade];
    return (own.hits + PRIOR_TRIES * all.hits / (all.tries + PRIOR_TRIES)) / (own.tries + PRIOR_TRIES);
}

static void add_try(tally *t, bool hit) {
    t->hits += hit;
    if (++t->tries >= MOST_TRIES) t->tries /= 2, t->hits /= 2;
}

/* A right guess saves the part of its read that came before the router. A wrong one holds the drive for the part
 * that came after. So a guess breaks even at a chance of late / (hidden + late), which is high on a slow drive.
 * If the guesses lost time as a whole, they pause, and for twice as long each time that they do so again. */
static void judge(scoreboard *b, ledger l) {
    const double hidden = (double)l.hidden_ns, late = (double)l.late_ns, bytes = (double)(l.right + l.wrong);
    const bool has_read = bytes > 0 && hidden > 0;
    const double right = has_read ? (double)l.right / bytes : 0, even = has_read ? late / (hidden + late) : 0;
    b->least_chance = even > LEAST_CHANCE ? even : LEAST_CHANCE;
    if (has_read) b->bytes_in_flight = (size_t)(bytes / (hidden + late) * IN_FLIGHT_NS);
    if (right * hidden > (1 - right) * late + (double)l.making_ns) {
        b->next_pause = PERIOD;
    } else {
        b->pause = b->next_pause;
        if (b->next_pause < LONGEST_PAUSE) b->next_pause *= 2;
    }
}

void score_round(scoreboard *b, ec_layer layer, const ec_guess *guesses, uint32_t n_guesses, const ec_use *uses,
                 uint32_t n_uses) {
    for (const ec_guess *g = guesses; g < guesses + n_guesses; g++) {
        bool picked = false;
        for (const ec_use *use = uses; use < uses + n_uses; use++) picked |= use->expert == g->expert;
        add_try(&b->overall[g->grade], picked);
        add_try(&b->by_layer[layer.first][g->grade], picked);
    }
    if (++b->ledger.rounds < PERIOD) return;
    judge(b, b->ledger);
    b->ledger = (ledger){0};
}
