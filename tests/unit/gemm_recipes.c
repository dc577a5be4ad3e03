/* A finite set of kernels serves every call: entries cover their calls, and recipes are few and fit. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm/gemm.h"
#include "ops/tensor.h"
#include "support/numbers.h"
#include "support/test.h"

#include <string.h>
#include <xxhash.h>

enum { MOST_KERNELS = 12, MOST_THREADS = 1024 };

static const char *text_of(const km_problem *problem) {
    static km_buffer text;
    km_buffer_free(&text);
    km_problem_print(problem, &text);
    return km_buffer_text(&text);
}

/* Spread evenly over the octaves up to `most`, so that 1 and the edges of small buckets come up often. */
static int64_t random_size(uint64_t *state, int64_t most) {
    const int octaves = 64 - __builtin_clzll((uint64_t)most);
    return km_random_between(state, 1, most >> km_random_between(state, 0, octaves - 1));
}

/* Dtypes, layouts and scales at random; the sizes are left to the caller. */
static km_problem random_entry(uint64_t *state) {
    static const kmint_dtype dtypes[] = {KMINT_BF16, KMINT_F16,  KMINT_F32,
                                         KMINT_E4M3, KMINT_E4M3, KMINT_E5M2};
    const kmint_dtype dtype = dtypes[km_random(state) % KM_COUNT(dtypes)];
    km_problem entry = {.op = KM_OP_GEMM, .field[KM_GEMM_DTYPE] = (int32_t)dtype};
    entry.field[KM_GEMM_OUT_DTYPE] = km_random(state) % 3 ? 0 : KMINT_F32;
    entry.field[KM_GEMM_A_LAYOUT] = km_random(state) % 4 == 0;
    entry.field[KM_GEMM_B_LAYOUT] = km_random(state) % 4 == 0;
    if (km_dtype_is_fp8(dtype))
        entry.field[KM_GEMM_SCALES] = (int32_t)km_random_between(state, KM_SCALES_TENSOR, KM_SCALES_BLOCK);
    return entry;
}

static km_problem random_layer(uint64_t *state) {
    km_problem entry = random_entry(state);
    const int64_t unit = km_random(state) % 2 ? 64 : 1;
    entry.field[KM_GEMM_N] = (int32_t)(unit * random_size(state, 262144 / unit));
    entry.field[KM_GEMM_K] = (int32_t)(unit * random_size(state, 32768 / unit));
    entry.field[KM_GEMM_BATCH] = km_random(state) % 4 ? 0 : (int32_t)random_size(state, 300);
    return entry;
}

static kmint_tensor operand(int index, kmint_dtype dtype, int64_t batch, int64_t rows, int64_t columns,
                            bool column_major) {
    const void *data =
        (void *)((uintptr_t)(index + 1) << 50); // NOLINT(performance-no-int-to-ptr): never read
    return column_major ? kmint_transposed(kmint_matrices(data, dtype, batch, columns, rows))
                        : kmint_matrices(data, dtype, batch, rows, columns);
}

/* The problem of a call with packed operands, which the entry, as a user wrote it, must cover. */
static km_problem problem_of_call(const km_problem *entry, int64_t batch, int64_t m, int64_t n, int64_t k) {
    const km_gemm_shape shape = km_gemm_shape_of(entry);
    kmint_gemm_args args = {.size = sizeof args,
                            .a = operand(0, shape.a, batch, m, k, !shape.a_k_major),
                            .b = operand(1, shape.b, batch, k, n, shape.b_k_major),
                            .out = operand(2, shape.out, batch, m, n, false),
                            .open_shape = shape.open};
    if (shape.scaling != KM_SCALING_NONE) {
        const bool block = shape.scaling == KM_SCALING_BLOCK;
        const int64_t k_blocks = km_ceil_div(k, KM_FP8_BLOCK);
        args.b_scale_layout = block ? KMINT_SCALE_LAYOUT_NK : 0;
        args.a_scale = operand(3, KMINT_F32, 1, m, block ? k_blocks : 1, false);
        args.b_scale =
            operand(4, KMINT_F32, 1, block ? km_ceil_div(n, KM_FP8_BLOCK) : 1, block ? k_blocks : n, false);
    }
    km_call call;
    KM_ASSERT_OK(km_op_gemm.describe(&args, &call));
    return call.problem;
}

static void expand(km_problem entry, km_problem_visitor visit, void *user) {
    KM_ASSERT_OK(km_op_gemm.complete(&entry));
    KM_ASSERT_OK(km_op_gemm.expand(&entry, visit, user));
}

typedef struct search {
    km_problem wanted;
    bool found;
} search;

static kmint_status look_for(const km_problem *problem, void *user) {
    search *looking = user;
    looking->found |= memcmp(problem, &looking->wanted, sizeof *problem) == 0;
    return KMINT_OK;
}

static void assert_covers(km_problem entry, km_problem problem) {
    search looking = {problem, false};
    expand(entry, look_for, &looking);
    if (looking.found)
        return;
    km_buffer text = {0};
    km_problem_print(&entry, &text);
    cr_assert_fail("%s does not cover %s", km_buffer_text(&text), text_of(&problem));
}

Test(gemm_recipes, an_entry_covers_every_call_of_its_layer) {
    uint64_t state = 1;
    for (int trial = 0; trial < 3000; trial++) {
        km_problem entry = random_layer(&state);
        const int32_t *field = entry.field;
        const int64_t m = random_size(&state, field[KM_GEMM_BATCH] ? 1024 : 70000);
        if (trial % 3 == 0)
            entry.field[KM_GEMM_MAX_M] = (int32_t)km_random_between(&state, m, 2 * m);
        const km_problem problem =
            problem_of_call(&entry, km_max(field[KM_GEMM_BATCH], 1), m, field[KM_GEMM_N], field[KM_GEMM_K]);
        assert_covers(entry, problem);
        assert_covers(km_op_gemm.entry_of(&problem), problem);
    }
}

Test(gemm_recipes, an_open_entry_covers_every_size) {
    uint64_t state = 2;
    for (int trial = 0; trial < 1000; trial++) {
        km_problem entry = random_entry(&state);
        entry.field[KM_GEMM_OPEN_SHAPE] = true;
        const int64_t unit = trial % 2 ? 16 : 1;
        const int64_t batch = random_size(&state, 300);
        const int64_t m = unit * random_size(&state, 8192 / unit);
        const int64_t n = unit * random_size(&state, 32768 / unit);
        const km_problem problem = problem_of_call(&entry, batch, m, n, unit * random_size(&state, 4096));
        assert_covers(entry, problem);
        assert_covers(km_op_gemm.entry_of(&problem), problem);
    }
}

typedef struct kernels {
    const km_arch *arch;
    uint64_t hashes[MOST_KERNELS];
    int count;
} kernels;

static uint64_t hash_of(const km_recipe *recipe) {
    uint64_t hash = XXH3_64bits(recipe->template_name, strlen(recipe->template_name));
    for (const kmint_constant *constant = recipe->constants; constant->name; constant++)
        hash = XXH3_64bits_withSeed(&constant->value, sizeof constant->value, hash);
    return hash;
}

/* Checks that the problem's recipe fits, and that its kernel is not one too many. */
static kmint_status collect(const km_problem *problem, void *user) {
    kernels *seen = user;
    km_recipe recipe = {0};
    if (km_op_gemm.choose(problem, seen->arch, &recipe) != KMINT_OK)
        return KMINT_ERROR_UNSUPPORTED;
    if (recipe.block.shared_bytes > (uint32_t)seen->arch->shared_bytes ||
        recipe.block.threads[0] > MOST_THREADS)
        cr_assert_fail("on %s, %s has %u threads and %u bytes of shared memory", seen->arch->name,
                       text_of(problem), recipe.block.threads[0], recipe.block.shared_bytes);
    const uint64_t hash = hash_of(&recipe);
    for (int i = 0; i < seen->count; i++)
        if (seen->hashes[i] == hash)
            return KMINT_OK;
    if (seen->count == MOST_KERNELS)
        cr_assert_fail("on %s, %s needs a 13th kernel", seen->arch->name, text_of(problem));
    seen->hashes[seen->count++] = hash;
    return KMINT_OK;
}

Test(gemm_recipes, at_most_12_kernels_serve_every_m_of_a_layer) {
    uint64_t state = 3;
    for (size_t i = 0; km_arch_at(i); i++)
        for (int trial = 0; trial < 100; trial++) {
            kernels seen = {.arch = km_arch_at(i)};
            expand(random_layer(&state), collect, &seen);
            cr_assert_geq(seen.count, 1);
        }
}

/* M = 1 and a single block are left out: there, a call's layout or scaling reads as another one. */
Test(gemm_recipes, at_most_12_kernels_serve_200_open_shapes) {
    uint64_t state = 4;
    for (size_t i = 0; km_arch_at(i); i++)
        for (int trial = 0; trial < 12; trial++) {
            km_problem entry = random_entry(&state);
            entry.field[KM_GEMM_OPEN_SHAPE] = true;
            kernels seen = {.arch = km_arch_at(i)};
            for (int shape = 0; shape < 200; shape++) {
                const int64_t batch = shape % 2 ? 1 : random_size(&state, 200);
                const int64_t m = 1 + random_size(&state, 16384);
                const int64_t n = 16 * random_size(&state, 2048);
                const int64_t k = KM_FP8_BLOCK + (shape % 10 ? 16 : 1) * random_size(&state, 1024);
                const km_problem problem = problem_of_call(&entry, batch, m, n, k);
                KM_ASSERT_OK(collect(&problem, &seen));
            }
        }
}

Test(gemm_recipes, the_largest_sizes_have_a_recipe) {
    for (size_t i = 0; km_arch_at(i); i++)
        for (int field = KM_GEMM_BATCH; field <= KM_GEMM_K; field++) {
            km_problem entry = {KM_OP_GEMM, {[KM_GEMM_N] = 64, [KM_GEMM_K] = 64}};
            entry.field[field] = KM_LARGEST_SIZE;
            expand(entry, collect, &(kernels){.arch = km_arch_at(i)});
        }
}

Test(gemm_recipes, a_bad_entry_is_refused_with_the_rule) {
    const struct {
        km_problem entry;
        const char *message;
    } cases[] = {
        {{KM_OP_GEMM, {[KM_GEMM_K] = 64}}, "n is missing"},
        {{KM_OP_GEMM, {[KM_GEMM_N] = 64}}, "k is missing"},
        {{KM_OP_GEMM, {[KM_GEMM_N] = 64, [KM_GEMM_OPEN_SHAPE] = true}}, "they must be left out"},
        {{KM_OP_GEMM, {[KM_GEMM_SCALES] = KM_SCALES_BLOCK}}, "scales is \"block\" but dtype is bf16"},
        {{KM_OP_BMM_FP8, {[KM_GEMM_DTYPE] = KMINT_BF16}}, "dtype is bf16; it names the inputs' FP8 type"},
    };
    for (size_t i = 0; i < KM_COUNT(cases); i++) {
        km_problem entry = cases[i].entry;
        KM_ASSERT_FAILS(km_op_gemm.complete(&entry), KMINT_ERROR_INVALID, cases[i].message);
    }
}
