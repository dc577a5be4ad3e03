/* Whether a kernel that can be a dependent launch should be one. */
#pragma once

#include <stdbool.h>

/* Called once, with the opened driver and its version. */
void km_cuda_overlap_bind(void *library, int version);

typedef struct km_overlap {
    bool dependent; /* launch the stream's next kernel as a dependent one */
    bool capturing; /* the stream is being captured into a graph */
} km_overlap;

km_overlap km_cuda_overlap(void *stream);

/* Call after each launch on a stream that is being captured. */
void km_cuda_note_own_node(void *stream);
