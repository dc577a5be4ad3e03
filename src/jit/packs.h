/* Why a pack serves less than it should: it is unreadable, damaged, another release's, another GPU's, or
 * too new for the driver. */
#pragma once

#include "jit/jit.h"
#include "store/store.h"

typedef struct km_driver_text {
    char text[48];
} km_driver_text;

/* What loads this compiler's code: "driver 580 (CUDA 13) or newer". */
km_driver_text km_oldest_driver(km_vendor vendor, int compiler_version);

/* Visits one sentence for each fault of the packs. `arch`, which may be NULL, is the GPU that they are to
 * serve, and `driver_version` its driver's. The first call reads every pack whole, and later ones reuse what
 * it found. */
void km_jit_review_packs(km_jit *jit, const km_arch *arch, int driver_version, km_record_test is_current,
                         km_text_visitor visit, void *user);
