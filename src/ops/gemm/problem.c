/* A GEMM's canonical problem: its dtypes and its buckets. */
#include "base/dtype.h"
#include "base/error.h"
#include "base/util.h"
#include "ops/gemm/gemm.h"

#include <inttypes.h>

enum { LARGEST_BATCH = 128, LARGEST_OPEN_SIZE = 4096, LARGEST_GROUP_ROWS = 512 };

const char *const km_gemm_scalings[] = {"tensor", "row", "block", NULL};
const char *const km_gemm_activations[] = {"none",         "silu",    "gelu_tanh", "gelu",
                                           "clamped_silu", "gpt_oss", NULL};

kmint_dtype km_gemm_default_out(kmint_dtype a) {
    return km_dtype_is_fp8(a) ? KMINT_BF16 : a;
}

kmint_dtype km_gemm_quantized_dtype(kmint_dtype weight) {
    return km_dtype_is_fnuz(weight) ? KMINT_E4M3FNUZ : KMINT_E4M3;
}

kmint_status km_gemm_check_dtypes(kmint_dtype a, kmint_dtype b, kmint_dtype out) {
    const bool fp8 = km_dtype_is_fp8(a) && km_dtype_is_fp8(b) && km_dtype_is_fnuz(a) == km_dtype_is_fnuz(b);
    if (!fp8 && (a != b || !km_dtype_is_float(a)))
        return km_fail(
            KMINT_ERROR_UNSUPPORTED,
            "gemm: a is %s and b is %s; they must be both bf16, both f16, both f32, both OCP FP8 or "
            "both fnuz FP8",
            km_dtype_name(a), km_dtype_name(b));
    if (fp8 && !km_dtype_is_float(out))
        return km_fail(KMINT_ERROR_UNSUPPORTED, "gemm: out is %s; for FP8 inputs it must be bf16, f16 or f32",
                       km_dtype_name(out));
    if (!fp8 && out != a && out != KMINT_F32)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "gemm: out is %s but the inputs are %s; it must be %s",
                       km_dtype_name(out), km_dtype_name(a), a == KMINT_F32 ? "f32" : "the same or f32");
    return KMINT_OK;
}

kmint_status km_check_activation(const char *op, kmint_activation activation, float *limit) {
    if ((unsigned)activation > KMINT_ACTIVATION_GPT_OSS)
        return km_fail(KMINT_ERROR_INVALID, "%s: activation is %d; it must be a kmint_activation", op,
                       (int)activation);
    const bool clamps = activation == KMINT_ACTIVATION_CLAMPED_SILU || activation == KMINT_ACTIVATION_GPT_OSS;
    if (!clamps && *limit != 0)
        return km_fail(KMINT_ERROR_INVALID, "%s: a limit is given; only clamped_silu and gpt_oss take one",
                       op);
    if (!(*limit >= 0))
        return km_fail(KMINT_ERROR_INVALID, "%s: limit is %g; it must be positive", op, (double)*limit);
    if (clamps && *limit == 0)
        *limit = activation == KMINT_ACTIVATION_GPT_OSS ? 7 : 10;
    return KMINT_OK;
}

kmint_status km_gemm_check_gate(const char *op, const km_gemm_shape *shape) {
    if (!shape->activation)
        return KMINT_OK;
    if (shape->n % (shape->packing.format ? 16 : 2))
        return km_fail(KMINT_ERROR_INVALID, "%s: N is %" PRId64 "; with an activation, it must be %s", op,
                       shape->n, shape->packing.format ? "a multiple of 16 in a 4-bit weight" : "even");
    if (shape->scaling == KM_SCALING_BLOCK && !km_gemm_alternates(shape) && shape->n % (2 * KM_FP8_BLOCK))
        return km_fail(KMINT_ERROR_UNSUPPORTED,
                       "%s: gate and up have %" PRId64
                       " rows each; with block scales, they must be whole blocks of %d",
                       op, shape->n / 2, KM_FP8_BLOCK);
    return KMINT_OK;
}

static int64_t open_bucket(int64_t size) {
    return km_min(km_max(km_ceil_pow2(size), 16), LARGEST_OPEN_SIZE);
}

/* A dense layer's buckets are much finer than its kernels are many, because which kernel is best turns on how
 * the last wave of tiles falls. */
int64_t km_gemm_m_bucket(const km_gemm_shape *shape, int64_t m) {
    if (shape->grouped) /* A packed b's best tile differs between one token's 4 experts and its 8. */
        return km_min(km_ceil_pow2(km_max(m, shape->packing.format ? 4 : 8)),
                      km_ceil_pow2(shape->batch) * LARGEST_GROUP_ROWS);
    if (shape->open)
        return open_bucket(m);
    if (m > KM_GEMM_LARGEST_M / 2)
        return KM_GEMM_LARGEST_M;
    const int64_t step = m <= 8 ? 8 : km_max(km_ceil_pow2(m) / 64, 16);
    return (m + step - 1) & -step;
}

/* The value of KM_GEMM_BATCH. */
static int64_t batch_bucket(const km_gemm_shape *shape) {
    if (shape->grouped)
        return km_ceil_pow2(shape->batch);
    if (shape->batch == 1)
        return 0;
    if (shape->open)
        return shape->batch <= 16 ? 16 : LARGEST_BATCH;
    return km_min(km_ceil_pow2(shape->batch), LARGEST_BATCH);
}

static km_op_id op_of(const km_gemm_shape *shape) {
    if (shape->grouped)
        return shape->gather ? KM_OP_MOE_MATMUL : KM_OP_GROUPED_MATMUL;
    return shape->packing.format ? KM_OP_GEMM_4BIT : km_dtype_is_fp8(shape->a) ? KM_OP_BMM_FP8 : KM_OP_GEMM;
}

km_problem km_gemm_problem(const km_gemm_shape *exact) {
    /* No entry has a K of 0. Such a call is unaligned, and that kernel takes any K. */
    km_gemm_shape shape = *exact;
    shape.open |= shape.k == 0 && !shape.grouped;
    return (km_problem){
        .op = (int32_t)op_of(&shape),
        .field = {
            [KM_GEMM_BATCH] = (int32_t)batch_bucket(&shape),
            [KM_GEMM_N] = (int32_t)(shape.open ? open_bucket(shape.n) : shape.n),
            [KM_GEMM_K] = shape.open ? 0 : (int32_t)km_max(shape.k, 1),
            [KM_GEMM_DTYPE] = (int32_t)shape.a,
            [KM_GEMM_B_DTYPE] = shape.b == shape.a ? 0 : (int32_t)shape.b,
            [KM_GEMM_OUT_DTYPE] = shape.out == km_gemm_default_out(shape.a) ? 0 : (int32_t)shape.out,
            [KM_GEMM_A_LAYOUT] = !shape.a_k_major,
            [KM_GEMM_B_LAYOUT] = !shape.b_k_major,
            [KM_GEMM_SCALES] = shape.scaling == KM_SCALING_BLOCK ? KM_SCALES_BLOCK : KM_SCALES_TENSOR,
            [KM_GEMM_OPEN_SHAPE] = shape.open,
            [KM_GEMM_ACTIVATION] = shape.activation,
            [KM_GEMM_B_FORMAT] = shape.packing.format,
            [KM_GEMM_B_GROUP] = shape.packing.group,
            [KM_GEMM_M] = shape.unaligned ? 0 : (int32_t)km_gemm_m_bucket(&shape, shape.m),
            [KM_GEMM_UNALIGNED] = shape.unaligned,
            [KM_GEMM_TINY] = shape.tiny,
        }};
}

km_gemm_shape km_gemm_shape_of(const km_problem *problem) {
    const int32_t *field = problem->field;
    const kmint_dtype a = (kmint_dtype)field[KM_GEMM_DTYPE];
    const int fp8_scaling = field[KM_GEMM_SCALES] == KM_SCALES_BLOCK ? KM_SCALING_BLOCK : KM_SCALING_OUTER;
    return (km_gemm_shape){
        .batch = km_max(field[KM_GEMM_BATCH], 1),
        .m = field[KM_GEMM_M],
        .n = field[KM_GEMM_N],
        .k = field[KM_GEMM_K],
        .a = a,
        .b = field[KM_GEMM_B_DTYPE] ? (kmint_dtype)field[KM_GEMM_B_DTYPE] : a,
        .out = field[KM_GEMM_OUT_DTYPE] ? (kmint_dtype)field[KM_GEMM_OUT_DTYPE] : km_gemm_default_out(a),
        .scaling = km_dtype_is_fp8(a) ? fp8_scaling : KM_SCALING_NONE,
        .a_k_major = !field[KM_GEMM_A_LAYOUT],
        .b_k_major = !field[KM_GEMM_B_LAYOUT],
        .open = field[KM_GEMM_OPEN_SHAPE],
        .unaligned = field[KM_GEMM_UNALIGNED],
        .tiny = field[KM_GEMM_TINY],
        .activation = field[KM_GEMM_ACTIVATION],
        .grouped = problem->op == KM_OP_GROUPED_MATMUL || problem->op == KM_OP_MOE_MATMUL,
        .gather = problem->op == KM_OP_MOE_MATMUL,
        .packing = {field[KM_GEMM_B_FORMAT], field[KM_GEMM_B_GROUP]},
    };
}
