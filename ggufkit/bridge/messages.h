/* The bridge's messages on stderr. None of these takes a lock, so a signal handler may call them. */
#ifndef GGUFKIT_MESSAGES_H
#define GGUFKIT_MESSAGES_H

#include <stdbool.h>
#include <stdnoreturn.h>

#define LIKE_PRINTF __attribute__((format(printf, 1, 2)))

/* Prints one line that begins with "ggufkit bridge: ". */
void say(const char *format, ...) LIKE_PRINTF;

/* Prints an error, and ends the process with status 2. */
noreturn void stop(const char *format, ...) LIKE_PRINTF;

/* Prints statistics, with no prefix. */
void print_figures(const char *format, ...) LIKE_PRINTF;

/* Returns the result of an allocation, or stops the process if that is NULL. */
void *allocated(void *memory);

/* Tells whether GGUFKIT_STATS asks for statistics. */
bool wants_statistics(void);

#endif
