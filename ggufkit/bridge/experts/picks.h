/* What a runtime tells the expert cache of a step: the experts that a layer picked, and those that it may pick. */
#pragma once

#include <stdint.h>

/* The matrices that share one router's picks: a range of the list given to ec_open, in their order of use. */
typedef struct {
    uint32_t first, count;
} ec_layer;

/* An expert, and the number of tokens in this step that picked it. */
typedef struct {
    uint32_t expert, picks;
} ec_use;

enum { EC_GRADES = 12 };

/* An expert that a layer may pick. Guesses of one grade are about equally sure, and the cache learns how sure. */
typedef struct {
    uint32_t expert, grade;
} ec_guess;
