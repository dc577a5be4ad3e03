/* The FP8 linear layer on the fake driver, and with it what every op of several launches relies on. */
#include "manifest/manifest.h"
#include "ops/sequence.h"
#include "support/calls.h"
#include "support/fake_cuda/state.h"
#include "support/test.h"

#include <string.h>

Test(linear, a_short_or_misplaced_workspace_is_refused) {
    const km_fake_cuda *fake = km_fake_cuda_install();
    kmint_context *context = km_test_context();
    kmint_linear_args args = km_small_linear(3);
    size_t bytes = 0;
    args.input.data = args.out.data = NULL; /* the size is known before anything is allocated */
    KM_ASSERT_OK(kmint_linear_workspace(&args, &bytes));
    cr_assert_eq(bytes, sizeof(uint8_t[3][256]) + sizeof(float[3][2]));

    args = km_small_linear(3);
    args.workspace.shape[0] = (int64_t)bytes - 1;
    KM_ASSERT_FAILS(kmint_linear(context, &args, NULL), KMINT_ERROR_INVALID,
                    "has 791 bytes; this call needs 792");
    args.workspace = (kmint_tensor){0};
    KM_ASSERT_FAILS(kmint_linear(context, &args, NULL), KMINT_ERROR_INVALID,
                    "has 0 bytes; this call needs 792");
    args.workspace = kmint_vector((char *)km_fake_address(9) + 8, KMINT_U8, 999);
    KM_ASSERT_FAILS(kmint_linear(context, &args, NULL), KMINT_ERROR_INVALID, "aligned to 16 bytes");
    args.workspace.data = args.input.data;
    KM_ASSERT_FAILS(kmint_linear(context, &args, NULL), KMINT_ERROR_INVALID, "overlaps input");
    args = km_small_linear(0);
    args.workspace = (kmint_tensor){0};
    KM_ASSERT_OK(kmint_linear(context, &args, NULL));
    cr_assert_eq(fake->launches, 0);
    kmint_destroy(context);
}

typedef struct search {
    const km_sequence *sequence;
    unsigned found; /* a bit for each launch */
} search;

static kmint_status match(const km_problem *problem, void *user) {
    search *sought = user;
    for (int i = 0; i < sought->sequence->count; i++)
        if (memcmp(problem, &sought->sequence->calls[i].problem, sizeof *problem) == 0)
            sought->found |= 1U << i;
    return KMINT_OK;
}

Test(linear, a_calls_entry_is_canonical_and_covers_both_launches) {
    for (int form = 0; form < 64; form++) {
        kmint_linear_args args = km_small_linear(form & 1 ? 1 : 700);
        if (form & 2)
            args.weight_scale = kmint_vector(args.weight_scale.data, KMINT_F32, args.weight.shape[0]);
        if (form & 4)
            args.input_scale = kmint_vector(km_fake_address(8), KMINT_F32, 1);
        if (form & 8)
            args.weight = kmint_transposed(args.weight);
        if (form & 16)
            args.input.dtype = KMINT_F16;
        if (form & 32) {
            args.activation = KMINT_ACTIVATION_SILU;
            args.out.shape[1] /= 2;
        }
        km_sequence sequence;
        KM_ASSERT_OK(km_sequence_describe(&km_op_linear, &args, &sequence));
        km_buffer text = {0};
        km_workload workload = {0};
        km_problem_print(&sequence.entry, &text);
        KM_ASSERT_OK(km_manifest_parse_entry("seen", text.data, &workload));
        cr_expect(memcmp(workload.entries, &sequence.entry, sizeof sequence.entry) == 0, "%s", text.data);
        search sought = {&sequence, 0};
        KM_ASSERT_OK(km_workload_expand(&workload, match, &sought));
        cr_expect_eq(sought.found, 3, "form %d: %s", form, text.data);
        km_workload_free(&workload);
        km_buffer_free(&text);
    }
}
