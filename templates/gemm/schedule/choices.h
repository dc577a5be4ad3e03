/* One token's choices of experts, as its router wrote them. Both the host and the templates include this
 * file.
 */
#pragma once

/* A warp reads them all at once. */
enum { KM_MOST_UNSORTED_CHOICES = 32 };

typedef struct km_choices {
    const void *experts;
    long long stride;
    int are_i64;
    int expert_count;
} km_choices;

#ifdef KM_DEVICE
// The expert of a choice, or -1 if it is not one of this rank's. The loads are volatile, so that they come
// from L2 even where this runs ahead of wait_for_previous_kernel.
KM_DEVICE int chosen_expert(const km_choices &choices, int slot) {
    const i64 at = slot * choices.stride;
    const u64 expert = choices.are_i64 ? static_cast<const volatile u64 *>(choices.experts)[at]
                                       : static_cast<const volatile u32 *>(choices.experts)[at];
    return expert < u32(choices.expert_count) ? int(expert) : -1;
}
#endif
