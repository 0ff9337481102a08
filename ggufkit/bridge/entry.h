/* The bridge's way into a program. Each system implements it in its entry.c, which makes the program call the
 * functions of wrappers.c in place of ggml's, and intercepts its exit and its read-only file mappings. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef _WIN32
#define WRAPPER __declspec(dllexport)
#else
#define WRAPPER __attribute__((visibility("default")))
#endif

/* Returns the loaded library that defines a function, which must be one that the bridge does not wrap. */
void *library_of(const char *function);
void *library_at(const void *address); /* It returns NULL if no library holds the address. */
void *symbol_in(void *library, const char *name);

/* These are callbacks in wrappers.c. */
bool wants_mappings(void);  /* whether to call on_mapping for this thread's mappings */
bool blocks_prefetch(void); /* whether to ignore this thread's requests to read a mapping in */
bool keeps_affinity(void);  /* whether to ignore this thread's requests to run on other cores */
void on_mapping(const void *start, size_t size, int fd);
void on_process_exit(void);
