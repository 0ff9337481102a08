#ifndef GGUFKIT_CODECS_H
#define GGUFKIT_CODECS_H

#include "paged_table.h"

/* A pt_find_codec that uses the host's own decoders. */
bool host_codec(uint32_t type, pt_codec *codec);

#endif
