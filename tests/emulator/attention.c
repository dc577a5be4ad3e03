/* Attention on the emulator, with each family of instructions and both widths of warp. */
#include "support/attention.h"

#include "emulator.h"
#include "ops/attention/attention.h"

#include <stdlib.h>

/* Masked calls this small take short tiles. Those of more than a few queries are given tall ones, as
 * they would be at real sizes. */
static void pick_tiles(km_problem *problem, int queries) {
    if (problem->field[KM_ATTENTION_KERNEL] == KM_ATTENTION_SHORT_TILES && queries > 20)
        problem->field[KM_ATTENTION_KERNEL] = KM_ATTENTION_TALL_TILES;
}

static void run(const km_attention_rig *rig, kmint_attention_args args) {
    static bool reversed;
    reversed = !reversed;
    size_t bytes;
    KM_ASSERT_OK(kmint_attention_workspace(&args, &bytes));
    args.workspace = kmint_vector(km_emulated_memory(bytes), KMINT_U8, (int64_t)bytes);
    km_emulate(KM_OP_ATTENTION, &args,
               (km_emulation){.target = rig->target,
                              .reversed = reversed,
                              .rebucket = pick_tiles,
                              .how = (int)args.query.shape[2]});
    free(args.workspace.data);
}

Test(emulated_attention, mma_sync) {
    const km_attention_rig rig = {KMINT_BF16, 2, 1, 24, 40, 150, run, "sm_100"};
    km_check_causal_attention(&rig);
    km_check_windowed_attention(&rig);
    km_check_attention_with_holes(&rig);
    km_check_additive_attention(&rig);
    km_check_attention_scales(&rig);
}

Test(emulated_attention, a_window_whose_rows_start_their_segments_apart) {
    km_check_windowed_attention(&(km_attention_rig){KMINT_BF16, 1, 1, 8, 8, 1040, run, "sm_100"});
}

Test(emulated_attention, mfma) {
    const km_attention_rig rig = {KMINT_F16, 4, 2, 32, 24, 70, run, "gfx942"};
    km_check_causal_attention(&rig);
    km_check_attention_with_holes(&rig);
}

Test(emulated_attention, fma_with_warps_of_32) {
    km_check_causal_attention(&(km_attention_rig){KMINT_F32, 3, 1, 20, 12, 70, run, "sm_86"});
}

Test(emulated_attention, fma_with_warps_of_64_and_odd_head_sizes) {
    km_check_windowed_attention(&(km_attention_rig){KMINT_F32, 2, 2, 7, 255, 50, run, "gfx90a"});
}
