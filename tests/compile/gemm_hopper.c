/* The Hopper GEMM's variants compile without spills or serialised wgmma, to the instructions that they mean.
 */
#include "base/dtype.h"
#include "ops/experts/experts.h"
#include "support/compiled.h"

#include <string.h>

/* Arguments that are left out stand for a packed BF16 linear layer. */
typedef struct variant {
    int64_t m, n, k, batch;
    kmint_dtype a, b, out;
    bool block_scales, a_transposed, b_transposed, open, unaligned;
    bool gate, grouped, gather;
    km_packing packing;
} variant;

static int constant(const km_recipe *recipe, const char *name) {
    const kmint_constant *found = recipe->constants;
    while (found->name && strcmp(found->name, name) != 0)
        found++;
    cr_assert(found->name, "the recipe lacks %s", name);
    return (int)found->value;
}

static int occurrences(const char *text, const char *word) {
    int count = 0;
    for (text = strstr(text, word); text; text = strstr(text + 1, word))
        count++;
    return count;
}

static void assert_compiles(variant v) {
    const kmint_dtype a = v.a ? v.a : KMINT_BF16;
    const bool fp8 = km_dtype_is_fp8(a);
    const km_problem problem = km_gemm_problem(&(km_gemm_shape){
        .batch = v.batch,
        .m = v.m,
        .n = v.n,
        .k = v.k,
        .a = a,
        .b = v.b ? v.b : a,
        .out = v.out ? v.out : km_gemm_default_out(a),
        .scaling = v.block_scales ? KM_SCALING_BLOCK : KM_SCALING_NONE,
        .a_k_major = !v.a_transposed,
        .b_k_major = !v.b_transposed,
        .open = v.open,
        .unaligned = v.unaligned,
        .activation = v.gate,
        .grouped = v.grouped,
        .gather = v.gather,
        .packing = v.packing,
    });
    const km_arch *arch = NULL;
    km_recipe recipe = {0};
    KM_ASSERT_OK(km_arch_find("sm_90a", &arch));
    KM_ASSERT_OK(km_op_at((km_op_id)problem.op)->choose(&problem, arch, &recipe));
    km_compiled compiled = km_compile_recipe(&recipe, arch);
    km_buffer listing = km_disassemble(&compiled);
    const char *text = km_buffer_text(&listing);
    cr_expect(v.unaligned || strstr(text, "UTMALDG"), "%s does not use TMA", compiled.name);

    /* ptxas 13.0 can mistake one wgmma's results for the next one's. It then drops the first, and leaves an
     * empty one in its place. */
    const int found = occurrences(text, fp8 ? "QGMMA" : "HGMMA");
    const int per_block = constant(&recipe, "FLEXIBLE") ? 2 : 4; /* wide ones loop over a pair */
    const int passes = v.packing.format && constant(&recipe, "TILE_P") == 16 ? 2 : 1; /* of one loop */
    const int per_stage = per_block * constant(&recipe, "K_BLOCKS") * constant(&recipe, "MMAS") / passes;
    cr_assert(found > 0 && found % per_stage == 0, "%s has %d wgmma, but a stage takes %d", compiled.name,
              found, per_stage);
    cr_expect(!strstr(text, "GMMA.64x8x16.F16 RZ"), "%s has an empty wgmma", compiled.name);

    /* Descriptors that leave the uniform registers must be moved back before each wgmma, which stalls it. */
    const char *first = strstr(text, "GMMA"), *moved = strstr(first, "R2UR");
    cr_expect(!moved || moved > strstr(first, "gsb0"), "%s moves registers between its wgmma", compiled.name);
    km_buffer_free(&listing);
    km_compiled_free(&compiled);
}

#define COMPILES(name, ...)                                                                                  \
    Test(gemm_hopper, name) {                                                                                \
        assert_compiles((variant){__VA_ARGS__});                                                             \
    }

COMPILES(one_token, 1, 4096, 4096, .batch = 1)
COMPILES(decode, 64, 28672, 4096, .batch = 1)
COMPILES(prefill, 4096, 4096, 4096, .batch = 1)
COMPILES(flexible_and_narrow, 1024, 1280, 8192, .batch = 1)
COMPILES(router, 256, 256, 7168, .out = KMINT_F32)
COMPILES(f16_prefill_with_tails, 4096, 50257, 2888, .a = KMINT_F16, .out = KMINT_F32)
COMPILES(row_major_weight, 16, 4096, 4096, .b_transposed = true)
COMPILES(weight_gradient, 4096, 4096, 4096, .a_transposed = true, .b_transposed = true, .open = true)
COMPILES(unaligned, 1, 1, 1, .unaligned = true)
COMPILES(unaligned_to_f32, 1, 1, 1, .out = KMINT_F32, .unaligned = true)
COMPILES(fp8_batched, 32, 512, 128, 16, .a = KMINT_E4M3)
COMPILES(fp8_one_stage_of_k, 600, 512, 128, 16, .a = KMINT_E4M3)
COMPILES(fp8_one_stage_to_f32, 4096, 52608, 128, .a = KMINT_E4M3, .out = KMINT_F32)
COMPILES(fp8_attention_prefill, 256, 512, 128, 128, .a = KMINT_E4M3)
COMPILES(fp8_prefill, 4096, 4096, 4096, .a = KMINT_E5M2, .b = KMINT_E4M3, .out = KMINT_F16)
COMPILES(fp8_blocks_decode, 64, 2112, 7168, .a = KMINT_E4M3, .block_scales = true)
COMPILES(fp8_blocks_prefill, 4096, 7168, 2048, .a = KMINT_E4M3, .block_scales = true)
COMPILES(fp8_blocks_open, 1, 4096, 400, .a = KMINT_E4M3, .out = KMINT_F32, .block_scales = true, .open = true)
COMPILES(fp8_blocks_unaligned, 1, 1, 1, .a = KMINT_E4M3, .block_scales = true, .unaligned = true)
COMPILES(gate_decode, 1, 28672, 4096, .gate = true)
COMPILES(gate_prefill, 4096, 28672, 4096, .gate = true)
COMPILES(gate_prefill_to_f32, 4096, 28672, 4096, .out = KMINT_F32, .gate = true)
COMPILES(gate_fp8_blocks, 4096, 4608, 7168, .a = KMINT_E4M3, .block_scales = true, .gate = true)

#define FIRST_PRODUCT .gate = true, .grouped = true, .gather = true
COMPILES(experts_one_token, 8, 512, 7168, 256, FIRST_PRODUCT)
COMPILES(experts_prefill, 32768, 1536, 2048, 128, FIRST_PRODUCT)
COMPILES(experts_unaligned, 1, 2, 1, 1, .unaligned = true, FIRST_PRODUCT)
COMPILES(experts_fp8_decode, 4096, 1536, 2048, 128, .a = KMINT_E4M3, .block_scales = true, FIRST_PRODUCT)
COMPILES(experts_fp8_prefill, 32768, 1536, 2048, 128, .a = KMINT_E4M3, .block_scales = true, FIRST_PRODUCT)
COMPILES(experts_fp8_rows_prefill, 32768, 1536, 2048, 128, .a = KMINT_E4M3, FIRST_PRODUCT)
COMPILES(experts_fp8_unaligned, 1, 256, 256, 1, .a = KMINT_E4M3, .block_scales = true, .unaligned = true,
         FIRST_PRODUCT)
COMPILES(grouped_long_groups, 8192, 4096, 14336, 8, .b_transposed = true, .grouped = true)
COMPILES(grouped_fp8_prefill, 32768, 7168, 256, 256, .a = KMINT_E4M3, .block_scales = true, .grouped = true)

COMPILES(int4_one_token, 1, 4096, 4096, .packing = {KMINT_WEIGHT_INT4, 128})
COMPILES(int4_prefill, 1024, 28672, 4096, .a = KMINT_F16, .gate = true,
         .packing = {KMINT_WEIGHT_INT4_ZEROS, 128})
COMPILES(nvfp4_narrow_layer, 16, 1280, 8192, .packing = {KMINT_WEIGHT_NVFP4, 16})
COMPILES(int4_experts_one_token, 8, 512, 7168, 512, .packing = {KMINT_WEIGHT_INT4_ZEROS, 32}, FIRST_PRODUCT)
COMPILES(nvfp4_unaligned, 1, 16, 16, .unaligned = true, .packing = {KMINT_WEIGHT_NVFP4, 16})
COMPILES(mxfp4_experts_decode, 256, 5760, 2880, 128, .packing = {KMINT_WEIGHT_MXFP4, 32}, FIRST_PRODUCT)
COMPILES(int4_experts_prefill, 32768, 7168, 256, 384, .grouped = true, .packing = {KMINT_WEIGHT_INT4, 32})
