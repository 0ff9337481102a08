/* The bridge's words, on stderr. None takes a lock, so they may be used in a signal handler. */
#ifndef GGUFKIT_MESSAGES_H
#define GGUFKIT_MESSAGES_H

#include <stdbool.h>
#include <stdnoreturn.h>

#define LIKE_PRINTF __attribute__((format(printf, 1, 2)))

/* "ggufkit bridge: ...", on one line. */
void say(const char *format, ...) LIKE_PRINTF;

/* "ggufkit bridge: error: ...", and the end of the process, with status 2. */
noreturn void stop(const char *format, ...) LIKE_PRINTF;

/* Lines of figures, as they are. */
void print_figures(const char *format, ...) LIKE_PRINTF;

/* Stops the process if `memory` is NULL. */
void *granted(void *memory);

/* Whether GGUFKIT_STATS asks for figures. */
bool wants_statistics(void);

#endif
