#include "messages.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "system.h"

enum { LONGEST = SYS_PATH_SIZE + 1024 };

void print_raw(const char *format, ...) {
    char text[LONGEST + 64];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    sys_write_stderr(text);
}

static void print_line(const char *opening, const char *format, va_list arguments) {
    char text[LONGEST];
    vsnprintf(text, sizeof text, format, arguments);
    for (char *c = text; *c; c++) /* Names come from files, and must not control the terminal. */
        if ((unsigned char)*c < ' ' || *c == 0x7F) *c = '?';
    print_raw("%s%s\n", opening, text);
}

void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line("ggufkit bridge: ", format, arguments);
    va_end(arguments);
}

_Noreturn void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line("\nggufkit bridge: error: ", format, arguments);
    va_end(arguments);
    sys_exit(2); /* Other threads are in the middle of a graph, so no destructor may run. */
}

void *check_alloc(void *memory) {
    if (!memory) die("out of memory");
    return memory;
}

bool wants_statistics(void) {
    const char *value = getenv("GGUFKIT_STATS");
    return value && *value && strcmp(value, "0");
}
