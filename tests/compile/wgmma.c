/* One kernel can mix widths, dtypes and both places of the first operand. */
#include "ops/wgmma.h"

#include "base/util.h"
#include "support/compiled.h"

static void write_kernel(const km_recipe *recipe, km_buffer *source) {
    (void)recipe;
    static const km_wgmma instructions[] = {
        {64, KMINT_BF16, KMINT_BF16, false}, {64, KMINT_BF16, KMINT_BF16, true},
        {24, KMINT_F16, KMINT_F16, true},    {8, KMINT_E4M3, KMINT_E5M2, true},
        {64, KMINT_BF16, KMINT_BF16, false},
    };
    km_wgmma_write(instructions, KM_COUNT(instructions), source);
    km_buffer_printf(
        source, "%s",
        "struct Params { u64 a, b; u32 (*words)[4]; float *out; };\n"
        "extern \"C\" __global__ void mixed(Params p) {\n"
        "    const u32 *from = p.words[threadIdx.x], words[4] = {from[0], from[1], from[2], from[3]};\n"
        "    float wide[32], narrow[12], fp8[4];\n"
        "    wgmma_begin();\n"
        "    Wgmma<64, BF16, BF16>::multiply_into_new<1, 0>(wide, p.a, p.b);\n"
        "    Wgmma<64, BF16, BF16>::multiply<1>(wide, words, p.b, true);\n"
        "    Wgmma<24, F16, F16>::multiply_into_new(narrow, words, p.b);\n"
        "    Wgmma<8, E4M3, E5M2>::multiply_into_new(fp8, words, p.b);\n"
        "    wgmma_commit();\n"
        "    wgmma_wait<0>();\n"
        "    pin(wide), pin(narrow), pin(fp8);\n"
        "    p.out[threadIdx.x] = wide[31] + narrow[11] + fp8[3];\n"
        "}\n");
}

Test(wgmma, a_kernel_mixes_instructions) {
    const km_arch *arch = NULL;
    KM_ASSERT_OK(km_arch_find("sm_90a", &arch));
    const km_recipe recipe = {.template_name = "primitives/wgmma.cuh",
                              .entry = "mixed",
                              .write_prelude = write_kernel,
                              .block = {.threads = {128, 1, 1}}};
    km_compiled compiled = km_compile_recipe(&recipe, arch);
    km_assert_instructions(&compiled, "HGMMA.64x64x16.F32.BF16 .tnspA .tnspB HGMMA.64x24x16.F32 "
                                      "QGMMA.64x8x32.F32.E4M3.E5M2");
    km_compiled_free(&compiled);
}
