/* Packed 4-bit weights in the portable kernels: the bits of the 16-bit product with the expanded weight. */
#include "experts/parts.h"

#include "base/util.h"
#include "ops/gemm/gemm.h"
#include "support/numbers.h"

#include <math.h>
#include <string.h>

TestSuite(emulated_packed, .fini = free_tensors);

typedef struct kind {
    const char *target;
    kmint_dtype dtype;
    kmint_weight_format format;
    int group; /* zero for all of K */
} kind;

/* The same weight in both forms, each [E, N, ...]. */
typedef struct weight {
    kmint_tensor packed, expanded;
} weight;

static kmint_dtype scale_dtype(const kind *of) {
    return of->format == KMINT_WEIGHT_MXFP4   ? KMINT_U8
           : of->format == KMINT_WEIGHT_NVFP4 ? KMINT_E4M3
                                              : of->dtype;
}

static double value_of(const kind *of, int code, int zero, uint32_t scale) {
    static const double e2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    const double fp4 = code & 8 ? -e2m1[code & 7] : e2m1[code];
    if (of->format == KMINT_WEIGHT_MXFP4)
        return scale == 255 ? NAN : ldexp(fp4, (int)scale - 127);
    return (of->format == KMINT_WEIGHT_NVFP4 ? fp4 : code - zero) * km_decode(scale_dtype(of), scale);
}

/* With `extreme`, the rows' scales run through every value of a byte, or of a 16-bit scale's upper byte. */
static uint32_t scale_bits(const kind *of, bool extreme, int64_t row, uint64_t *state) {
    const bool wide = km_dtype_bytes(scale_dtype(of)) == 2;
    if (extreme)
        return (uint32_t)(row % 256) * (wide ? 257 : 1);
    return of->format == KMINT_WEIGHT_MXFP4 ? (uint32_t)km_random_between(state, 120, 125)
                                            : km_encode(scale_dtype(of), km_random_normal(state) / 32);
}

static weight random_weight(const kind *of, int64_t experts, int64_t n, int64_t k, bool extreme) {
    const int64_t rows = experts * n, group = of->group ? of->group : k, groups = k / group;
    const kmint_tensor codes = new_matrix(KMINT_U8, rows, k / 2), zeros = new_matrix(KMINT_U8, rows, groups);
    const kmint_tensor scales = new_matrix(scale_dtype(of), rows, groups),
                       values = new_matrix(of->dtype, rows, k);
    const bool has_zeros = of->format == KMINT_WEIGHT_INT4_ZEROS;
    const size_t scale_bytes = (size_t)km_dtype_bytes(scales.dtype);
    uint64_t state = (uint64_t)k;
    for (int64_t i = 0; i < rows * groups; i++) {
        const uint32_t scale = scale_bits(of, extreme, i / groups, &state);
        const int zero = has_zeros ? (int)(km_random(&state) % 16) : 8;
        memcpy((char *)scales.data + (size_t)i * scale_bytes, &scale, scale_bytes);
        ((uint8_t *)zeros.data)[i] = (uint8_t)zero;
        for (int64_t at = i * group; at < (i + 1) * group; at += 2) {
            const uint8_t byte = ((uint8_t *)codes.data)[at / 2] = (uint8_t)km_random(&state);
            km_put(values.data, of->dtype, (size_t)at, value_of(of, byte & 15, zero, scale));
            km_put(values.data, of->dtype, (size_t)at + 1, value_of(of, byte >> 4, zero, scale));
        }
    }
    int64_t row_bytes = 0;
    KM_ASSERT_OK(kmint_packed_row_bytes(of->format, of->group, k, &row_bytes));
    const kmint_pack_weight_args args = {
        .size = sizeof args,
        .codes = cut_into(experts, codes),
        .scales = cut_into(experts, scales),
        .zeros = has_zeros ? cut_into(experts, zeros) : (kmint_tensor){0},
        .out = cut_into(experts, new_matrix(KMINT_U8, experts * km_round_up(n, 8), row_bytes)),
        .format = of->format};
    km_emulate(KM_OP_PACK_WEIGHT, &args, (km_emulation){.target = of->target});
    return (weight){args.out, cut_into(experts, values)};
}

static void take_large_tile(km_problem *problem, int unused) {
    (void)unused;
    problem->field[KM_GEMM_M] = KM_GEMM_LARGEST_M;
}

static kmint_tensor only_matrix(kmint_tensor batch) {
    return kmint_matrix(batch.data, batch.dtype, batch.shape[1], batch.shape[2]);
}

/* Runs the call's own kernel, then in reverse order a large tile's, and then the unaligned one. */
static void check_linear(kind of, int64_t n, int64_t k, kmint_activation activation, bool extreme) {
    enum { M = 9 };
    const weight w = random_weight(&of, 1, n, k, extreme);
    const kmint_tensor x = random_matrix(of.dtype, M, k), shifted = new_matrix(of.dtype, 1, M * k + 1);
    memcpy((char *)shifted.data + 2, x.data, (size_t)(M * k * 2));
    const kmint_gemm_args plain = {
        .size = sizeof plain,
        .a = x,
        .b = kmint_transposed(w.expanded),
        .out = new_matrix(activation ? of.dtype : KMINT_F32, M, activation ? n / 2 : n),
        .bias = kmint_vector(random_matrix(of.dtype, 1, n).data, of.dtype, n),
        .activation = activation};
    km_emulate(KM_OP_GEMM, &plain, (km_emulation){.target = of.target});
    for (int run = 0; run < (extreme ? 1 : 3); run++) {
        const kmint_linear_args args = {
            .size = sizeof args,
            .input = run < 2 ? x : kmint_matrix((char *)shifted.data + 2, of.dtype, M, k),
            .weight = only_matrix(w.packed),
            .out = new_matrix(plain.out.dtype, M, plain.out.shape[1]),
            .bias = plain.bias,
            .activation = activation,
            .weight_format = of.format,
            .weight_group = of.group,
            .weight_scale_dtype = scale_dtype(&of)};
        const km_emulation emulation = {of.target, run == 1, .rebucket = run == 1 ? take_large_tile : NULL};
        km_emulate(KM_OP_LINEAR, &args, emulation);
        for (size_t i = 0; i < (size_t)(M * args.out.shape[1]); i++) {
            const double found = km_get(args.out.data, args.out.dtype, i);
            const double wanted = km_get(plain.out.data, plain.out.dtype, i);
            cr_assert(found == wanted || (extreme && isnan(found) && isnan(wanted)),
                      "%s, format %d, run %d: element %zu is %g, not %g", of.target, of.format, run, i, found,
                      wanted);
        }
    }
}

Test(emulated_packed, int4_on_mma_sync) {
    check_linear((kind){"sm_80", KMINT_BF16, KMINT_WEIGHT_INT4, 128}, 43, 640, KMINT_ACTIVATION_NONE, false);
    check_linear((kind){"sm_89", KMINT_F16, KMINT_WEIGHT_INT4_ZEROS, 32}, 48, 288, KMINT_ACTIVATION_SILU,
                 false);
}

Test(emulated_packed, fp4_on_mma_sync) {
    check_linear((kind){"sm_80", KMINT_BF16, KMINT_WEIGHT_MXFP4, 32}, 80, 352, KMINT_ACTIVATION_GPT_OSS,
                 false);
}

Test(emulated_packed, on_mfma) {
    check_linear((kind){"gfx942", KMINT_BF16, KMINT_WEIGHT_NVFP4, 16}, 48, 272, KMINT_ACTIVATION_GELU, false);
    check_linear((kind){"gfx90a", KMINT_F16, KMINT_WEIGHT_INT4_ZEROS, 0}, 21, 208, KMINT_ACTIVATION_NONE,
                 false);
}

Test(emulated_packed, extreme_scales) {
    const kind kinds[] = {{"sm_80", KMINT_BF16, KMINT_WEIGHT_MXFP4, 32},
                          {"sm_80", KMINT_F16, KMINT_WEIGHT_MXFP4, 32},
                          {"sm_80", KMINT_F16, KMINT_WEIGHT_NVFP4, 16},
                          {"sm_80", KMINT_F16, KMINT_WEIGHT_INT4, 0},
                          {"sm_80", KMINT_BF16, KMINT_WEIGHT_INT4_ZEROS, 64}};
    for (size_t i = 0; i < KM_COUNT(kinds); i++)
        check_linear(kinds[i], 256, kinds[i].group ? 128 : 48, KMINT_ACTIVATION_NONE, true);
}

/* The global scales are powers of two, so that the expanded weights can hold them. */
Test(emulated_packed, experts_with_global_scales) {
    enum { EXPERTS = 3, HIDDEN = 80, INTERMEDIATE = 48, TOKENS = 5 };
    const kind of = {"sm_80", KMINT_BF16, KMINT_WEIGHT_NVFP4, 16};
    const weight both[] = {random_weight(&of, EXPERTS, 2 * INTERMEDIATE, HIDDEN, false),
                           random_weight(&of, EXPERTS, HIDDEN, INTERMEDIATE, false)};
    const float factors[EXPERTS] = {0.5F, 1, 4};
    for (const weight *w = both; w < both + 2; w++)
        for (size_t i = 0, each = (size_t)w->expanded.strides[0]; i < EXPERTS * each; i++)
            km_put(w->expanded.data, of.dtype, i, km_get(w->expanded.data, of.dtype, i) * factors[i / each]);
    const int32_t chosen[TOKENS][2] = {{0, 2}, {2, 1}, {2, -1}, {1, 0}, {2, 2}};
    kmint_moe_args args = {.size = sizeof args,
                           .x = random_matrix(of.dtype, TOKENS, HIDDEN),
                           .gate_up = both[0].expanded,
                           .down = both[1].expanded,
                           .weights = random_matrix(KMINT_F32, TOKENS, 2),
                           .experts = kmint_matrix(chosen, KMINT_I32, TOKENS, 2),
                           .out = new_matrix(of.dtype, TOKENS, HIDDEN),
                           .workspace = kmint_vector(new_matrix(KMINT_U8, 1, 8192).data, KMINT_U8, 8192),
                           .activation = KMINT_ACTIVATION_GPT_OSS,
                           .limit = 0.5F};
    const km_emulation emulation = {.target = of.target};
    km_emulate(KM_OP_MOE, &args, emulation);
    const kmint_tensor wanted = args.out;
    args.out = new_matrix(of.dtype, TOKENS, HIDDEN);
    args.gate_up = both[0].packed;
    args.down = both[1].packed;
    args.gate_up_scale = args.down_scale = kmint_vector(factors, KMINT_F32, EXPERTS);
    args.weight_format = of.format;
    km_emulate(KM_OP_MOE, &args, emulation);
    expect_same_bytes(args.out, wanted, "packed experts", emulation);
}
