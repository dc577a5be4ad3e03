/* FP8's accuracy and its scales. */
#include "base/dtype.h"
#include "base/util.h"
#include "gemm_rig.h"
#include "support/numbers.h"

#include <math.h>

/* Same-sign inputs are the hard case: each step of the short accumulator then truncates the same way. */
static void expect_accurate_at_every_k(dtypes types) {
    static const int64_t ks[] = {16,   32,   48,   128,  144,  512,  1040, 1536,
                                 2047, 2048, 2064, 4095, 4096, 4112, 16384};
    types.out = KMINT_F32;
    for (ref_values values = REF_NORMAL; values <= REF_SAME_SIGN; values++) {
        float c = 0;
        for (size_t i = 0; i < KM_COUNT(ks); i++)
            c = fmaxf(c,
                      expect_accurate((product){256, 512, ks[i], .types = types, .values = values,
                                                .a_layout = PADDED, .b_layout = PADDED, .open_shape = true}));
        cr_log_info("%s by %s, %s inputs: c = %.2e", km_dtype_name(types.a), km_dtype_name(types.b),
                    values == REF_NORMAL ? "normal" : "same-sign", c);
    }
}

Test(gemm_fp8, every_pairing_is_accurate_at_every_k) {
    rig_start();
    for (kmint_dtype a = KMINT_E4M3; a <= KMINT_E5M2; a++)
        for (kmint_dtype b = KMINT_E4M3; b <= KMINT_E5M2; b++) {
            expect_accurate_at_every_k((dtypes){a, b, .scaling = PER_ROW_AND_COLUMN});
            expect_accurate_at_every_k((dtypes){a, b, .scaling = PER_BLOCK});
        }
}

Test(gemm_fp8, every_scaling_with_every_output_dtype) {
    rig_start();
    for (scaling kind = PER_TENSOR; kind <= PER_BLOCK; kind++)
        for (kmint_dtype out = KMINT_F32; out <= KMINT_BF16; out++)
            for (int64_t m = 5; m < 1000; m *= 150)
                expect_accurate((product){m, 1000, 400, .batch = 2, .small_layout = OFFSET,
                                          .types = {KMINT_E4M3, .out = out, .bias = out, .scaling = kind}});
}

Test(gemm_fp8, the_check_catches_swapped_and_doubled_scales) {
    enum { SIDE = 128, NEARLY_ALL = SIDE * SIDE * 9 / 10 };
    rig_start();
    rig made = rig_run((product){SIDE, SIDE, 256, .types = {KMINT_E4M3, .scaling = PER_ROW_AND_COLUMN}});
    made.args.a_scale.data = made.operands[ROLE_B_SCALE].fill.to.data;
    made.args.b_scale.data = made.operands[ROLE_A_SCALE].fill.to.data;
    rig_launch(&made, NULL);
    cr_expect_gt(rig_measure(&made).wrong, NEARLY_ALL);

    made = rig_make((product){SIDE, SIDE, 256, .types.a = KMINT_E4M3});
    rig_set_bits(&made, ROLE_A_SCALE, 0, 0, km_encode(KMINT_F32, 2));
    rig_launch(&made, NULL);
    rig_set_bits(&made, ROLE_A_SCALE, 0, 0, km_encode(KMINT_F32, 1));
    cr_expect_gt(rig_measure(&made).wrong, NEARLY_ALL);
}

Test(gemm_fp8, a_graph_reads_the_scales_at_each_replay) {
    kmint_context *context = rig_start();
    void *stream = km_gpu_stream();
    for (scaling kind = PER_TENSOR; kind <= PER_BLOCK; kind++) {
        rig made = rig_make((product){32, 512, 256, .batch = 16, .types = {KMINT_E4M3, .scaling = kind},
                                      .small_layout = OFFSET});
        const kmint_gemm_args *args = &made.args;
        km_gpu_capture_begin(stream);
        KM_ASSERT_OK(
            kmint_bmm_fp8(context, args->a, args->b, args->a_scale, args->b_scale, args->out, stream));
        void *graph = km_gpu_capture_end(stream);
        for (role changed = ROLE_A_SCALE; changed <= ROLE_B_SCALE; changed++) {
            made.operands[changed].fill.seed += 500;
            rig_fill(&made.operands[changed].fill, stream);
            km_gpu_graph_launch(graph, stream);
            rig_expect_accurate(&made);
        }
        rig_free(&made);
    }
}
