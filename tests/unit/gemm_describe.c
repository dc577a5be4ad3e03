/* What a GEMM call accepts, what it refuses and with which words, and how its tensors are read. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm/gemm.h"
#include "ops/tensor.h"

#include <criterion/criterion.h>
#include <string.h>

enum { M = 64, N = 300, K = 400, BATCH = 5 };

/* Nothing is read or written, so each operand only needs a range of addresses. */
static char *region(int index) {
    return (char *)((uintptr_t)(index + 1) << 40); // NOLINT(performance-no-int-to-ptr)
}

static kmint_tensor scales(int index, int rank, int64_t first, int64_t second, int64_t third) {
    const int64_t inner = rank == 3 ? third : 1;
    return (kmint_tensor){
        region(index), KMINT_F32, rank, {first, second, third}, {rank > 1 ? second * inner : 1, inner, 1}};
}

static kmint_gemm_args product(kmint_dtype dtype) {
    kmint_gemm_args args = {
        .size = sizeof args,
        .a = kmint_matrices(region(0), dtype, BATCH, M, K),
        .b = kmint_transposed(kmint_matrices(region(1), dtype, BATCH, N, K)),
        .out = kmint_matrices(region(2), km_gemm_default_out(dtype), BATCH, M, N),
    };
    if (km_dtype_is_fp8(dtype)) {
        args.a_scale = scales(3, 0, 0, 0, 0);
        args.b_scale = scales(4, 0, 0, 0, 0);
    }
    return args;
}

static km_call accepted(const kmint_gemm_args *args) {
    km_call call;
    cr_assert_eq(km_op_gemm.describe(args, &call), KMINT_OK, "%s", kmint_last_error());
    return call;
}

static km_gemm_shape shape_of(const kmint_gemm_args *args) {
    const km_call call = accepted(args);
    return km_gemm_shape_of(&call.problem);
}

static void expect_refusal(const kmint_gemm_args *args, kmint_status status, const char *message) {
    km_call call;
    cr_expect_eq(km_op_gemm.describe(args, &call), status, "wanted: %s", message);
    cr_expect(strstr(kmint_last_error(), message), "wanted: %s\nfound: %s", message, kmint_last_error());
}

/* Makes one change to a valid call. */
#define REFUSES(dtype, change, status, message)                                                              \
    do {                                                                                                     \
        kmint_gemm_args args = product(dtype);                                                               \
        (change);                                                                                            \
        expect_refusal(&args, KMINT_ERROR_##status, message);                                                \
    } while (0)

Test(gemm_describe, refuses_sizes_that_do_not_match) {
    REFUSES(KMINT_BF16, args.b.shape[1]++, INVALID,
            "gemm: a is [5, 64, 400] but b is [5, 401, 300]; the inner sizes must match");
    REFUSES(KMINT_BF16, args.b.shape[0] = 2, INVALID,
            "b is [2, 400, 300]; the batches must match, or one be 1");
    REFUSES(KMINT_BF16, args.out.shape[0] = 1, INVALID, "it must be [5, 64, 300]");
    REFUSES(KMINT_BF16, args.out.shape[1]--, INVALID, "out is [5, 63, 300]");
    REFUSES(KMINT_BF16, args.out.shape[2]--, INVALID, "out is [5, 64, 299]");
    REFUSES(KMINT_BF16, args.a.rank = 1, INVALID, "a has 1 dimensions");
    REFUSES(KMINT_BF16, args.b.data = NULL, INVALID, "b is [5, 400, 300] but its data is null");
}

Test(gemm_describe, refuses_a_bad_bias) {
    REFUSES(KMINT_BF16, args.bias = kmint_vector(region(5), KMINT_BF16, M), INVALID, "it must be [300]");
    REFUSES(KMINT_BF16, args.bias = kmint_vector(NULL, KMINT_BF16, N), INVALID, "its data is null");
    REFUSES(KMINT_BF16, args.bias = kmint_matrix(region(5), KMINT_BF16, M, N), INVALID, "bias has 2");
    REFUSES(KMINT_E4M3, args.bias = kmint_vector(region(5), KMINT_E4M3, N), UNSUPPORTED, "bias is e4m3");
}

Test(gemm_describe, refuses_an_output_that_overlaps) {
    REFUSES(KMINT_BF16, args.out.strides[0] = 0, INVALID, "its elements must not overlap");
    REFUSES(KMINT_BF16, args.out.strides[1]--, INVALID, "strides [19200, 299, 1]");
    REFUSES(KMINT_BF16, args.out.data = region(0), INVALID, "overlaps a at");
    REFUSES(KMINT_BF16, args.out.data = region(1) - 2, INVALID, "overlaps b at");
    REFUSES(KMINT_BF16, args.bias = kmint_vector(region(2), KMINT_F32, N), INVALID, "overlaps bias at");
    REFUSES(KMINT_E4M3, args.a_scale.data = region(2) + 64, INVALID, "overlaps a_scale at");
    REFUSES(KMINT_E4M3, args.b_scale.data = region(2) + 64, INVALID, "overlaps b_scale at");
}

Test(gemm_describe, refuses_scales_that_are_missing_or_misplaced) {
    REFUSES(KMINT_E4M3, args.b_scale = (kmint_tensor){0}, INVALID, "b_scale is missing");
    REFUSES(KMINT_E4M3, args.a_scale.dtype = KMINT_BF16, UNSUPPORTED, "a_scale is bf16; scales must be f32");
    REFUSES(KMINT_E4M3, args.a_scale.data = region(3) + 2, INVALID, "aligned to 4 bytes");
    REFUSES(KMINT_F16, args.a_scale = scales(3, 0, 0, 0, 0), INVALID, "inputs are f16; only FP8 has scales");
}

Test(gemm_describe, accepts_exactly_the_documented_dtypes) {
    for (kmint_dtype a = KMINT_F32; a <= KMINT_I64; a++)
        for (kmint_dtype b = KMINT_F32; b <= KMINT_I64; b++)
            for (kmint_dtype out = KMINT_F32; out <= KMINT_I64; out++) {
                kmint_gemm_args args = product(a);
                args.b.dtype = b;
                args.out.dtype = out;
                const bool ocp = (a == KMINT_E4M3 || a == KMINT_E5M2) && (b == KMINT_E4M3 || b == KMINT_E5M2);
                const bool fp8 = ocp || (km_dtype_is_fnuz(a) && km_dtype_is_fnuz(b));
                const bool plain = a == b && (out == a || out == KMINT_F32) && a <= KMINT_BF16;
                if (plain || (fp8 && out <= KMINT_BF16))
                    cr_expect_eq(shape_of(&args).out, out);
                else
                    expect_refusal(&args, KMINT_ERROR_UNSUPPORTED, "must be");
            }
}

Test(gemm_describe, the_scales_shapes_say_which_scaling_is_meant) {
    enum { REFUSED = -1, OUTER = KM_SCALING_OUTER, BLOCK = KM_SCALING_BLOCK };
    const struct {
        kmint_tensor a, b;
        int scaling;
    } cases[] = {
        {scales(3, 1, 1, 0, 0), scales(4, 0, 0, 0, 0), OUTER},
        {scales(3, 1, M, 0, 0), scales(4, 1, N, 0, 0), OUTER},
        {scales(3, 2, M, 1, 0), scales(4, 2, 1, N, 0), OUTER},
        {scales(3, 3, BATCH, M, 1), scales(4, 1, 1, 0, 0), OUTER},
        {scales(3, 0, 0, 0, 0), scales(4, 3, BATCH, 1, N), OUTER},
        {scales(3, 2, M, 4, 0), scales(4, 2, 3, 4, 0), BLOCK},
        {scales(3, 3, BATCH, M, 4), scales(4, 3, BATCH, 3, 4), BLOCK},
        {scales(3, 1, N, 0, 0), scales(4, 1, M, 0, 0), REFUSED},
        {scales(3, 1, BATCH, 0, 0), scales(4, 1, 1, 0, 0), REFUSED},
        {scales(3, 1, 0, 0, 0), scales(4, 1, 1, 0, 0), REFUSED},
        {scales(3, 2, 1, M, 0), scales(4, 1, 1, 0, 0), REFUSED},
        {scales(3, 2, M, 1, 0), scales(4, 2, N, 1, 0), OUTER},
        {scales(3, 3, 2, M, 1), scales(4, 1, 1, 0, 0), REFUSED},
        {scales(3, 2, M, 4, 0), scales(4, 1, 1, 0, 0), REFUSED},
        {scales(3, 2, M, 1, 0), scales(4, 2, 3, 4, 0), REFUSED},
        {scales(3, 2, M, 4, 0), scales(4, 2, 4, 3, 0), BLOCK},
        {scales(3, 2, M, 3, 0), scales(4, 2, 3, 3, 0), REFUSED}, /* without the partial last block */
        {scales(3, 2, M, 4, 0), scales(4, 2, 2, 4, 0), REFUSED},
    };
    for (size_t i = 0; i < KM_COUNT(cases); i++) {
        kmint_gemm_args args = product(KMINT_E4M3);
        args.a_scale = cases[i].a;
        args.b_scale = cases[i].b;
        if (cases[i].scaling != REFUSED) {
            cr_expect_eq(shape_of(&args).scaling, cases[i].scaling, "case %zu", i);
            continue;
        }
        expect_refusal(&args, KMINT_ERROR_INVALID, km_shape_text(&cases[i].a).text);
        expect_refusal(
            &args, KMINT_ERROR_INVALID,
            "[] or [1] per tensor, or [64] or [64, 1] per row of a and [300] or [1, 300] per column "
            "of b; or they must be [64, 4] and [3, 4] per block");
    }
}

Test(gemm_describe, square_scales_in_another_order_than_b_need_their_layout_stated) {
    enum { SIDE = 512, BLOCKS = 4 };
    const kmint_tensor weight = kmint_matrix(region(1), KMINT_E4M3, SIDE, SIDE);
    const kmint_tensor blocks = scales(4, 2, BLOCKS, BLOCKS, 0);
    kmint_gemm_args args = {.size = sizeof args,
                            .a = kmint_matrix(region(0), KMINT_E4M3, M, SIDE),
                            .out = kmint_matrix(region(2), KMINT_BF16, M, SIDE),
                            .a_scale = scales(3, 2, M, BLOCKS, 0)};
    for (int form = 0; form < 12; form++) {
        const bool b_transposed = form & 1, scale_transposed = form & 2;
        args.b = b_transposed ? kmint_transposed(weight) : weight;
        args.b_scale = scale_transposed ? kmint_transposed(blocks) : blocks;
        args.b_scale_layout = (kmint_scale_layout)(form / 4);
        if (!args.b_scale_layout && b_transposed == scale_transposed) {
            expect_refusal(&args, KMINT_ERROR_INVALID, "set b_scale_layout to");
            continue;
        }
        km_call call = accepted(&args);
        cr_expect_eq(km_gemm_params_of(&call)->b_scale.row_stride,
                     args.b_scale.strides[args.b_scale_layout == KMINT_SCALE_LAYOUT_KN], "form %d", form);
    }

    args.a_scale = scales(3, 2, M, 1, 0);
    args.b_scale = scales(4, 2, SIDE, 1, 0);
    expect_refusal(&args, KMINT_ERROR_INVALID, "b_scale is [512, 1] in layout kn");
    args.b_scale_layout = KMINT_SCALE_LAYOUT_DEFAULT;
    cr_expect_eq(shape_of(&args).scaling, KM_SCALING_OUTER);
    args.b = weight;
    expect_refusal(&args, KMINT_ERROR_INVALID, "set b_scale_layout to");
}

Test(gemm_describe, only_an_empty_output_leaves_nothing_to_do) {
    for (int zero = 0; zero < 4; zero++) {
        int64_t size[] = {BATCH, M, N, K};
        size[zero] = 0;
        kmint_gemm_args args = product(KMINT_BF16);
        args.a = kmint_matrices(args.a.data, KMINT_BF16, size[0], size[1], size[3]);
        args.b = kmint_matrices(args.b.data, KMINT_BF16, size[0], size[3], size[2]);
        args.out = kmint_matrices(args.out.data, KMINT_BF16, size[0], size[1], size[2]);
        cr_expect_eq(accepted(&args).empty, zero < 3);
    }
}

Test(gemm_describe, operands_that_the_copy_engine_can_address_take_the_fast_path) {
    const struct {
        int64_t offset, strides[3];
        bool unaligned, k_major;
    } cases[] = {
        {0, {(int64_t)M * K, K, 1}, false, true},
        {16, {0, K + 8, 1}, false, true},
        {0, {K + 64, (int64_t)(K + 64) * BATCH, 1}, false, true}, /* heads within tokens */
        {0, {INT64_C(1) << 32, K, 1}, false, true},
        {0, {(int64_t)M * K, 1, M}, false, false},
        {2, {(int64_t)M * K, K, 1}, true, true},
        {0, {0, K + 1, 1}, true, true},
        {0, {(int64_t)M * K + 4, K, 1}, true, true},
        {0, {0, (int64_t)K * 8, 8}, true, true},
        {0, {0, 1, M + 4}, true, false},
    };
    for (size_t i = 0; i < KM_COUNT(cases); i++) {
        kmint_gemm_args args = product(KMINT_BF16);
        args.a.data = region(0) + cases[i].offset;
        memcpy(args.a.strides, cases[i].strides, sizeof args.a.strides);
        args.out.data = region(2) + 2; /* the output's alignment does not count */
        cr_expect_eq(shape_of(&args).unaligned, cases[i].unaligned, "case %zu", i);
        cr_expect_eq(shape_of(&args).a_k_major, cases[i].k_major, "case %zu", i);
    }
}
