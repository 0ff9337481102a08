#define _DEFAULT_SOURCE

#include "messages.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LONGEST = PATH_MAX + 1024 };

void print_figures(const char *format, ...) {
    char text[LONGEST + 64];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (write(STDERR_FILENO, text, strlen(text)) < 0) return;
}

static void print_line(const char *opening, const char *format, va_list arguments) {
    char text[LONGEST];
    vsnprintf(text, sizeof text, format, arguments);
    for (char *c = text; *c; c++) /* names come from files, and must stay text */
        if ((unsigned char)*c < ' ' || *c == 0x7F) *c = '?';
    print_figures("%s%s\n", opening, text);
}

void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line("ggufkit bridge: ", format, arguments);
    va_end(arguments);
}

noreturn void stop(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line("\nggufkit bridge: error: ", format, arguments);
    va_end(arguments);
    _Exit(2); /* other threads are in the middle of a graph, so no destructors */
}

void *granted(void *memory) {
    if (!memory) stop("out of memory");
    return memory;
}

bool wants_statistics(void) {
    const char *value = getenv("GGUFKIT_STATS");
    return value && *value && strcmp(value, "0");
}
