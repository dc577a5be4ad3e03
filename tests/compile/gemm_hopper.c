/* The Hopper GEMM's variants compile without spills or serialised wgmma, to the instructions that they mean.
 */
#include "base/dtype.h"
#include "ops/gemm.h"
#include "support/compiled.h"

#include <string.h>

/* Arguments that are left out stand for a packed BF16 linear layer. */
typedef struct variant {
    int64_t m, n, k, batch;
    kmint_dtype a, b, out;
    bool block_scales, a_transposed, b_transposed, open, unaligned;
} variant;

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
    });
    km_compiled compiled = km_compile_problem(&problem, "sm_90a");
    km_buffer listing = km_disassemble(&compiled);
    const char *text = km_buffer_text(&listing);
    cr_expect(strstr(text, fp8 ? "QGMMA" : "HGMMA"), "%s has no wgmma", compiled.name);
    cr_expect(v.unaligned || strstr(text, "UTMALDG"), "%s does not use the copy engine", compiled.name);
    /* ptxas 13.0 can mistake one wgmma's results for the next one's. It then leaves this in the first's
     * place. */
    cr_expect(!strstr(text, "GMMA.64x8x16.F16 RZ"), "%s has lost a wgmma", compiled.name);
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
COMPILES(router, 256, 256, 7168, .out = KMINT_F32)
COMPILES(f16_prefill_with_tails, 4096, 50257, 2888, .a = KMINT_F16, .out = KMINT_F32)
COMPILES(row_major_weight, 16, 4096, 4096, .b_transposed = true)
COMPILES(weight_gradient, 4096, 4096, 4096, .a_transposed = true, .b_transposed = true, .open = true)
COMPILES(unaligned, 1, 1, 1, .unaligned = true)
COMPILES(fp8_batched, 32, 512, 128, 16, .a = KMINT_E4M3)
COMPILES(fp8_one_stage_of_k, 600, 512, 128, 16, .a = KMINT_E4M3)
COMPILES(fp8_prefill, 4096, 4096, 4096, .a = KMINT_E5M2, .b = KMINT_E4M3, .out = KMINT_F16)
COMPILES(fp8_blocks_decode, 64, 2112, 7168, .a = KMINT_E4M3, .block_scales = true)
COMPILES(fp8_blocks_prefill, 4096, 7168, 2048, .a = KMINT_E4M3, .block_scales = true)
COMPILES(fp8_blocks_open, 1, 4096, 400, .a = KMINT_E4M3, .out = KMINT_F32, .block_scales = true, .open = true)
COMPILES(fp8_blocks_unaligned, 1, 1, 1, .a = KMINT_E4M3, .block_scales = true, .unaligned = true)
