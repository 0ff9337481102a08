/* The bridge's messages on stderr. None of these takes a lock, so a signal handler may call them. */
#pragma once

#include <stdbool.h>

#define LIKE_PRINTF __attribute__((format(printf, 1, 2)))

/* Prints one line that begins with "ggufkit bridge: ". */
void say(const char *format, ...) LIKE_PRINTF;

/* Prints an error, and ends the process with status 2. */
_Noreturn void die(const char *format, ...) LIKE_PRINTF;

/* Prints to stderr with no prefix and no added newline. It is for statistics. */
void print_raw(const char *format, ...) LIKE_PRINTF;

/* Returns `memory`, or exits with "out of memory" if it is NULL. */
void *check_alloc(void *memory);

/* Tells whether GGUFKIT_STATS asks for statistics. */
bool wants_statistics(void);
