/* An entry of grouped_matmul, moe or a 4-bit linear layer covers all its calls, with a few kernels that fit
 * every target. */
#include "calls.h"

#include "base/dtype.h"
#include "base/util.h"
#include "manifest/kernels.h"
#include "manifest/manifest.h"
#include "ops/sequence.h"
#include "support/numbers.h"
#include "support/test.h"

#include <stdio.h>
#include <string.h>

/* Spread evenly over the octaves, so that small sizes come up often. */
static int32_t random_size(uint64_t *state, int64_t unit, int64_t most) {
    const int octaves = 64 - __builtin_clzll((uint64_t)(most / unit));
    return (int32_t)(unit *
                     km_random_between(state, 1, most / unit >> km_random_between(state, 0, octaves - 1)));
}

static km_problem random_product(uint64_t *state) {
    static const kmint_dtype dtypes[] = {KMINT_BF16, KMINT_F16, KMINT_F32, KMINT_E4M3, KMINT_E4M3};
    const kmint_dtype dtype = dtypes[km_random(state) % KM_COUNT(dtypes)];
    const int32_t scales = km_dtype_is_fp8(dtype) ? (int32_t)(km_random(state) % 3) : 0;
    const int32_t activation = (int32_t)(km_random(state) % 6);
    const int64_t unit = km_random(state) % 2 ? 16 : 1;
    const int64_t n_unit = !activation ? unit : scales == KM_SCALES_BLOCK ? 256 : 2 * unit;
    km_problem entry = {
        KM_OP_GROUPED_MATMUL,
        {[KM_GEMM_DTYPE] = (int32_t)dtype, [KM_GEMM_SCALES] = scales, [KM_GEMM_ACTIVATION] = activation}};
    entry.field[KM_GEMM_BATCH] = random_size(state, 1, KM_GEMM_MAX_GROUPS);
    entry.field[KM_GEMM_N] = random_size(state, n_unit, 32768);
    entry.field[KM_GEMM_K] = random_size(state, unit, 16384);
    entry.field[KM_GEMM_OUT_DTYPE] = km_random(state) % 4 ? 0 : KMINT_F32;
    entry.field[KM_GEMM_B_LAYOUT] = km_random(state) % 4 == 0;
    return entry;
}

static km_problem random_layer(uint64_t *state) {
    const bool fp8 = km_random(state) % 3;
    const int32_t scales = fp8 ? (int32_t)(km_random(state) % 4) : 0;
    const int64_t unit = km_random(state) % 2 ? 16 : 1;
    km_problem entry = {KM_OP_MOE, {[KM_MOE_WEIGHT_DTYPE] = fp8 ? KMINT_E4M3 : 0, [KM_MOE_SCALES] = scales}};
    entry.field[KM_MOE_EXPERTS] = random_size(state, 1, KM_GEMM_MAX_GROUPS);
    entry.field[KM_MOE_HIDDEN] = random_size(state, unit, 20000);
    entry.field[KM_MOE_INTERMEDIATE] = random_size(state, scales == KM_SCALES_BLOCK ? 128 : unit, 20000);
    entry.field[KM_MOE_DTYPE] = km_random(state) % 2 ? KMINT_BF16 : KMINT_F16;
    entry.field[KM_MOE_ACTIVATION] = (int32_t)(km_random(state) % 2);
    return entry;
}

static const char *text_of(const km_problem *problem) {
    static km_buffer text;
    km_buffer_free(&text);
    km_problem_print(problem, &text);
    return km_buffer_text(&text);
}

/* Marks the launches that have this problem as empty. */
static kmint_status strike(const km_problem *problem, void *user) {
    km_sequence *sequence = user;
    for (int i = 0; i < sequence->count; i++)
        sequence->calls[i].empty |= memcmp(problem, &sequence->calls[i].problem, sizeof *problem) == 0;
    return KMINT_OK;
}

/* The entry, as a user wrote it, covers the call, and is the one that `plan --seen` would give. */
static void assert_covers(km_problem entry, const void *args) {
    const km_op *op = km_op_at((km_op_id)entry.op);
    km_sequence sequence;
    KM_ASSERT_OK(op->complete(&entry));
    KM_ASSERT_OK(km_sequence_describe(op, args, &sequence));
    cr_assert_gt(sequence.count, 0);
    KM_ASSERT_OK(op->expand(&entry, strike, &sequence));
    for (int i = 0; i < sequence.count; i++)
        if (!sequence.calls[i].empty)
            cr_assert_fail("%s is not covered", text_of(&sequence.calls[i].problem));
    const km_problem seen = op->compose ? sequence.entry : op->entry_of(&sequence.calls[0].problem);
    if (memcmp(&seen, &entry, sizeof seen) != 0)
        cr_assert_fail("a call of %s is recorded as another entry", text_of(&entry));
}

static void misalign(uint64_t *state, kmint_tensor *tensor) {
    if (km_random(state) % 8 == 0)
        tensor->data = (char *)tensor->data + 4;
}

Test(experts, a_grouped_entry_covers_every_count_of_rows_and_any_alignment) {
    uint64_t state = 1;
    for (int trial = 0; trial < 3000; trial++) {
        const km_problem entry = random_product(&state);
        const bool counts = trial % 2;
        kmint_grouped_matmul_args args =
            grouped_call(&entry, random_size(&state, 1, counts ? 2048 : 1 << 20), counts);
        args.expected_rows = trial % 3 ? 0 : random_size(&state, 1, 1 << 30);
        misalign(&state, &args.a);
        misalign(&state, &args.b);
        assert_covers(entry, &args);
    }
}

Test(experts, a_layers_entry_covers_every_batch_every_k_and_any_layout) {
    uint64_t state = 2;
    for (int trial = 0; trial < 2000; trial++) {
        const km_problem entry = random_layer(&state);
        const int64_t tokens = random_size(&state, 1, 65536);
        kmint_moe_args args = moe_call(&entry, tokens, random_size(&state, 1, 12));
        args.all_experts = trial % 3 ? 0 : random_size(&state, 1, 4096);
        misalign(&state, &args.x);
        misalign(&state, &args.gate_up);
        if (trial % 5 == 0 && entry.field[KM_MOE_SCALES] != KM_SCALES_BLOCK)
            args.down = kmint_transposed(kmint_matrices(args.down.data, args.down.dtype, args.down.shape[0],
                                                        args.down.shape[2], args.down.shape[1]));
        assert_covers(entry, &args);
    }
}

static kmint_status assert_fits(const km_problem *problem, void *user) {
    const km_arch *arch = *(const km_arch **)user;
    km_recipe recipe = {0};
    const kmint_status status = km_op_at((km_op_id)problem->op)->choose(problem, arch, &recipe);
    if (recipe.block.shared_bytes > (uint32_t)arch->shared_bytes || recipe.block.threads[0] > 1024)
        cr_assert_fail("on %s, %s has %u threads and %u bytes of shared memory", arch->name, text_of(problem),
                       recipe.block.threads[0], recipe.block.shared_bytes);
    return status;
}

static void assert_few_kernels_fit(km_problem entry, const km_arch *arch, size_t most) {
    km_workload workload = {0};
    km_kernel_list list = {0};
    KM_ASSERT_OK(km_workload_add(&workload, entry));
    KM_ASSERT_OK(km_workload_expand(&workload, assert_fits, (void *)&arch));
    KM_ASSERT_OK(km_kernel_list_add(&list, &workload, arch));
    cr_assert(list.count >= 1 && list.count <= most, "on %s, %s has %zu kernels", arch->name, text_of(&entry),
              list.count);
    km_kernel_list_free(&list);
    km_workload_free(&workload);
}

/* Beside its two products, a layer has two sorts, two quantisers and the kernel that combines. */
Test(experts, a_few_kernels_that_fit_serve_an_entry_on_every_target) {
    enum { PER_PRODUCT = KM_GEMM_MENU + 1, PER_LAYER = 2 * PER_PRODUCT + 5 };
    uint64_t state = 3;
    for (size_t i = 0; km_arch_at(i); i++)
        for (int trial = 0; trial < (km_arch_at(i)->matrix_unit == KM_WGMMA ? 200 : 30); trial++) {
            assert_few_kernels_fit(random_product(&state), km_arch_at(i), PER_PRODUCT);
            assert_few_kernels_fit(random_layer(&state), km_arch_at(i), PER_LAYER);
        }
}

/* ---- Packed weights ---- */

static km_packing random_packing(uint64_t *state) {
    const int format = (int)km_random_between(state, KMINT_WEIGHT_INT4, KMINT_WEIGHT_NVFP4);
    if (format >= KMINT_WEIGHT_MXFP4)
        return (km_packing){format, format == KMINT_WEIGHT_MXFP4 ? 32 : 16};
    return (km_packing){format, km_random(state) % 4 ? 32 << km_random(state) % 3 : 0};
}

static kmint_tensor packed_weight(void *data, km_packing packing, int64_t experts, int64_t n, int64_t k) {
    int64_t bytes = 0;
    KM_ASSERT_OK(kmint_packed_row_bytes((kmint_weight_format)packing.format, packing.group, k, &bytes));
    return experts ? kmint_matrices(data, KMINT_U8, experts, km_round_up(n, 8), bytes)
                   : kmint_matrix(data, KMINT_U8, km_round_up(n, 8), bytes);
}

static km_problem parsed(const char *op, const char *sizes, km_packing packing, kmint_activation activation) {
    km_buffer text = {0};
    km_workload workload = {0};
    km_buffer_printf(&text, "{\"op\": \"%s\", %s, \"weight_format\": \"%s\", \"activation\": \"%s\"", op,
                     sizes, km_weight_formats[packing.format], km_gemm_activations[activation]);
    if (packing.group)
        km_buffer_printf(&text, ", \"group\": %d", packing.group);
    km_buffer_printf(&text, "}");
    KM_ASSERT_OK(km_manifest_parse_entry("a test", text.data, &workload));
    const km_problem entry = workload.entries[0];
    km_workload_free(&workload);
    km_buffer_free(&text);
    return entry;
}

/* Every other trial is for Hopper, and the rest take the other targets in turn. */
static const km_arch *target_of(int trial) {
    size_t count = 0;
    while (km_arch_at(count))
        count++;
    const km_arch *hopper = NULL;
    KM_ASSERT_OK(km_arch_find("sm_90a", &hopper));
    return trial % 2 ? hopper : km_arch_at((size_t)trial / 2 % (count ? count : 1));
}

Test(experts, a_packed_linear_layers_entry_covers_its_calls_with_a_few_kernels_that_fit) {
    uint64_t state = 4;
    for (int trial = 0; trial < 200; trial++) {
        const km_packing packing = random_packing(&state);
        const kmint_activation activation = trial % 3 ? 0 : (kmint_activation)km_random_between(&state, 1, 5);
        const int n = random_size(&state, activation ? 16 : 1, 60000), m = random_size(&state, 1, 30000);
        const int k = random_size(&state, km_max(packing.group, 16), 20000);
        kmint_linear_args args = {.size = sizeof args,
                                  .input = kmint_matrix(address(A), KMINT_BF16, m, k),
                                  .weight = packed_weight(address(B), packing, 0, n, k),
                                  .out = kmint_matrix(address(OUT), KMINT_BF16, m, activation ? n / 2 : n),
                                  .workspace = kmint_vector(address(WORKSPACE), KMINT_U8, INT64_C(1) << 32),
                                  .activation = activation,
                                  .weight_format = (kmint_weight_format)packing.format,
                                  .weight_group = packing.group,
                                  .weight_scale_dtype = KMINT_BF16};
        misalign(&state, &args.input);
        char sizes[64];
        (void)snprintf(sizes, sizeof sizes, "\"n\": %d, \"k\": %d", n, k);
        const km_problem entry = parsed("linear", sizes, packing, activation);
        assert_covers(entry, &args);
        assert_few_kernels_fit(entry, target_of(trial), KM_GEMM_MENU + 2);
    }
}

Test(experts, a_packed_expert_layers_entry_covers_its_calls_with_a_few_kernels_that_fit) {
    uint64_t state = 5;
    for (int trial = 0; trial < 200; trial++) {
        const km_packing packing = random_packing(&state);
        const int64_t unit = km_max(packing.group, 16);
        const int experts = random_size(&state, 1, KM_GEMM_MAX_GROUPS);
        const int hidden = random_size(&state, unit, 8192), intermediate = random_size(&state, unit, 8192);
        const km_problem plain = {KM_OP_MOE, {experts, hidden, intermediate, KMINT_BF16}};
        kmint_moe_args args = moe_call(&plain, random_size(&state, 1, 65536), random_size(&state, 1, 12));
        args.gate_up = packed_weight(args.gate_up.data, packing, experts, 2 * (int64_t)intermediate, hidden);
        args.down = packed_weight(args.down.data, packing, experts, hidden, intermediate);
        args.activation = (kmint_activation)km_random_between(&state, 1, 5);
        args.weight_format = (kmint_weight_format)packing.format;
        args.weight_group = packing.group;
        args.weight_scale_dtype = KMINT_BF16;
        misalign(&state, &args.x);
        char sizes[96];
        (void)snprintf(sizes, sizeof sizes, "\"experts\": %d, \"hidden\": %d, \"intermediate\": %d", experts,
                       hidden, intermediate);
        const km_problem entry = parsed("moe", sizes, packing, args.activation);
        assert_covers(entry, &args);
        assert_few_kernels_fit(entry, target_of(trial), 2 * (KM_GEMM_MENU + 1) + 5);
    }
}
