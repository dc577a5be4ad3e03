/* Every op compiles for every target, with the real compilers, without spills or scratch memory, and GEMM to
 * its matrix instructions. An op joins by a manifest in entries/. */
#include "base/dtype.h"
#include "base/util.h"
#include "jit/user/source.h"
#include "manifest/manifest.h"
#include "ops/gemm/gemm.h"
#include "support/calls.h"
#include "support/compiled.h"
#include "support/hiprtc.h"

#include <glob.h>
#include <string.h>

typedef struct target {
    const char *name;
    kmint_dtype fp8;
    const char *bf16_words, *fp8_words; /* in the disassembly */
    km_gemm_shape other; /* one more form of GEMM, so that between them the targets cover many */
    const char *other_words;
} target;

/* Only the newest architectures may be unknown to the installed compiler. */
static const km_arch *need_compiler(const char *name) {
    const km_arch *arch;
    KM_ASSERT_OK(km_arch_find(name, &arch));
    if (arch->vendor == KM_AMD)
        km_need_hiprtc();
    const kmint_constant value = {"VALUE", 1};
    const kmint_kernel_source source = km_small_kernel(&value);
    km_unit unit;
    km_buffer code = {0}, log = {0};
    KM_ASSERT_OK(km_unit_from_source(&source, arch, &unit));
    const kmint_status status = km_compiler_for(arch->vendor)->compile(&unit, &code, &log);
    km_unit_free(&unit);
    km_buffer_free(&code);
    km_buffer_free(&log);
    if (status == KMINT_OK)
        return arch;
    KM_ASSERT_FAILS(status, KMINT_ERROR_COMPILE, "; install a newer one");
    cr_assert(arch->version == 0x950 || (arch->vendor == KM_NVIDIA && arch->version >= 100), "%s",
              kmint_last_error());
    cr_skip_test("the installed compiler does not know %s", name);
    return NULL;
}

static void check(const char *name, km_problem problem, const char *words) {
    km_compiled compiled = km_compile_problem(&problem, name);
    if (words)
        km_assert_instructions(&compiled, words);
    km_compiled_free(&compiled);
}

static km_gemm_shape layer(kmint_dtype dtype, int64_t m) {
    return (km_gemm_shape){.batch = 1,
                           .m = m,
                           .n = 4096,
                           .k = 4096,
                           .a = dtype,
                           .b = dtype,
                           .out = km_gemm_default_out(dtype),
                           .a_k_major = true,
                           .b_k_major = true};
}

static km_gemm_shape transposed(km_gemm_shape shape) {
    shape.a_k_major = shape.b_k_major = false;
    shape.open = true;
    return shape;
}

static km_gemm_shape unaligned(kmint_dtype dtype) {
    km_gemm_shape shape = layer(dtype, 0);
    shape.unaligned = true;
    return shape;
}

static km_workload read_entries(void) {
    km_workload workload = {0};
    glob_t files;
    cr_assert_eq(glob(KM_SOURCE_DIR "/tests/compile/entries/*.json", 0, NULL, &files), 0);
    for (size_t i = 0; i < files.gl_pathc; i++)
        KM_ASSERT_OK(km_manifest_read(files.gl_pathv[i], &workload));
    globfree(&files);
    return workload;
}

static kmint_status collect(const km_problem *problem, void *problems) {
    km_buffer_append(problems, problem, sizeof *problem);
    return km_buffer_status(problems);
}

/* One problem of each entry. Each target takes another, so that between them they cover many. */
static void check_entries(const km_arch *arch) {
    size_t turn = 0;
    while (km_arch_at(turn) != arch)
        turn++;
    km_workload workload = read_entries();
    for (const km_problem *entry = workload.entries; entry < workload.entries + workload.entry_count;
         entry++) {
        km_buffer problems = {0};
        KM_ASSERT_OK(km_op_at((km_op_id)entry->op)->expand(entry, collect, &problems));
        const size_t count = problems.size / sizeof *entry;
        check(arch->name, ((const km_problem *)problems.data)[turn * 7 % count], NULL);
        km_buffer_free(&problems);
    }
    km_workload_free(&workload);
}

static void check_target(target t) {
    const km_arch *arch = need_compiler(t.name);
    const km_compiler_info *compiler;
    KM_ASSERT_OK(km_compiler_for(arch->vendor)->open(&compiler));
    km_gemm_shape shape = layer(KMINT_BF16, 4096);
    check(t.name, km_gemm_problem(&shape), t.bf16_words);
    shape = layer(KMINT_F32, 64);
    check(t.name, km_gemm_problem(&shape), NULL);
    shape = layer(t.fp8, 32);
    shape.scaling = KM_SCALING_BLOCK;
    if (arch->version != 89 || compiler->version >= 12040) /* older ones lack its instruction */
        check(t.name, km_gemm_problem(&shape), t.fp8_words);
    shape = layer(KMINT_BF16, 0);
    shape.tiny = shape.unaligned = true;
    check(t.name, km_gemm_problem(&shape), NULL);
    check(t.name, km_gemm_problem(&t.other), t.other_words);
    check_entries(arch);
}

Test(targets, sm_90a) {
    check_entries(need_compiler("sm_90a"));
}

#define BF16_MMA "HMMA.16816.F32.BF16 LDSM LDGSTS"

Test(targets, sm_80) {
    check_target((target){"sm_80", KMINT_E4M3, BF16_MMA, "HMMA.16816.F32", layer(KMINT_BF16, 1), BF16_MMA});
}

Test(targets, sm_86) {
    check_target((target){"sm_86", KMINT_E5M2, BF16_MMA, "HMMA.16816.F32", transposed(layer(KMINT_F16, 4096)),
                          "HMMA.16816.F32 LDSM.16.MT88"});
}

Test(targets, sm_89) {
    check_target((target){"sm_89", KMINT_E4M3, BF16_MMA, "QMMA.16832.F32.E4M3", unaligned(KMINT_BF16),
                          "HMMA.16816.F32.BF16"});
}

/* ptxas itself widens FP8 for this one's mma.sync. */
Test(targets, sm_100) {
    check_target((target){"sm_100", KMINT_E4M3, BF16_MMA, "HMMA.16816.F32", layer(KMINT_F32, 4096), "FFMA"});
}

Test(targets, sm_120) {
    check_target((target){"sm_120", KMINT_E5M2, BF16_MMA, "QMMA.16832.F32.E5M2",
                          transposed(layer(KMINT_E4M3, 4096)), "QMMA.16832.F32.E4M3"});
}

Test(targets, gfx90a) {
    check_target((target){"gfx90a", KMINT_E4M3, "v_mfma_f32_16x16x16bf16_1k", "v_mfma_f32_16x16x16bf16_1k",
                          unaligned(KMINT_F16), "v_mfma_f32_16x16x4f32"});
}

Test(targets, gfx942) {
    check_target((target){"gfx942", KMINT_E4M3FNUZ, "v_mfma_f32_16x16x16_bf16", "v_mfma_f32_16x16x32_fp8_fp8",
                          transposed(layer(KMINT_F16, 16)), "v_mfma_f32_16x16x16_f16"});
}

Test(targets, gfx950) {
    check_target((target){"gfx950", KMINT_E4M3, "v_mfma_f32_16x16x16_bf16", "v_mfma_f32_16x16x32_fp8_fp8",
                          layer(KMINT_F16, 16), "v_mfma_f32_16x16x16_f16"});
}
