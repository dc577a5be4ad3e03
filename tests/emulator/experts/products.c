/* The gate's epilogue and the grouped schedule of the portable kernels, in both orders of threads. */
#include "parts.h"

#include "base/util.h"
#include "ops/experts/experts.h"

#include <string.h>

TestSuite(emulated_products, .fini = free_tensors);

enum { RUNS = 4 };

static void take_largest_tile(km_problem *problem, int unused) {
    (void)unused;
    if (problem->op == KM_OP_GROUPED_MATMUL) {
        problem->field[KM_GEMM_M] = INT32_MAX / 2;
    } else {
        problem->field[KM_GEMM_M] = KM_GEMM_LARGEST_M;
        problem->field[KM_GEMM_BATCH] = 128;
    }
}

/* The call's own tile and the largest, each in both orders. */
static km_emulation emulation_of(const setting *s, int run) {
    return (km_emulation){s->target, run % 2, .rebucket = run < 2 ? NULL : take_largest_tile};
}

static void check_gate(const setting *s, int64_t m, int64_t n, int64_t k) {
    const weights w = random_weights(s, 1, n, k);
    const activations a = prepare(s, random_matrix(s->dtype, m, k));
    const kmint_tensor wanted = new_matrix(s->dtype, m, n / 2);
    multiply_by_parts(s, a, &w, 0, wanted);
    for (int run = 0; run < RUNS; run++) {
        const kmint_gemm_args args = {.size = sizeof args,
                                      .a = a.values,
                                      .b = kmint_transposed(w.values),
                                      .out = new_matrix(s->dtype, m, n / 2),
                                      .bias = kmint_vector(w.bias.data, w.bias.dtype, n),
                                      .a_scale = a.scales,
                                      .b_scale = w.scales,
                                      .b_scale_layout = KMINT_SCALE_LAYOUT_NK,
                                      .activation = s->activation};
        const km_emulation emulation = emulation_of(s, run);
        km_emulate(KM_OP_GEMM, &args, emulation);
        expect_same_bytes(args.out, wanted, "a gated product", emulation);
    }
}

typedef struct groups {
    int64_t count, m, n, k;
    const int32_t *given; /* offsets or counts, in or out of range */
    bool counts, gated;
    int64_t expected_rows; /* picks the call's own tile */
} groups;

/* Rows that are in no group keep their bytes of 0xff. */
static kmint_tensor multiply_each_group(const setting *s, const groups *g, activations a, const weights *w) {
    const kmint_tensor out = new_matrix(s->dtype, a.values.shape[0], g->gated ? g->n / 2 : g->n);
    for (int64_t i = 0, end = 0; i < g->count; i++) {
        const int64_t given = km_min(km_max(g->given[i], 0), g->m);
        const int64_t first = g->counts ? i * g->m : end;
        end = g->counts ? first + given : km_max(end, given);
        if (end > first)
            multiply_by_parts(
                s,
                (activations){rows_of(a.values, first, end - first), rows_of(a.scales, first, end - first)},
                w, i, rows_of(out, first, end - first));
    }
    return out;
}

static void check_groups(const setting *s, groups g) {
    const weights w = random_weights(s, g.count, g.n, g.k);
    const activations a = prepare(s, random_matrix(s->dtype, g.counts ? g.count * g.m : g.m, g.k));
    const kmint_tensor wanted = multiply_each_group(s, &g, a, &w);
    const kmint_tensor given = kmint_vector(new_matrix(KMINT_I32, g.count, 1).data, KMINT_I32, g.count);
    memcpy(given.data, g.given, (size_t)g.count * sizeof *g.given);
    for (int run = 0; run < (g.count > 100 ? 2 : RUNS); run++) { /* large tiles are slow to emulate */
        const kmint_tensor out = new_matrix(s->dtype, wanted.shape[0], wanted.shape[1]);
        kmint_grouped_matmul_args args = {.size = sizeof args,
                                          .a = g.counts ? cut_into(g.count, a.values) : a.values,
                                          .b = kmint_transposed(w.values),
                                          .out = g.counts ? cut_into(g.count, out) : out,
                                          .bias = w.bias,
                                          .a_scale = g.counts ? cut_into(g.count, a.scales) : a.scales,
                                          .b_scale = w.scales,
                                          .expected_rows = g.expected_rows,
                                          .activation = g.gated ? s->activation : KMINT_ACTIVATION_NONE};
        *(g.counts ? &args.counts : &args.offsets) = given;
        const km_emulation emulation = emulation_of(s, run);
        km_emulate(KM_OP_GROUPED_MATMUL, &args, emulation);
        expect_same_bytes(out, wanted, g.counts ? "a product with counts" : "a product with offsets",
                          emulation);
    }
}

/* One kernel runs all three. The first leaves rows in no group, and the second names rows past the end. */
static void check_values_out_of_range(const setting *s, int64_t n, int64_t k, bool gated) {
    static const int32_t falling[] = {-5, 3, INT32_MIN, 2, 21, 21}, beyond[] = {1, 26, 4, INT32_MAX, 0, 25};
    check_groups(s, (groups){6, 25, n, k, falling, .gated = gated, .expected_rows = 20});
    check_groups(s, (groups){6, 25, n, k, beyond, .gated = gated, .expected_rows = 20});
    check_groups(s, (groups){6, 3, n, k, (int32_t[]){2, -1, INT32_MAX, 0, 3, 4}, true, gated, 20});
}

/* Each lane has several groups in the schedule's table. With the lowest tile, one has more than a band. */
static void check_many_groups(const setting *s) {
    enum { COUNT = 130, M = 330 };
    int32_t offsets[COUNT];
    for (int i = 0; i < COUNT; i++)
        offsets[i] = i < 70 ? i / 9 : i < COUNT - 1 ? 300 + i / 20 : M;
    check_groups(s, (groups){COUNT, M, 40, 16, offsets, .expected_rows = 1});
}

static void check_half(const setting *s) {
    check_gate(s, 21, 112, 72);
    check_gate(s, 67, 74, 37); /* the unaligned kernel, as in the next */
    check_values_out_of_range(s, 70, 37, true);
    check_many_groups(s);
}

Test(emulated_products, bf16_on_mma_sync) {
    check_half(&(setting){"sm_80", KMINT_BF16, KMINT_BF16, NO_SCALES, KMINT_ACTIVATION_SILU});
}

Test(emulated_products, f16_on_mfma) {
    check_half(&(setting){"gfx90a", KMINT_F16, KMINT_F16, NO_SCALES, KMINT_ACTIVATION_GELU_TANH});
}

Test(emulated_products, exact_gelu_and_clamped_gates) {
    check_gate(&(setting){"sm_80", KMINT_F32, KMINT_F32, NO_SCALES, KMINT_ACTIVATION_GELU}, 9, 48, 20);
    check_gate(&(setting){"gfx90a", KMINT_F16, KMINT_F16, NO_SCALES, KMINT_ACTIVATION_CLAMPED_SILU}, 9, 42,
               101);
    check_gate(&(setting){"sm_89", KMINT_BF16, KMINT_E4M3, PER_BLOCK, KMINT_ACTIVATION_GPT_OSS}, 5, 272, 144);
}

Test(emulated_products, f32) {
    const setting s = {"sm_90a", KMINT_F32, KMINT_F32, NO_SCALES, KMINT_ACTIVATION_GELU_TANH};
    check_gate(&s, 9, 48, 20);
    check_values_out_of_range(&s, 19, 20, false);
}

Test(emulated_products, fp8_with_block_scales_on_mfma) {
    const setting s = {"gfx942", KMINT_BF16, KMINT_E4M3FNUZ, PER_BLOCK, KMINT_ACTIVATION_SILU};
    check_gate(&s, 5, 512, 144);
    check_values_out_of_range(&s, 136, 144, false);
}

Test(emulated_products, fp8_with_row_scales_on_mma_sync) {
    const setting s = {"sm_89", KMINT_F16, KMINT_E4M3, PER_ROW, KMINT_ACTIVATION_SILU};
    check_gate(&s, 11, 80, 144);
    check_values_out_of_range(&s, 48, 144, true);
}
