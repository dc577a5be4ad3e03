/* Pins the bits of every op on sm_90a. A change to any hash here needs a new numerics version.
 *
 * A case makes its tensors with `normal`, `result` and their like, and launches with RUN. Its hash covers
 * every `result`. Give a new case the hash 0: it then fails on a GPU, and prints the value to fill in. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/sequence.h"
#include "support/calls.h"
#include "support/gpu.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

enum { GOLDEN_VERSION = 3, MOST_RESULTS = 128, MOST_CASES = 256 };

/* Null when calls are only validated, to find the ops that they use. */
static kmint_context *context;
static bool op_is_used[KM_OP_COUNT];

static uint64_t seed = 1;
static kmint_tensor results[MOST_RESULTS];
static size_t result_count;

/* ---- Tensors ---- */

static size_t count_of(kmint_tensor tensor) {
    return tensor.rank ? (size_t)(tensor.shape[0] * tensor.strides[0]) : 1;
}

static size_t bytes_of(kmint_tensor tensor) {
    return count_of(tensor) * (size_t)km_dtype_bytes(tensor.dtype);
}

/* A packed tensor. Its shape ends at the first size of 0. */
static kmint_tensor allocate(kmint_dtype dtype, const int64_t shape[3]) {
    static int fake_tensors;
    kmint_tensor tensor = {.dtype = dtype};
    while (tensor.rank < 3 && shape[tensor.rank])
        tensor.rank++;
    for (int64_t i = tensor.rank - 1, stride = 1; i >= 0; stride *= shape[i--]) {
        tensor.shape[i] = shape[i];
        tensor.strides[i] = stride;
    }
    tensor.data = context ? km_gpu_alloc(bytes_of(tensor)) : km_fake_address(fake_tensors++);
    return tensor;
}

static kmint_tensor filled(kmint_tensor tensor, const void *host) {
    if (context)
        km_gpu_upload(tensor.data, host, bytes_of(tensor));
    return tensor;
}

static kmint_tensor randomized(kmint_tensor tensor, double mean, double deviation) {
    void *host = malloc(bytes_of(tensor));
    for (size_t i = 0; context && i < count_of(tensor); i++)
        km_put(host, tensor.dtype, i, mean + deviation * km_random_normal(&seed));
    filled(tensor, host);
    free(host);
    return tensor;
}

/* I32, from `least` to `most`. */
static kmint_tensor randomized_integers(kmint_tensor tensor, int64_t least, int64_t most) {
    int32_t *host = malloc(bytes_of(tensor));
    for (size_t i = 0; i < count_of(tensor); i++)
        host[i] = (int32_t)km_random_between(&seed, least, most);
    filled(tensor, host);
    free(host);
    return tensor;
}

static kmint_tensor hashed(kmint_tensor tensor) {
    cr_assert_lt(result_count, MOST_RESULTS);
    return results[result_count++] = tensor;
}

#define empty(dtype, ...) allocate(dtype, (const int64_t[3]){__VA_ARGS__})
#define result(dtype, ...) hashed(empty(dtype, __VA_ARGS__))
#define normal(dtype, ...) randomized(empty(dtype, __VA_ARGS__), 0, 1)
#define weights(dtype, ...) randomized(empty(dtype, __VA_ARGS__), 0, 0.05)
#define logits(dtype, ...) randomized(empty(dtype, __VA_ARGS__), 0, 3)
#define scales(...) randomized(empty(KMINT_F32, __VA_ARGS__), 0.05, 0.005)
#define integers(least, most, ...) randomized_integers(empty(KMINT_I32, __VA_ARGS__), least, most)
#define listed(...)                                                                                          \
    filled(empty(KMINT_I32, KM_COUNT(((int32_t[]){__VA_ARGS__}))), (const int32_t[]){__VA_ARGS__})
#define workspace() empty(KMINT_U8, 16 << 20)

/* Splits the first dimension of a tensor of three into `outer` and the rest. */
static kmint_tensor4 split(int64_t outer, kmint_tensor x) {
    const int64_t inner = x.shape[0] / outer;
    return (kmint_tensor4){x.data,
                           x.dtype,
                           4,
                           {outer, inner, x.shape[1], x.shape[2]},
                           {inner * x.strides[0], x.strides[0], x.strides[1], x.strides[2]}};
}

/* ---- Cases ---- */

static void note_use(const km_op *op, const void *args) {
    km_sequence sequence;
    KM_ASSERT_OK(km_sequence_describe(op, args, &sequence));
    for (int i = 0; i < sequence.count; i++)
        op_is_used[sequence.calls[i].problem.op] = true;
    for (int id = 0; id < KM_OP_COUNT; id++)
        op_is_used[id] |= km_op_at((km_op_id)id) == op;
}

/* Calls kmint_NAME with the given members of its argument struct. */
#define RUN(name, ...)                                                                                       \
    do {                                                                                                     \
        const km_any_args any = {.name = {.size = sizeof any.name, __VA_ARGS__}};                            \
        note_use(&km_op_##name, &any.name);                                                                  \
        if (context)                                                                                         \
            KM_ASSERT_OK(kmint_##name(context, &any.name, NULL));                                            \
    } while (0)

static void check_hash(const char *name, void (*run)(void), uint64_t wanted) {
    context = km_gpu_start();
    const km_arch *arch = km_gpu_device()->arch;
    if (arch->matrix_unit != KM_WGMMA)
        cr_skip_test("the hashes are those of sm_90a, and this is %s", arch->name);
    cr_expect_eq(kmint_numerics_version(), GOLDEN_VERSION, "a new numerics version needs its hashes");
    run();
    uint64_t hash = 0;
    for (size_t i = 0; i < result_count; i++) {
        const size_t bytes = bytes_of(results[i]);
        cr_assert_gt(bytes, 0);
        void *host = malloc(bytes);
        km_gpu_download(host, results[i].data, bytes);
        km_gpu_check_guards(results[i].data);
        hash = XXH3_64bits_withSeed(host, bytes, hash);
        free(host);
    }
    cr_expect_eq(hash, wanted, "GOLDEN(%s, 0x%016lx) is the hash found", name, hash);
}

static void (*cases[MOST_CASES])(void);
static size_t case_count;

#define GOLDEN(name, hash)                                                                                   \
    static void run_##name(void);                                                                            \
    __attribute__((constructor)) static void list_##name(void) {                                             \
        cases[case_count++] = run_##name;                                                                    \
    }                                                                                                        \
    Test(golden, name) {                                                                                     \
        check_hash(#name, run_##name, hash);                                                                 \
    }                                                                                                        \
    static void run_##name(void)

/* This one needs no GPU. */
Test(golden, every_op_has_a_case) {
    for (size_t i = 0; i < case_count; i++) {
        result_count = 0;
        cases[i]();
        cr_expect_gt(result_count, 0, "case %zu hashes nothing", i);
    }
    for (int id = 0; id < KM_OP_COUNT; id++)
        cr_expect(op_is_used[id], "%s needs a case in " __FILE__, km_op_at((km_op_id)id)->name);
}

/* gemm_bits.c pins more dtypes and kinds of scales. */
GOLDEN(gemm, 0x767d0a055cccf2c7) {
    RUN(gemm, normal(KMINT_BF16, 100, 1168), kmint_transposed(weights(KMINT_BF16, 264, 1168)),
        result(KMINT_BF16, 100, 264), .bias = normal(KMINT_BF16, 264));
}

GOLDEN(gemm_with_gate, 0x802db9261437e6be) {
    RUN(gemm, normal(KMINT_BF16, 300, 512), kmint_transposed(weights(KMINT_BF16, 528, 512)),
        result(KMINT_BF16, 300, 264), .activation = KMINT_ACTIVATION_SILU);
    RUN(gemm, normal(KMINT_F16, 5, 512), kmint_transposed(weights(KMINT_F16, 528, 512)),
        result(KMINT_F16, 5, 264), .bias = normal(KMINT_F16, 528), .activation = KMINT_ACTIVATION_GELU_TANH);
}

GOLDEN(bmm_fp8, 0xddeccd66252d54eb) {
    const kmint_tensor a = normal(KMINT_E4M3, 3, 40, 256), a_scale = scales(1);
    const kmint_tensor b = kmint_transposed(normal(KMINT_E4M3, 3, 128, 256)), b_scale = scales(1);
    const kmint_tensor out = result(KMINT_BF16, 3, 40, 128);
    op_is_used[KM_OP_BMM_FP8] = true; /* it takes no argument struct */
    if (context)
        KM_ASSERT_OK(kmint_bmm_fp8(context, a, b, a_scale, b_scale, out, NULL));
}

GOLDEN(linear, 0x23fc4430420013c8) {
    RUN(linear, normal(KMINT_BF16, 70, 512), normal(KMINT_E4M3, 264, 512), scales(264),
        result(KMINT_BF16, 70, 264), workspace(), .bias = normal(KMINT_BF16, 264));
    RUN(linear, normal(KMINT_BF16, 70, 384), normal(KMINT_E4M3, 512, 384), scales(4, 3),
        result(KMINT_BF16, 70, 256), workspace(), .activation = KMINT_ACTIVATION_SILU);
}

static kmint_tensor random_bytes(int64_t rows, int64_t columns, int least, int most) {
    const kmint_tensor words = integers(least, most, rows, columns);
    return (kmint_tensor){words.data, KMINT_U8, 2, {rows, columns}, {4 * columns, 4}};
}

static void run_packed(kmint_weight_format format, int group, kmint_tensor scales, kmint_dtype dtype) {
    const int64_t n = scales.shape[0], k = scales.shape[1] * group;
    int64_t row_bytes = 0;
    KM_ASSERT_OK(kmint_packed_row_bytes(format, group, k, &row_bytes));
    const kmint_tensor packed = empty(KMINT_U8, n, row_bytes), absent = {0};
    RUN(pack_weight, random_bytes(n, k / 2, 0, 255), scales,
        format == KMINT_WEIGHT_INT4_ZEROS ? random_bytes(n, k / group, 0, 15) : absent, packed, format);
    RUN(linear, normal(dtype, 5, k), packed, format == KMINT_WEIGHT_NVFP4 ? scales(n) : absent,
        result(KMINT_F32, 5, n), .weight_format = format, .weight_group = group, .weight_scale_dtype = dtype);
}

GOLDEN(linear_4bit, 0xda52d1fd2e766d3b) {
    run_packed(KMINT_WEIGHT_INT4, 128, weights(KMINT_BF16, 72, 3), KMINT_BF16);
    run_packed(KMINT_WEIGHT_INT4_ZEROS, 32, weights(KMINT_F16, 72, 9), KMINT_F16);
    run_packed(KMINT_WEIGHT_MXFP4, 32, random_bytes(72, 9, 118, 125), KMINT_BF16);
    run_packed(KMINT_WEIGHT_NVFP4, 16, normal(KMINT_E4M3, 72, 17), KMINT_BF16);
}

GOLDEN(grouped_matmul, 0x9d745787637b31de) {
    RUN(grouped_matmul, normal(KMINT_BF16, 200, 320), kmint_transposed(weights(KMINT_BF16, 4, 136, 320)),
        result(KMINT_BF16, 200, 136), .offsets = listed(3, 3, 150, 200), .bias = normal(KMINT_BF16, 4, 136));
    RUN(grouped_matmul, normal(KMINT_E4M3, 3, 40, 384), kmint_transposed(normal(KMINT_E4M3, 3, 256, 384)),
        result(KMINT_F32, 3, 40, 256), .counts = listed(40, 0, 17), .a_scale = scales(3, 40, 3),
        .b_scale = scales(3, 2, 3));
}

GOLDEN(moe, 0x340dbb0dd1069cf7) {
    RUN(moe, normal(KMINT_BF16, 90, 256), weights(KMINT_BF16, 8, 384, 256), weights(KMINT_BF16, 8, 256, 192),
        scales(90, 4), integers(-1, 7, 90, 4), result(KMINT_BF16, 90, 256), workspace(),
        .gate_up_bias = weights(KMINT_BF16, 8, 384), .down_bias = weights(KMINT_BF16, 8, 256), .scale = 2.5F);
}

/* Few tokens are sorted and quantised in one launch, and many in two. */
GOLDEN(moe_fp8, 0xaa25a8e6008be53f) {
    const kmint_tensor gate_up = normal(KMINT_E4M3, 8, 512, 384), down = normal(KMINT_E4M3, 8, 384, 256);
    RUN(moe, normal(KMINT_BF16, 3, 384), gate_up, down, scales(3, 2), integers(0, 7, 3, 2),
        result(KMINT_BF16, 3, 384), workspace(), scales(8, 4, 3), scales(8, 3, 2));
    RUN(moe, normal(KMINT_BF16, 900, 384), gate_up, down, scales(900, 2), integers(0, 7, 900, 2),
        result(KMINT_BF16, 900, 384), workspace(), scales(8, 512), scales(8, 384));
}

GOLDEN(attention_causal, 0x8a851b46c4808144) {
    RUN(attention, split(2, normal(KMINT_BF16, 8, 300, 128)), split(2, normal(KMINT_BF16, 4, 300, 128)),
        split(2, normal(KMINT_BF16, 4, 300, 128)), split(2, result(KMINT_BF16, 8, 300, 128)), .causal = 1);
}

GOLDEN(attention_masked, 0xd31d2da6fe2909d6) {
    RUN(attention, split(2, normal(KMINT_F16, 4, 50, 64)), split(2, normal(KMINT_F16, 4, 200, 64)),
        split(2, normal(KMINT_F16, 4, 200, 64)), split(2, result(KMINT_F16, 4, 50, 64)),
        .mask = split(2, normal(KMINT_F16, 2, 50, 200)), .workspace = workspace());
}

GOLDEN(attention_f32, 0x7396fc2f058584e3) {
    RUN(attention, split(1, normal(KMINT_F32, 2, 70, 40)), split(1, normal(KMINT_F32, 2, 90, 40)),
        split(1, normal(KMINT_F32, 2, 90, 24)), split(1, result(KMINT_F32, 2, 70, 24)), .scale = 0.3F);
}

/* A decode that is split, a verification and a prefill's chunk, on pages of 16 slots. */
#define REQUESTS integers(0, 63, 3, 96), listed(0, 1, 5, 205), listed(1500, 700, 900)

GOLDEN(paged_attention, 0xce53b981efdf04ca) {
    RUN(paged_attention, normal(KMINT_BF16, 205, 8, 128), split(64, normal(KMINT_BF16, 1024, 2, 128)),
        split(64, normal(KMINT_BF16, 1024, 2, 128)), REQUESTS, result(KMINT_BF16, 205, 8, 128),
        empty(KMINT_U8, 32 << 20));
}

GOLDEN(paged_attention_with_every_option, 0x5539c1c9cdbf22bb) {
    RUN(paged_attention, normal(KMINT_F16, 205, 8, 64), split(64, normal(KMINT_E4M3, 1024, 1, 64)),
        split(64, normal(KMINT_E4M3, 1024, 1, 64)), REQUESTS, result(KMINT_F16, 205, 8, 64), workspace(),
        .sinks = normal(KMINT_BF16, 8), .key_scale = scales(1), .value_scale = scales(1), .window = 600,
        .scale = 3, .softcap = 5);
}

GOLDEN(paged_attention_latent, 0x82899d018fc1a2b7) {
    const kmint_tensor4 keys = split(64, normal(KMINT_BF16, 1024, 1, 576));
    kmint_tensor4 values = keys;
    values.shape[3] = 512;
    RUN(paged_attention, normal(KMINT_BF16, 205, 4, 512), keys, values, REQUESTS,
        result(KMINT_BF16, 205, 4, 512), empty(KMINT_U8, 32 << 20),
        .query_tail = normal(KMINT_BF16, 205, 4, 64));
}

GOLDEN(varlen_attention, 0xed50edd4ca0688d2) {
    RUN(varlen_attention, normal(KMINT_BF16, 800, 4, 256), normal(KMINT_BF16, 800, 2, 256),
        normal(KMINT_BF16, 800, 2, 256), listed(0, 130, 130, 800), result(KMINT_BF16, 800, 4, 256),
        empty(KMINT_U8, 32 << 20));
}

/* Rows for a few lanes, a ragged warp, a block, and more than a block holds in registers. */
static const int64_t widths[] = {24, 131, 4096, 40000};

GOLDEN(quantize_fp8, 0x2afafa5a5dafbdd3) {
    for (size_t i = 0; i < KM_COUNT(widths); i++) {
        const int64_t k = widths[i];
        const kmint_tensor x = normal(KMINT_BF16, 9, k);
        RUN(quantize_fp8, x, result(KMINT_E4M3, 9, k), result(KMINT_F32, 9, 1));
        RUN(quantize_fp8, x, result(KMINT_E4M3, 9, k), result(KMINT_F32, 9, km_ceil_div(k, 128)), .ue8m0 = 1);
        RUN(quantize_fp8, normal(KMINT_F16, 9, k), result(KMINT_E5M2, 9, k), .static_scale = scales(1));
    }
}

GOLDEN(rms_norm, 0x2953a0a537c40915) {
    for (size_t i = 0; i < KM_COUNT(widths); i++) {
        const int64_t k = widths[i];
        RUN(rms_norm, normal(KMINT_F32, 9, k), normal(KMINT_F32, k), result(KMINT_F32, 9, k),
            .epsilon = 1e-6F);
        RUN(rms_norm, normal(KMINT_BF16, 9, k), normal(KMINT_BF16, k), result(KMINT_BF16, 9, k),
            normal(KMINT_BF16, 9, k), result(KMINT_BF16, 9, k), result(KMINT_E4M3, 9, k),
            result(KMINT_F32, 9, 1), .epsilon = 1e-5F, .weight_offset = 1);
    }
    RUN(rms_norm, normal(KMINT_F16, 7, 6, 128), normal(KMINT_F16, 128), result(KMINT_F16, 7, 6, 128),
        .epsilon = 1e-6F, .key_weight = normal(KMINT_F16, 128), .key_heads = 2);
}

GOLDEN(act_and_mul, 0xa77152e0fdb2e3a9) {
    RUN(act_and_mul, logits(KMINT_F32, 9, 2002), result(KMINT_F32, 9, 1001));
    RUN(act_and_mul, logits(KMINT_F32, 9, 2048), result(KMINT_F32, 9, 1024),
        .activation = KMINT_ACTIVATION_GELU_TANH);
    RUN(act_and_mul, logits(KMINT_BF16, 9, 2048), result(KMINT_BF16, 9, 1024), result(KMINT_E4M3, 9, 1024),
        result(KMINT_F32, 9, 8));
}

GOLDEN(exact_gelu_and_clamped_gates, 0xedefc9122f01f15c) {
    for (kmint_activation kind = KMINT_ACTIVATION_GELU; kind <= KMINT_ACTIVATION_GPT_OSS; kind++)
        RUN(act_and_mul, randomized(empty(KMINT_F32, 9, 2048), 0, 6), result(KMINT_F32, 9, 1024),
            .activation = kind);
}

GOLDEN(act_and_mul_backward, 0x48b0cc0485fde72e) {
    for (kmint_activation kind = KMINT_ACTIVATION_SILU; kind <= KMINT_ACTIVATION_GPT_OSS; kind++)
        RUN(act_and_mul_backward, randomized(empty(KMINT_F32, 9, 2048), 0, 6), normal(KMINT_F32, 9, 1024),
            result(KMINT_F32, 9, 2048), kind);
}

GOLDEN(rotary, 0xb5eab8fd70a3f9d3) {
    const kmint_tensor positions = integers(0, 99, 9);
    RUN(rotary, normal(KMINT_BF16, 9, 8, 128), normal(KMINT_BF16, 9, 2, 128), positions,
        normal(KMINT_F32, 100, 128), result(KMINT_BF16, 9, 8, 128), result(KMINT_BF16, 9, 2, 128));
    RUN(rotary, normal(KMINT_F32, 9, 3, 50), .positions = positions, .table = normal(KMINT_F32, 100, 36),
        .query_out = result(KMINT_F32, 9, 3, 50), .interleaved = 1, .inverse = 1);
}

GOLDEN(layer_norm, 0x784138e09a2e1e91) {
    for (size_t i = 0; i < KM_COUNT(widths); i++) {
        const int64_t k = widths[i];
        RUN(layer_norm, normal(KMINT_F32, 9, k), normal(KMINT_F32, k), normal(KMINT_F32, k),
            result(KMINT_F32, 9, k), result(KMINT_F32, 9, 1), result(KMINT_F32, 9, 1), 1e-5F);
        RUN(layer_norm, kmint_transposed(normal(KMINT_BF16, k, 9)), .out = result(KMINT_BF16, 9, k));
    }
}

GOLDEN(row_sum, 0xcf1d4b7bb65cf974) {
    for (size_t i = 0; i < KM_COUNT(widths); i++) {
        RUN(row_sum, normal(KMINT_F32, 9, widths[i]), result(KMINT_F32, 9, 1));
        RUN(row_sum, kmint_transposed(normal(KMINT_BF16, widths[i], 9)), result(KMINT_F32, 9, 1),
            .squares = 1);
    }
}

GOLDEN(sums_with_options, 0xbeec90a70b6044fe) {
    const kmint_tensor x = normal(KMINT_F32, 3, 5000), sums = result(KMINT_F32, 3, 20);
    RUN(row_sum, x, result(KMINT_F32, 3, 1), .squares = 1, normal(KMINT_F32, 3, 1), normal(KMINT_F32, 3, 1),
        normal(KMINT_F32, 3, 5000), .divisor = 4999, .root = 1);
    RUN(row_sum, x, sums, .slice_columns = 256);
    RUN(cumsum, x, result(KMINT_F32, 3, 5000), .slice_columns = 256, .slice_sums = sums);
}

GOLDEN(cumsum, 0xe34a96ec0c955d2d) {
    for (size_t i = 0; i < KM_COUNT(widths); i++) {
        RUN(cumsum, normal(KMINT_F32, 9, widths[i]), result(KMINT_F32, 9, widths[i]));
        RUN(cumsum, kmint_transposed(normal(KMINT_F16, widths[i], 9)), result(KMINT_F16, 9, widths[i]));
    }
}

/* The copy puts three channels last, and fills them to 16 bytes. */
GOLDEN(convolution, 0xc86da78d25d152ff) {
    const kmint_dtype dtypes[] = {KMINT_BF16, KMINT_F32};
    for (size_t i = 0; i < KM_COUNT(dtypes); i++) {
        const kmint_tensor planes = normal(dtypes[i], 2, 3, 90);
        const kmint_tensor4 image = split(2, empty(dtypes[i], 180, 1, 8));
        RUN(copy, {planes.data, dtypes[i], 4, {2, 90, 1, 3}, {270, 1, 270, 90}}, image);
        RUN(convolution, image, weights(dtypes[i], 1, 40, 72), normal(dtypes[i], 1, 40),
            split(2, result(dtypes[i], 90, 1, 40)), .height = {9, 3, 1, 1}, .width = {10, 3, 2, 1});
    }
}

GOLDEN(row_mean, 0xcca6ee5f8c930d6c) {
    for (size_t i = 0; i < KM_COUNT(widths); i++)
        RUN(row_mean, normal(KMINT_F32, 9, widths[i]), result(KMINT_F32, 9));
}

static void run_softmaxes(kmint_dtype dtype, int64_t columns) {
    const kmint_tensor x = logits(dtype, 3, columns);
    RUN(softmax, x, result(KMINT_F32, 3, columns));
    RUN(log_softmax, x, result(KMINT_F32, 3, columns));
}

GOLDEN(softmax_of_short_rows, 0xe4f0268688b4554c) {
    const int64_t lengths[] = {1, 2, 7, 21, 64, 130, 512};
    for (size_t i = 0; i < KM_COUNT(lengths); i++)
        run_softmaxes(KMINT_F32, lengths[i]);
}

GOLDEN(softmax_of_long_rows, 0x214e55a677430bfa) {
    run_softmaxes(KMINT_F32, 1500);
    run_softmaxes(KMINT_F32, 32000);
    run_softmaxes(KMINT_BF16, 600001);
}

/* 16-bit logits have many ties. */
GOLDEN(argmax_and_topk, 0x8091ae2d503fafdb) {
    const kmint_tensor x = logits(KMINT_BF16, 5, 50257);
    RUN(argmax, x, result(KMINT_I64, 5));
    RUN(topk, x, result(KMINT_I32, 5, 40), result(KMINT_BF16, 5, 40));
    RUN(topk, x, result(KMINT_I64, 5, 1000), result(KMINT_BF16, 5, 1000));
}

GOLDEN(softmax_topk, 0x83052ca3340fd8d2) {
    const kmint_tensor x = logits(KMINT_F32, 5, 32000), temperature = randomized(empty(KMINT_F32, 5), 1, 0.1);
    const int64_t ks[] = {1, 8, 300};
    for (size_t i = 0; i < 2 * KM_COUNT(ks); i++)
        RUN(softmax_topk, x, result(KMINT_I64, 5, ks[i / 2]), result(KMINT_F32, 5, ks[i / 2]), temperature,
            .log_probabilities = i % 2 == 1);
}

/* A top-k of up to 256 takes one pass, and a larger one or none takes several. */
GOLDEN(sample, 0x058d8c5e90e3dc91) {
    const kmint_tensor x = logits(KMINT_F32, 48, 32000);
    for (int i = 0; i < 6; i++)
        RUN(sample, x, integers(0, 1 << 30, 48), integers(0, 9999, 48),
            randomized(empty(KMINT_F32, 48), 1, 0.6), i % 2 ? integers(1, 300, 48) : integers(-900, 900, 48),
            randomized(empty(KMINT_F32, 48), 0.9, 0.1), randomized(empty(KMINT_F32, 48), 0, 0.01),
            result(KMINT_I32, 48), result(KMINT_F32, 48), (kmint_filter_order)(i / 2),
            (kmint_log_probability_kind)(i % 3));
}

GOLDEN(route, 0x64e57cd6b072d0a5) {
    RUN(route, normal(KMINT_BF16, 64, 128), .weights = result(KMINT_F32, 64, 8),
        .experts = result(KMINT_I32, 64, 8), .renormalize = 1);
    RUN(route, normal(KMINT_F32, 64, 256), weights(KMINT_F32, 256), result(KMINT_F32, 64, 9),
        result(KMINT_I32, 64, 9), KMINT_SCORING_SIGMOID, .groups = 8, .top_groups = 4, .renormalize = 1,
        .scale = 2.5F, .shared_experts = 1);
}
