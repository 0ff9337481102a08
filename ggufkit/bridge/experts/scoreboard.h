/* Keeps score of the guesses at the experts that a layer will pick. It learns how often each grade of guess is
 * right, how likely a guess must be to be worth a read, and whether guessing pays at all.
 *
 * A round is the guesses for one layer in one step. Only cache.c uses this, under its lock.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "picks.h"

typedef struct {
    float tries, hits;
} tally;

/* What the guesses have gained and cost since they were last judged. */
typedef struct {
    uint32_t rounds;
    uint64_t right, wrong; /* bytes read */
    uint64_t hidden_ns;    /* the drive's time on them before their router had run */
    uint64_t late_ns;      /* its time on them afterwards */
    uint64_t making_ns;    /* the time that working them out added to the steps */
} ledger;

typedef struct {
    tally overall[EC_GRADES];
    tally (*by_layer)[EC_GRADES]; /* A layer goes by the index of its first matrix. */
    ledger ledger;
    double least_chance;        /* that a guess must have to be read */
    size_t bytes_in_flight;     /* beyond which no further guess is read */
    uint32_t pause, next_pause; /* in rounds */
} scoreboard;

bool score_open(scoreboard *b, uint32_t matrices);
void score_close(scoreboard *b);

/* Tells whether to make a round. If not, the round counts toward the end of the pause. */
bool score_allows_round(scoreboard *b);

/* Returns the chance that a layer picks an expert that is not cached, if the guess at it has this grade. */
double score_chance(const scoreboard *b, ec_layer layer, uint32_t grade);

/* Scores a round's guesses at the experts that were not cached, read or not, against the router's picks. */
void score_round(scoreboard *b, ec_layer layer, const ec_guess *guesses, uint32_t n_guesses, const ec_use *uses,
                 uint32_t n_uses);
