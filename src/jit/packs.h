/* Why a pack serves less than it should: it is unreadable, damaged, another release's or another GPU's. */
#pragma once

#include "jit/jit.h"
#include "store/store.h"

/* Visits one sentence for each fault of the packs. `arch`, which may be NULL, is the GPU that they are to
 * serve. The first call reads every pack whole, and later ones reuse what it found. */
void km_jit_review_packs(km_jit *jit, const km_arch *arch, km_record_test is_current, km_text_visitor visit,
                         void *user);
