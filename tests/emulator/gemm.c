/* The mma.sync, MFMA and FP32 kernels on the emulator: right against FP64, and the same bits in every form.
 */
#include "gemm_rig.h"

#include "base/util.h"
#include "ops/gemm/gemm.h"

#include <stdlib.h>
#include <string.h>

enum { AS_CALLED, MIDDLING, LARGEST };

/* Gets a small product the recipe of a large one. */
static void enlarge(km_problem *problem, int how) {
    if (how == AS_CALLED)
        return;
    problem->field[KM_GEMM_M] = how == LARGEST ? KM_GEMM_LARGEST_M : 64;
    problem->field[KM_GEMM_BATCH] = how == LARGEST ? 128 : 32;
}

typedef struct form {
    int m, size;
    gemm_layout a, b, out;
    bool open_shape;
} form;

/* The first has the most rows. */
static const form forms[] = {
    {133, LARGEST, K_MAJOR, K_MAJOR, K_MAJOR, false},    {1, AS_CALLED, K_MAJOR, K_MAJOR, SCATTERED, false},
    {19, AS_CALLED, MN_MAJOR, MN_MAJOR, MN_MAJOR, true}, {5, AS_CALLED, SCATTERED, MN_MAJOR, K_MAJOR, false},
    {67, MIDDLING, K_MAJOR, MN_MAJOR, K_MAJOR, false},   {35, LARGEST, MN_MAJOR, K_MAJOR, SCATTERED, false},
};

enum { ALL_FORMS = KM_COUNT(forms), TWO_FORMS = 2, FOUR_FORMS = 4 };

/* Runs the first `count` forms in both orders. */
static void check_forms(const char *target, gemm_case c, size_t count) {
    c.batch = 1;
    c.n = 139;
    c.specials = true;
    uint32_t *expected = NULL;
    for (size_t i = 0; i < 2 * count; i++) {
        const form *f = &forms[i / 2];
        c.m = f->m;
        c.a_layout = f->a;
        c.b_layout = f->b;
        c.out_layout = f->out;
        c.open_shape = f->open_shape;
        const gemm_result result = gemm_emulate(&c, (km_emulation){target, i % 2, enlarge, f->size, NULL});
        cr_expect_eq(result.wrong, 0, "%s, form %zu, order %zu: %d wrong", target, i / 2, i % 2,
                     result.wrong);
        if (!expected) {
            expected = result.bits;
            continue;
        }
        cr_expect_arr_eq(result.bits, expected, (size_t)c.m * (size_t)c.n * sizeof *expected,
                         "%s, form %zu, order %zu: other bits than the first form's", target, i / 2, i % 2);
        free(result.bits);
    }
    free(expected);
}

static gemm_case plain(kmint_dtype dtype, kmint_dtype out, kmint_dtype bias, int k) {
    return (gemm_case){.k = k, .a = dtype, .b = dtype, .out = out, .bias = bias};
}

static gemm_case fp8(kmint_dtype a, kmint_dtype b, gemm_scales scales) {
    return (gemm_case){.k = 275, .a = a, .b = b, .out = KMINT_F32, .scales = scales};
}

Test(emulated_gemm, bf16_on_mma_sync) {
    check_forms("sm_80", plain(KMINT_BF16, KMINT_F32, KMINT_F32, 275), ALL_FORMS);
}

Test(emulated_gemm, bf16_on_mfma) {
    check_forms("gfx942", plain(KMINT_BF16, KMINT_BF16, KMINT_BF16, 275), ALL_FORMS);
}

Test(emulated_gemm, f16) {
    check_forms("sm_120", plain(KMINT_F16, KMINT_F16, KMINT_F16, 72), TWO_FORMS);
    check_forms("gfx950", plain(KMINT_F16, KMINT_F32, KMINT_DTYPE_NONE, 72), 1);
    check_forms("gfx90a", plain(KMINT_F16, KMINT_F32, KMINT_DTYPE_NONE, 72), TWO_FORMS);
}

Test(emulated_gemm, f32_is_one_chain) {
    check_forms("sm_90a", plain(KMINT_F32, KMINT_F32, KMINT_F32, 101), ALL_FORMS);
    check_forms("gfx90a", plain(KMINT_F32, KMINT_F32, KMINT_DTYPE_NONE, 101), FOUR_FORMS);
}

/* Gets a product the recipe of a batch that has one for nearly every multiprocessor. */
static void fill_the_gpu(km_problem *problem, int batch) {
    problem->field[KM_GEMM_BATCH] = batch;
}

/* Each size is a little short of the tile that it then gets. */
Test(emulated_gemm, f32_in_tiles_of_every_kind) {
    static const int sizes[][2] = {{3, 13}, {29, 21}, {61, 37}, {61, 93}, {61, 125}, {125, 77}, {125, 157}};
    for (size_t i = 0; i < KM_COUNT(sizes); i++) {
        gemm_case c = plain(KMINT_F32, KMINT_F32, KMINT_DTYPE_NONE, i % 2 ? 100 : 101);
        c.batch = 1;
        c.m = sizes[i][0];
        c.n = sizes[i][1];
        const gemm_result result = gemm_emulate(&c, (km_emulation){"sm_90a", i % 2, fill_the_gpu, 128, NULL});
        cr_expect_eq(result.wrong, 0, "%d by %d: %d wrong", c.m, c.n, result.wrong);
        free(result.bits);
    }
}

Test(emulated_gemm, fp8_on_mma_sync) {
    check_forms("sm_89", fp8(KMINT_E4M3, KMINT_E5M2, PER_BLOCK), FOUR_FORMS);
}

Test(emulated_gemm, fp8_with_a_single_block_of_k) {
    gemm_case c = fp8(KMINT_E4M3, KMINT_E4M3, PER_BLOCK);
    c.k = 100;
    c.bias = KMINT_F16;
    check_forms("sm_120", c, 1);
}

Test(emulated_gemm, fp8_widened_for_mma_sync) {
    check_forms("sm_80", fp8(KMINT_E4M3, KMINT_E5M2, PER_ROW), TWO_FORMS);
    check_forms("sm_86", fp8(KMINT_E5M2, KMINT_E4M3, PER_TENSOR), 1);
}

Test(emulated_gemm, fp8_on_mfma) {
    check_forms("gfx942", fp8(KMINT_E4M3FNUZ, KMINT_E5M2FNUZ, PER_BLOCK), FOUR_FORMS);
    check_forms("gfx950", fp8(KMINT_E5M2, KMINT_E4M3, PER_ROW), 1);
}

Test(emulated_gemm, fp8_of_the_other_kind_is_not_misread) {
    check_forms("gfx942", fp8(KMINT_E4M3, KMINT_E5M2, PER_TENSOR), TWO_FORMS);
    check_forms("gfx90a", fp8(KMINT_E5M2FNUZ, KMINT_E4M3FNUZ, PER_ROW), 1);
}

/* One open-shape kernel serves all these. The long K takes every slot of the ring round more than once. */
Test(emulated_gemm, batches_and_every_length_of_k) {
    static const int depths[] = {1, 8, 255, 256, 257, 9000, 0};
    static const char *const targets[] = {"sm_100", "gfx90a"};
    for (size_t i = 0; i < KM_COUNT(targets) * KM_COUNT(depths) * 2; i++) {
        gemm_case c = plain(KMINT_BF16, KMINT_BF16, KMINT_F32, depths[i / 2 % KM_COUNT(depths)]);
        c.batch = c.m = 3;
        c.n = 21;
        c.open_shape = true;
        const char *target = targets[i / 2 / KM_COUNT(depths)];
        const gemm_result result = gemm_emulate(&c, (km_emulation){.target = target, .reversed = i % 2});
        cr_expect_eq(result.wrong, 0, "%s, K = %d: %d wrong", target, c.k, result.wrong);
        free(result.bits);
    }
}

static void choose_tiny(km_problem *problem, int is_tiny) {
    problem->field[KM_GEMM_UNALIGNED] = true;
    problem->field[KM_GEMM_TINY] = is_tiny;
}

Test(emulated_gemm, tiny_products_have_the_bits_of_tiles) {
    static const int sizes[][3] = {{4, 4, 4}, {19, 3, 3}, {9, 32, 17}, {5, 21, 32}, {3, 5, 0}};
    static const char *const targets[] = {"sm_80", "gfx942"};
    for (size_t i = 0; i < 4 * KM_COUNT(sizes); i++) {
        const kmint_dtype dtype = i & 2 ? KMINT_F32 : KMINT_BF16;
        gemm_case c = plain(dtype, KMINT_F32, dtype, sizes[i / 4][2]);
        c.batch = 3;
        c.m = sizes[i / 4][0];
        c.n = sizes[i / 4][1];
        c.a_layout = c.out_layout = SCATTERED;
        c.b_layout = MN_MAJOR;
        const gemm_result tiled =
            gemm_emulate(&c, (km_emulation){targets[i % 2], false, choose_tiny, 0, NULL});
        const gemm_result tiny =
            gemm_emulate(&c, (km_emulation){targets[i % 2], false, choose_tiny, 1, NULL});
        cr_expect_eq(tiny.wrong, 0, "case %zu: %d wrong", i, tiny.wrong);
        cr_expect_arr_eq(tiny.bits, tiled.bits, (size_t)(c.batch * c.m * c.n) * sizeof *tiny.bits, "case %zu",
                         i);
        free(tiled.bits);
        free(tiny.bits);
    }
}

static int count_wrong(const char *target, km_mutation mutation) {
    gemm_case c = plain(KMINT_BF16, KMINT_BF16, KMINT_DTYPE_NONE, 512);
    c.batch = 1;
    c.m = c.n = 48;
    int wrong = 0;
    for (int order = 0; order < 2; order++) {
        const gemm_result result =
            gemm_emulate(&c, (km_emulation){target, order, enlarge, LARGEST, &mutation});
        wrong += result.wrong;
        free(result.bits);
    }
    return wrong;
}

Test(emulator, finds_a_removed_barrier) {
    cr_assert_gt(count_wrong("gfx942", (km_mutation){"gemm/portable/kernel.cuh",
                                                     "sync_jobs();\n        free_slot", "free_slot"}),
                 0);
}

Test(emulator, finds_a_copy_that_is_not_awaited) {
    cr_assert_gt(count_wrong("sm_80", (km_mutation){"gemm/portable/kernel.cuh", "copies<PENDING>",
                                                    "copies<PENDING + 1>"}),
                 0);
}

Test(emulator, finds_a_wrong_lane_layout) {
    cr_assert_gt(count_wrong("gfx942", (km_mutation){"gemm/portable/mfma.cuh", "lane / 16 * 4 + i",
                                                     "lane / 16 + i * 4"}),
                 0);
}
