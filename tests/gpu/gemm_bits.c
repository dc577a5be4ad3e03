/* The promise of the same bits: across M, N, batch, position, layout and recipe, and from release to release.
 */
#include "base/dtype.h"
#include "base/util.h"
#include "gemm_rig.h"
#include "ops/gemm/gemm.h"

#include <xxhash.h>

/* Both sides of every edge between buckets of M, and so each of the layer's kernels. */
static void expect_same_rows_at_every_m(product layer) {
    rig_start();
    const rig whole = rig_run(layer);
    for (int64_t first = 1; first <= layer.m; first = km_gemm_m_bucket(&(km_gemm_shape){0}, first) + 1) {
        const int64_t last = km_min(km_gemm_m_bucket(&(km_gemm_shape){0}, first), layer.m);
        product window = layer;
        for (int edge = 0; edge < 2; edge++) {
            window.m = edge ? last : first;
            window.first_m = (layer.m - window.m) / 3;
            expect_same_bits(window, &whole);
        }
    }
}

#define SAME_ROWS(name, ...)                                                                                 \
    Test(gemm_bits, rows_at_every_m_##name) {                                                                \
        expect_same_rows_at_every_m((product){__VA_ARGS__});                                                 \
    }
SAME_ROWS(square, 8200, 4096, 4096, .batch = 0)
SAME_ROWS(router, 8200, 256, 7168, .types = {.out = KMINT_F32, .bias = KMINT_BF16})
SAME_ROWS(wide_with_tails, 1100, 18992, 328, .types = {KMINT_F16, .bias = KMINT_F16})
SAME_ROWS(scattered, 1500, 4100, 136, .batch = 2, .b_layout = TRANSPOSED | PADDED, .out_layout = OFFSET)
SAME_ROWS(backward, 2100, 1288, 200, .a_layout = TRANSPOSED | PADDED, .b_layout = TRANSPOSED)
SAME_ROWS(f32, 2100, 520, 100, .types.a = KMINT_F32)
SAME_ROWS(f32_wide, 2100, 5000, 203, .types.a = KMINT_F32, .a_layout = PADDED, .b_layout = PADDED)
SAME_ROWS(fp8_rows, 4200, 2120, 1040, .types = {KMINT_E4M3, .out = KMINT_F32, .scaling = PER_ROW_AND_COLUMN})
SAME_ROWS(fp8_blocks, 4200, 7168, 2192, .types = {KMINT_E4M3, .bias = KMINT_BF16, .scaling = PER_BLOCK})
SAME_ROWS(fp8_blocks_long_k, 2100, 2112, 4240, .types = {KMINT_E4M3, .scaling = PER_BLOCK})
SAME_ROWS(fp8_batched, 600, 512, 128, .batch = 16, .types.a = KMINT_E4M3)

/* A few rows, for the kernels that swap their operands, and hundreds, for those that do not. */
static void expect_same_bits_few_and_many(product window, const rig *whole) {
    expect_same_bits(window, whole);
    window.first_m += window.m - 5;
    window.m = 5;
    expect_same_bits(window, whole);
}

static void expect_same_bits_in_every_layout(int64_t k, dtypes types) {
    static const int inputs[] = {TRANSPOSED | PADDED,    PADDED, INTERLEAVED, OFFSET, ODD_STRIDE, SPREAD,
                                 TRANSPOSED | ODD_STRIDE};
    const product packed = {390, 1004, k, .batch = 3, .types = types};
    rig_start();
    const rig whole = rig_run(packed);
    for (size_t i = 0; i < KM_COUNT(inputs); i++)
        for (int which = 1; which <= 4; which++) {
            product changed = packed;
            changed.a_layout = which & 1 ? inputs[i] : 0;
            changed.b_layout = which & 2 ? inputs[i] : 0;
            changed.out_layout = changed.small_layout = which & 4 ? inputs[i] : 0;
            expect_same_bits_few_and_many(changed, &whole);
        }

    product open = packed;
    open.open_shape = true;
    expect_same_bits_few_and_many(open, &whole);

    product one_of_the_batch = packed;
    one_of_the_batch.batch = 0;
    one_of_the_batch.first_batch = 2;
    expect_same_bits(one_of_the_batch, &whole);
}

#define SAME_IN_EVERY_LAYOUT(name, k, ...)                                                                   \
    Test(gemm_bits, every_layout_##name) {                                                                   \
        expect_same_bits_in_every_layout(k, (dtypes){__VA_ARGS__});                                          \
    }
SAME_IN_EVERY_LAYOUT(bf16, 400, KMINT_BF16, .bias = KMINT_BF16)
SAME_IN_EVERY_LAYOUT(f16, 400, KMINT_F16, .out = KMINT_F32)
SAME_IN_EVERY_LAYOUT(f32, 400, KMINT_F32, .bias = KMINT_F32)
SAME_IN_EVERY_LAYOUT(fp8_rows, 400, KMINT_E4M3, KMINT_E5M2, KMINT_F32, KMINT_F16, PER_ROW_AND_COLUMN)
SAME_IN_EVERY_LAYOUT(fp8_blocks, 400, KMINT_E4M3, .out = KMINT_F32, .scaling = PER_BLOCK)
SAME_IN_EVERY_LAYOUT(fp8_long_k, 4096, KMINT_E4M3, .out = KMINT_F32, .scaling = PER_BLOCK)

static void expect_same_shards(product layer) {
    static const int64_t widths[] = {1, 128, 1000, 3072};
    const rig whole = rig_run(layer);
    for (size_t i = 0; i < KM_COUNT(widths); i++) {
        product shard = layer;
        shard.n = widths[i];
        shard.first_n = layer.types.scaling == PER_BLOCK ? 384 : 381;
        expect_same_bits_few_and_many(shard, &whole);
    }
    rig_free(&whole);
}

Test(gemm_bits, a_column_shard_has_the_bits_of_the_whole_layer) {
    rig_start();
    expect_same_shards((product){700, 6144, 1000, .types = {.out = KMINT_F32, .bias = KMINT_BF16}});
    expect_same_shards(
        (product){700, 6144, 528, .types = {KMINT_E4M3, .out = KMINT_F32, .scaling = PER_COLUMN}});
}

/* With K = 128, a shard of one block has scales of the shapes that also mean "per row". */
Test(gemm_bits, a_shard_of_whole_blocks_has_the_bits_of_the_whole_layer) {
    const dtypes types = {KMINT_E4M3, .out = KMINT_F32, .bias = KMINT_F32, .scaling = PER_BLOCK};
    rig_start();
    expect_same_shards((product){700, 6144, 528, .types = types});
    expect_same_shards((product){700, 6144, 128, .types = types});
}

/* A change to any of these hashes needs a new numerics version. */
enum { GOLDEN_VERSION = 3 };

static const struct {
    int64_t k;
    dtypes types;
    uint64_t hash;
} golden[] = {
    {1168, {KMINT_BF16, .bias = KMINT_BF16}, 0x35f53ea49003c231},
    {1168, {KMINT_BF16, .out = KMINT_F32}, 0x30656c77ab676b7e},
    {1168, {KMINT_F16, .bias = KMINT_F32}, 0x8f7ceb76d9ea0d8d},
    {1168, {KMINT_F16, .out = KMINT_F32}, 0xe1ee555cff727a32},
    {1168, {KMINT_F32, .bias = KMINT_F32}, 0x631a8cbde3d149be},
    {1168, {KMINT_E4M3, .scaling = PER_TENSOR}, 0x932e069df9c4c2e3},
    {1168, {KMINT_E4M3, KMINT_E5M2, KMINT_F32, KMINT_BF16, PER_ROW_AND_COLUMN}, 0x3192fbebeeb66fce},
    {1168, {KMINT_E5M2, KMINT_E4M3, KMINT_F16, .scaling = PER_ROW}, 0xc941f4509351e775},
    {1168, {KMINT_E4M3, KMINT_E4M3, KMINT_F32, KMINT_F32, PER_BLOCK}, 0x17fc5dad6f80cb84},
    {2048, {KMINT_E4M3, .out = KMINT_F32, .scaling = PER_TENSOR}, 0x3ddae9e0870cf2b1},
    {4096, {KMINT_E4M3, .out = KMINT_F32, .scaling = PER_BLOCK}, 0x89ef9ea5a2c73108},
    {128, {KMINT_E4M3, .out = KMINT_F32, .scaling = PER_BLOCK}, 0x2710522e55cb00fb},
};

Test(gemm_bits, golden_hashes_on_sm_90) {
    enum { M = 100, N = 264 };
    static float out[M * N];
    rig_start();
    const km_arch *arch = km_gpu_device()->arch;
    if (arch->version != 90)
        cr_skip_test("the hashes are those of sm_90, and this is %s", arch->name);
    cr_assert_eq(kmint_numerics_version(), GOLDEN_VERSION, "a new numerics version needs its hashes");
    for (size_t i = 0; i < KM_COUNT(golden); i++) {
        /* mma.sync, which stands in for other architectures here, has wgmma's bits except in FP8. */
        if (arch->matrix_unit != KM_WGMMA && km_dtype_is_fp8(golden[i].types.a))
            continue;
        const rig made = rig_run((product){M, N, golden[i].k, .types = golden[i].types});
        const size_t bytes = (size_t)km_dtype_bytes(made.args.out.dtype) * M * N;
        km_gpu_download(out, made.args.out.data, bytes);
        const unsigned long long hash = XXH3_64bits(out, bytes);
        cr_expect_eq(hash, golden[i].hash, "case %zu has the hash 0x%016llx", i, hash);
        rig_free(&made);
    }
}
