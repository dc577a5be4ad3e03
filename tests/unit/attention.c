/* Attention's checks, its launches and its manifest entries. */
#include "ops/attention/attention.h"

#include "base/util.h"
#include "support/fake_cuda/state.h"
#include "support/test.h"

#include <math.h>
#include <string.h>

/* Packed, at a made-up address that `place` keeps apart from the others. */
static kmint_tensor4 tensor(uintptr_t place, kmint_dtype dtype, int64_t batch, int64_t heads, int64_t rows,
                            int64_t columns) {
    void *address = (void *)(place << 44); // NOLINT(performance-no-int-to-ptr): it is never followed
    return (kmint_tensor4){address,
                           dtype,
                           4,
                           {batch, heads, rows, columns},
                           {heads * rows * columns, rows * columns, columns, 1}};
}

static kmint_attention_args call_of(int64_t queries, int64_t keys, kmint_dtype mask) {
    return (kmint_attention_args){.size = sizeof(kmint_attention_args),
                                  .query = tensor(1, KMINT_BF16, 2, 32, queries, 128),
                                  .key = tensor(2, KMINT_BF16, 2, 8, keys, 128),
                                  .value = tensor(3, KMINT_BF16, 2, 8, keys, 64),
                                  .out = tensor(4, KMINT_BF16, 2, 32, queries, 64),
                                  .mask = mask ? tensor(5, mask, 2, 1, queries, keys) : (kmint_tensor4){0},
                                  .workspace =
                                      kmint_vector(tensor(6, 0, 0, 0, 0, 0).data, KMINT_U8, 1 << 30)};
}

static kmint_status describe(const kmint_attention_args *args) {
    km_sequence sequence;
    return km_sequence_describe(&km_op_attention, args, &sequence);
}

Test(attention, refuses_what_it_cannot_honour) {
    const kmint_attention_args good = call_of(5, 7, KMINT_BOOL);
    KM_ASSERT_OK(describe(&good));
    kmint_attention_args args = good;
    args.out.shape[3] = 32;
    KM_ASSERT_FAILS(describe(&args), KMINT_ERROR_INVALID, "out is [2, 32, 5, 32]; it must be [2, 32, 5, 64]");
    args = good;
    args.key.shape[0] = 1;
    KM_ASSERT_FAILS(describe(&args), KMINT_ERROR_INVALID, "the same batch");
    args = good;
    args.value.shape[1] = 0;
    KM_ASSERT_FAILS(describe(&args), KMINT_ERROR_INVALID, "heads that divides");
    args = good;
    args.out.data = args.query.data;
    KM_ASSERT_FAILS(describe(&args), KMINT_ERROR_INVALID, "query");
    args = good;
    args.scale = NAN;
    KM_ASSERT_FAILS(describe(&args), KMINT_ERROR_INVALID, "it must be finite");
    args = good;
    args.workspace = (kmint_tensor){0};
    KM_ASSERT_FAILS(describe(&args), KMINT_ERROR_INVALID, "workspace has 0 bytes");
    args = good;
    args.log_sums = kmint_matrices(tensor(9, KMINT_F32, 2, 32, 5, 1).data, KMINT_F32, 2, 32, 5);
    KM_ASSERT_FAILS(describe(&args), KMINT_ERROR_INVALID, "there must be no mask");
    args.mask = (kmint_tensor4){0};
    KM_ASSERT_OK(describe(&args));
    args.log_sums.shape[2] = 4;
    KM_ASSERT_FAILS(describe(&args), KMINT_ERROR_INVALID, "log_sums is [2, 32, 4]; it must be [2, 32, 5]");
    args = call_of(1 << 25, 1, KMINT_DTYPE_NONE);
    KM_ASSERT_FAILS(describe(&args), KMINT_ERROR_UNSUPPORTED, "rows in all");
}

static int32_t kernel_of(const km_sequence *sequence, int launch) {
    return sequence->calls[launch].problem.field[KM_ATTENTION_KERNEL];
}

Test(attention, a_call_without_a_mask_needs_no_workspace) {
    kmint_attention_args args = call_of(1, 8192, KMINT_DTYPE_NONE);
    km_sequence sequence;
    KM_ASSERT_OK(km_sequence_describe(&km_op_attention, &args, &sequence));
    cr_assert(sequence.count == 2 && kernel_of(&sequence, 1) == KM_ATTENTION_MERGE);
    args.workspace = (kmint_tensor){0};
    KM_ASSERT_OK(km_sequence_describe(&km_op_attention, &args, &sequence));
    cr_assert(sequence.count == 1 && kernel_of(&sequence, 0) == KM_ATTENTION_SHORT_TILES);
}

Test(attention, without_a_workspace_wide_heads_keep_only_their_short_tiles) {
    for (int64_t queries = 4; queries <= 5; queries++) {
        kmint_attention_args args = call_of(queries, 8192, KMINT_DTYPE_NONE);
        args.workspace = (kmint_tensor){0};
        args.value = tensor(3, KMINT_BF16, 2, 8, 8192, 256);
        args.out = tensor(4, KMINT_BF16, 2, 32, queries, 256);
        km_sequence sequence;
        KM_ASSERT_OK(km_sequence_describe(&km_op_attention, &args, &sequence));
        cr_assert_eq(sequence.count, 1);
        cr_expect_eq(kernel_of(&sequence, 0),
                     queries == 4 ? KM_ATTENTION_SHORT_TILES : KM_ATTENTION_GENERAL_SHORT_TILES);
    }
}

Test(attention, only_wide_heads_over_several_segments_fold_in_the_workspace) {
    for (int i = 0; i < 4; i++) {
        const int64_t keys = i & 1 ? 513 : 512, value_size = i & 2 ? 256 : 128;
        kmint_attention_args args = call_of(keys, keys, KMINT_DTYPE_NONE);
        args.value = tensor(3, KMINT_BF16, 2, 8, keys, value_size);
        args.out = tensor(4, KMINT_BF16, 2, 32, keys, value_size);
        size_t bytes;
        KM_ASSERT_OK(kmint_attention_workspace(&args, &bytes));
        cr_expect_eq(bytes > 0, i == 3, "case %d", i);
    }
}

Test(attention, a_mask_adds_workspace_that_is_linear) {
    size_t plain, masked;
    kmint_attention_args args = call_of(8192, 8192, KMINT_DTYPE_NONE);
    KM_ASSERT_OK(kmint_attention_workspace(&args, &plain));
    args = call_of(8192, 8192, KMINT_BOOL);
    KM_ASSERT_OK(kmint_attention_workspace(&args, &masked));
    cr_assert_leq(masked - plain - (size_t)2 * 8192 * 20, 512);
}

Test(attention, a_masked_call_reaches_the_driver_as_four_launches) {
    const km_fake_cuda *fake = km_fake_cuda_install();
    kmint_context *context = km_test_context();
    const kmint_attention_args args = call_of(5, 7, KMINT_BOOL);
    for (int i = 0; i < 2; i++)
        KM_ASSERT_OK(kmint_attention(context, &args, NULL));
    cr_assert(fake->launches == 8 && fake->loads == 4);
    cr_assert_eq(fake->last_launch()->grid[0], 2 * 8 * 2,
                 "20 rows of each entry and key head make two tiles");
    kmint_destroy(context);
}

static kmint_status collect(const km_problem *problem, void *problems) {
    km_buffer_append(problems, problem, sizeof *problem);
    return km_buffer_status(problems);
}

Test(attention, an_entry_covers_every_length_and_mask) {
    km_problem entry = {KM_OP_ATTENTION, {[KM_ATTENTION_HEAD_SIZE] = 128, [KM_ATTENTION_VALUE_SIZE] = 64}};
    KM_ASSERT_OK(km_op_attention.complete(&entry));
    km_buffer problems = {0};
    KM_ASSERT_OK(km_op_attention.expand(&entry, collect, &problems));
    const kmint_dtype masks[] = {KMINT_DTYPE_NONE, KMINT_BOOL, KMINT_BF16, KMINT_F32};
    for (size_t i = 0; i < KM_COUNT(masks); i++) {
        for (int64_t queries = 1; queries < 100000; queries *= 3) {
            const kmint_attention_args args = call_of(queries, queries + 5, masks[i]);
            km_sequence sequence;
            KM_ASSERT_OK(km_sequence_describe(&km_op_attention, &args, &sequence));
            cr_assert_arr_eq(&sequence.entry, &entry, sizeof entry);
            cr_assert_gt(sequence.count, 0);
            for (const km_call *call = sequence.calls; call < sequence.calls + sequence.count; call++)
                cr_assert_not_null(
                    memmem(problems.data, problems.size, &call->problem, sizeof call->problem));
        }
    }
    km_buffer_free(&problems);
}

static kmint_status check_fit(const km_problem *problem, void *target) {
    const km_arch *arch = target;
    km_recipe recipe = {0};
    KM_ASSERT_OK(km_op_attention_part.choose(problem, arch, &recipe));
    cr_assert(recipe.block.threads[0] > 0 && recipe.block.shared_bytes <= (uint32_t)arch->shared_bytes);
    return KMINT_OK;
}

Test(attention, every_head_size_fits_every_target) {
    for (size_t target = 0; km_arch_at(target); target++)
        for (int32_t head = 16; head <= KM_LARGEST_HEAD_SIZE; head += 16)
            for (int32_t value = 16; value <= KM_LARGEST_HEAD_SIZE; value += 16)
                for (int32_t dtype = KMINT_F32; dtype <= KMINT_F16; dtype++)
                    KM_ASSERT_OK(km_op_attention.expand(&(km_problem){KM_OP_ATTENTION, {head, value, dtype}},
                                                        check_fit, (void *)km_arch_at(target)));
}
