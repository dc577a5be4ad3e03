/* The argument of Hopper's attention kernel. Both the host and the templates include this file. */
#pragma once

#include "attention/params.h"

/* TMA copies keys and values in boxes of this many rows, and 128 bytes of each. */
enum { KM_RUN_ROWS = 16 };

typedef struct km_hopper_attention_params {
    /* TMA's descriptors, as [columns][rows, by their km_row_numbering][heads]. */
    unsigned char key_map[128], value_map[128];
    km_attention_params call;
} __attribute__((aligned(64))) km_hopper_attention_params;
