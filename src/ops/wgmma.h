/* Writes the members of Wgmma (templates/primitives/wgmma.cuh) that a kernel uses, for its recipe's prelude.
 */
#pragma once

#include "base/buffer.h"

typedef struct km_wgmma {
    int width; /* N: a multiple of 8, up to 256 */
    kmint_dtype a, b;
    bool a_in_registers;
} km_wgmma;

/* Defines `multiply` and `multiply_into_new` for each instruction. The list may hold repeats. */
void km_wgmma_write(const km_wgmma *instructions, size_t count, km_buffer *source);

/* Defines `multiply_k_block`, which chooses at run time among the widths from the instruction's down to
 * `least`, `step` apart. Its A is in shared memory. */
void km_wgmma_write_flexible(km_wgmma widest, int least, int step, km_buffer *source);
