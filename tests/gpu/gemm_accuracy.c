/* Every element against FP64: random problems, awkward sizes, huge offsets, and values that are not finite.
 */
#include "base/dtype.h"
#include "base/util.h"
#include "gemm_rig.h"
#include "support/numbers.h"

#include <math.h>

#define PICK(state, ...)                                                                                     \
    ((const int[]){__VA_ARGS__})[km_random(state) % KM_COUNT(((const int[]){__VA_ARGS__}))]

/* Rounding can hide one lost product, which exact sums cannot; they in turn say nothing about rounding. */
static void expect_accurate_and_exact(product wanted) {
    expect_accurate(wanted);
    wanted.values = REF_INTEGERS;
    expect_accurate(wanted);
}

static dtypes random_dtypes(uint64_t *state, bool fp8) {
    dtypes types = {.bias = (kmint_dtype)PICK(state, 0, 0, KMINT_BF16, KMINT_F16, KMINT_F32)};
    if (fp8) {
        types.a = (kmint_dtype)PICK(state, KMINT_E4M3, KMINT_E5M2);
        types.b = (kmint_dtype)PICK(state, KMINT_E4M3, KMINT_E5M2);
        types.out = (kmint_dtype)PICK(state, KMINT_BF16, KMINT_F16, KMINT_F32);
        types.scaling =
            (scaling)PICK(state, PER_TENSOR, PER_ROW, PER_COLUMN, PER_ROW_AND_COLUMN, PER_BLOCK, PER_BLOCK);
    } else {
        types.a = (kmint_dtype)PICK(state, KMINT_BF16, KMINT_BF16, KMINT_F16, KMINT_F16, KMINT_F32);
        types.out = (kmint_dtype)PICK(state, 0, KMINT_F32);
    }
    return types;
}

static int64_t random_size(uint64_t *state, int64_t most) {
    return km_random_between(state, 1, km_max(most >> km_random_between(state, 0, 6), 1));
}

static int random_layout(uint64_t *state, bool aligned) {
    const int order = PICK(state, 0, 0, TRANSPOSED);
    const int batching = PICK(state, 0, 0, INTERLEAVED);
    return order | batching | (aligned ? PADDED : PICK(state, 0, PADDED | OFFSET, ODD_STRIDE, SPREAD));
}

static void expect_random_products(uint64_t seed, bool fp8) {
    uint64_t *state = &seed;
    rig_start();
    for (int i = 0; i < 16; i++) {
        product wanted = {.types = random_dtypes(state, fp8)};
        wanted.batch = PICK(state, 0, 0, 1, 3, 20);
        wanted.m = random_size(state, 1500);
        wanted.n = random_size(state, wanted.batch > 1 ? 1000 : 6000);
        wanted.k = random_size(state, 2000);
        wanted.a_layout = random_layout(state, km_random(state) % 8 != 0);
        wanted.a_layout |= PICK(state, 0, 0, 0, SHARED);
        wanted.b_layout = random_layout(state, km_random(state) % 8 != 0);
        wanted.b_layout |= PICK(state, 0, 0, 0, SHARED);
        wanted.out_layout = km_random(state) % 2 ? PADDED : random_layout(state, false);
        wanted.small_layout = random_layout(state, false);
        wanted.open_shape = km_random(state) % 4 == 0;
        expect_accurate_and_exact(wanted);
    }
}

/* Each seed is a test of its own, so that their kernels compile in parallel. */
#define RANDOM_PRODUCTS(seed)                                                                                \
    Test(gemm_accuracy, random_products_##seed) {                                                            \
        expect_random_products(seed, false);                                                                 \
    }                                                                                                        \
    Test(gemm_accuracy, random_fp8_products_##seed) {                                                        \
        expect_random_products(100 + (seed), true);                                                          \
    }
RANDOM_PRODUCTS(1)
RANDOM_PRODUCTS(2)
RANDOM_PRODUCTS(3)

Test(gemm_accuracy, layers_of_real_models) {
    const product products[] = {
        {3, 50257, 768, .types.bias = KMINT_BF16},
        {200, 50257, 768, .types = {KMINT_F16, .out = KMINT_F32}},
        {40, 16160, 7168, .types.out = KMINT_F32},
        {1000, 5120, 2880, .types.bias = KMINT_BF16},
        {17, 128, 2880, .types = {.out = KMINT_F32, .bias = KMINT_BF16}},
        {64, 28672, 4096, .batch = 0},
        {65536, 128, 2048, .batch = 0},
        {64, 700, 1, .batch = 5, .types.a = KMINT_F32, .a_layout = SHARED}, /* rotary embeddings */
        {1, 7168, 2048, .types = {KMINT_E4M3, .scaling = PER_BLOCK}},
        {2500, 2112, 7168, .types = {KMINT_E4M3, .scaling = PER_BLOCK}, .small_layout = TRANSPOSED},
        {1100, 6144, 4096, .types = {KMINT_E4M3, .bias = KMINT_BF16}},
    };
    rig_start();
    for (size_t i = 0; i < KM_COUNT(products); i++)
        expect_accurate_and_exact(products[i]);
}

Test(gemm_accuracy, attention_views_leave_their_gaps_alone) {
    const int views = INTERLEAVED | PADDED;
    rig_start();
    for (int variant = 0; variant < 16; variant++)
        expect_accurate((product){.batch = variant & 1 ? 128 : 16,
                                  .m = variant & 2 ? 250 : 3,
                                  .n = variant & 4 ? 512 : 128,
                                  .k = variant & 4 ? 128 : 512,
                                  .types.a = variant & 8 ? KMINT_E4M3 : KMINT_BF16,
                                  .a_layout = views,
                                  .out_layout = views});
}

static const dtypes families[] = {{KMINT_BF16, .bias = KMINT_F32},
                                  {KMINT_F32, .bias = KMINT_F32},
                                  {KMINT_E5M2, .bias = KMINT_F32, .scaling = PER_BLOCK}};

Test(gemm_accuracy, sizes_of_zero_and_one) {
    static const int64_t sizes[] = {0, 1, 136};
    rig_start();
    for (size_t family = 0; family < KM_COUNT(families); family++)
        for (int i = 0; i < 27; i++)
            expect_accurate((product){sizes[i % 3], sizes[i / 3 % 3], sizes[i / 9], .types = families[family],
                                      .a_layout = PADDED, .b_layout = PADDED, .values = REF_INTEGERS});
}

/* TMA stores 16 bytes at a time, whatever the width of the output. */
Test(gemm_accuracy, a_slice_of_a_padded_buffer_leaves_the_padding_alone) {
    rig_start();
    for (int64_t n = 1025; n <= 1032; n++)
        for (kmint_dtype out = KMINT_F32; out <= KMINT_F16; out++)
            expect_accurate((product){300, n, 64, .types = {KMINT_F16, .out = out}, .out_layout = PADDED,
                                      .open_shape = true});
}

Test(gemm_accuracy, a_batch_of_over_65535) {
    rig_start();
    for (size_t family = 0; family < KM_COUNT(families); family++)
        expect_accurate((product){2, 8, 16, .batch = 70000, .types = families[family]});
}

Test(gemm_accuracy, rows_with_a_stride_of_zero) {
    rig_start();
    expect_accurate((product){70, 90, 128, .a_layout = REPEATED});
    expect_accurate((product){70, 90, 128, .b_layout = REPEATED});
}

Test(gemm_accuracy, offsets_past_2_to_the_31) {
    rig_start();
    expect_accurate((product){65536, 32776, 16, .values = REF_INTEGERS});
    for (size_t family = 0; family < KM_COUNT(families); family++)
        for (int variant = 0; variant < 4; variant++) {
            const int far = FAR | (variant & 1 ? OFFSET : 0);
            product wanted = {40, 48, 160, .batch = variant & 2 ? 3 : 0, .types = families[family]};
            int *layouts[] = {&wanted.a_layout, &wanted.b_layout, &wanted.out_layout};
            for (size_t i = 0; i < KM_COUNT(layouts); i++) {
                *layouts[i] = far;
                expect_accurate(wanted);
                *layouts[i] = 0;
            }
        }
}

/* The reference demands NaN or infinity exactly where FP64 has them. They sit at the ends of K and of the
 * tiles, where a kernel that pads only one operand with zeros would spread them. */
static void expect_confined(product wanted) {
    const rig made = rig_make(wanted);
    for (role which = ROLE_A; which <= ROLE_B; which++) {
        const kmint_dtype dtype = which == ROLE_A ? made.args.a.dtype : made.args.b.dtype;
        const int64_t rows = which == ROLE_A ? wanted.m : wanted.n;
        /* e4m3 has no infinity, so it gets its other NaN. */
        const uint32_t nan = dtype == KMINT_E4M3 ? 0x7f : km_encode(dtype, NAN);
        const uint32_t infinity = dtype == KMINT_E4M3   ? 0xff
                                  : dtype == KMINT_E5M2 ? 0x7c
                                                        : km_encode(dtype, INFINITY);
        rig_set_bits(&made, which, 1, 0, nan);
        rig_set_bits(&made, which, 3, wanted.k - 1, infinity);
        rig_set_bits(&made, which, rows - 1, 0, infinity);
    }
    rig_launch(&made, NULL);
    rig_expect_accurate(&made);
    rig_free(&made);
}

Test(gemm_accuracy, nan_and_infinity_stay_in_their_row_or_column) {
    const dtypes types[] = {{.a = KMINT_BF16},
                            {.a = KMINT_F16},
                            {.a = KMINT_F32},
                            {KMINT_E4M3, .b = KMINT_E5M2},
                            {KMINT_E5M2, KMINT_E4M3, KMINT_F16, .scaling = PER_BLOCK}};
    rig_start();
    for (size_t i = 0; i < KM_COUNT(types); i++) {
        expect_confined((product){7, 203, 336, .types = types[i]});
        expect_confined((product){1301, 2051, 336, .types = types[i]});
        expect_confined((product){77, 203, 333, .types = types[i]});
    }
}
