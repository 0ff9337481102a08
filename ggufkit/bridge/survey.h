/* A survey tells `exec` what a llama.cpp command will allocate. The program starts as usual and allocates its
 * buffers, but the bridge keeps it from filling them and from computing, so that it reads no weights and touches
 * almost no memory. The bridge ends the process once the program goes beyond its warm-up.
 *
 * $GGUFKIT_SURVEY names the file for the findings. Its lines are `device TYPE NAME` for ggml's devices, and
 * `memory` with the bytes of each use that survey.c lists. The last such line counts.
 */
#pragma once

#include "host.h"

bool is_survey(void);

void note_scheduler(scheduler *s);
