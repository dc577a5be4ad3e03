/* Attention's kernels compile to their matrix instructions, and those nearest the limit of registers do not
 * spill. */
#include "ops/attention/attention.h"

#include "support/compiled.h"
#include "support/hiprtc.h"

static void check(const char *target, int32_t size, kmint_dtype dtype, kmint_dtype mask,
                  km_attention_kernel kernel, const char *instructions) {
    const km_problem problem = {KM_OP_ATTENTION_PART,
                                {[KM_ATTENTION_HEAD_SIZE] = size,
                                 [KM_ATTENTION_VALUE_SIZE] = size,
                                 [KM_ATTENTION_DTYPE] = dtype,
                                 [KM_ATTENTION_MASK_DTYPE] = mask,
                                 [KM_ATTENTION_KERNEL] = kernel}};
    km_compiled compiled = km_compile_problem(&problem, target);
    km_assert_instructions(&compiled, instructions);
    km_compiled_free(&compiled);
}

Test(attention, nvidia) {
    check("sm_90a", 128, KMINT_BF16, KMINT_BOOL, KM_ATTENTION_TALL_TILES, "HMMA.16816.F32.BF16 LDSM LDGSTS");
    check("sm_90a", 256, KMINT_F16, KMINT_F32, KM_ATTENTION_TALL_TILES, "HMMA.16816.F32 LDSM LDGSTS");
    check("sm_90a", 128, KMINT_BF16, KMINT_BF16, KM_ATTENTION_SHORT_TILES, "HMMA.16816.F32.BF16 LDSM LDGSTS");
    check("sm_89", 128, KMINT_F16, KMINT_F16, KM_ATTENTION_TALL_TILES, "HMMA.16816.F32 LDSM LDGSTS");
    check("sm_86", 128, KMINT_F32, KMINT_DTYPE_NONE, KM_ATTENTION_TALL_TILES, "FFMA LDS.128 LDGSTS");
}

Test(attention, hopper) {
    const kmint_dtype none = KMINT_DTYPE_NONE;
    check("sm_90a", 128, KMINT_BF16, none, KM_ATTENTION_TALL_TILES,
          "HGMMA.64x128x16.F32.BF16 UTMALDG LDGSTS");
    check("sm_90a", 128, KMINT_F16, none, KM_ATTENTION_SHORT_TILES, "HMMA.16816.F32 LDSM UTMALDG LDGSTS");
}

Test(attention, amd) {
    km_need_hiprtc();
    check("gfx942", 128, KMINT_BF16, KMINT_BOOL, KM_ATTENTION_TALL_TILES, "v_mfma_f32_16x16x16_bf16");
    check("gfx90a", 256, KMINT_F32, KMINT_F32, KM_ATTENTION_SHORT_TILES, "ds_read_b128");
    check("gfx942", 128, KMINT_BF16, KMINT_BOOL, KM_ATTENTION_ORDER, "ds_add_rtn_u32");
    check("gfx942", 128, KMINT_BF16, KMINT_BOOL, KM_ATTENTION_SPANS, "global_load_dwordx4");
}
