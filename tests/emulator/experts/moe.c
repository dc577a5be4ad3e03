/* A whole expert layer, in both orders of threads, from a workspace that holds only NaN and -1. */
#include "parts.h"

#include "support/numbers.h"

#include <math.h>

TestSuite(emulated_moe, .fini = free_tensors);

typedef struct layer {
    int64_t tokens, k, experts, hidden, intermediate;
    kmint_dtype index; /* of the choices */
} layer;

static int64_t expert_at(kmint_tensor experts, int64_t choice) {
    return experts.dtype == KMINT_I64 ? ((int64_t *)experts.data)[choice] : ((int32_t *)experts.data)[choice];
}

/* A quarter of the choices, and all of token 1's, name no expert and have a weight of NaN. Expert 1 has no
 * token, and a token may name an expert twice. */
static void choose_experts(const layer *l, kmint_moe_args *args) {
    const bool wide = l->index == KMINT_I64;
    const int64_t strangers[] = {-1, l->experts, wide ? INT64_C(1) << 32 : INT32_MAX,
                                 wide ? INT64_MIN : INT32_MIN};
    args->experts = new_matrix(l->index, l->tokens, l->k);
    args->weights = random_matrix(KMINT_F32, l->tokens, l->k);
    uint64_t seed = 2;
    for (int64_t choice = 0; choice < l->tokens * l->k; choice++) {
        int64_t expert = km_random_between(&seed, 1, l->experts - 1);
        expert = expert == 1 ? 0 : expert;
        if (choice % 4 == 3 || choice / l->k == 1) {
            expert = strangers[choice / 4 % 4];
            ((float *)args->weights.data)[choice] = NAN;
        }
        if (wide)
            ((int64_t *)args->experts.data)[choice] = expert;
        else
            ((int32_t *)args->experts.data)[choice] = (int32_t)expert;
    }
}

/* Runs every token through every expert, and sums what each token chose. */
static kmint_tensor layer_by_parts(const setting *s, const layer *l, const kmint_moe_args *args,
                                   const weights *gate_up, const weights *down) {
    const activations x = prepare(s, args->x);
    const kmint_tensor all = new_matrix(s->dtype, l->experts * l->tokens, l->hidden);
    for (int64_t expert = 0; expert < l->experts; expert++) {
        const kmint_tensor gated = new_matrix(s->dtype, l->tokens, l->intermediate);
        multiply_by_parts(s, x, gate_up, expert, gated);
        multiply_by_parts(s, prepare(s, gated), down, expert, rows_of(all, expert * l->tokens, l->tokens));
    }
    const kmint_tensor out = new_matrix(s->dtype, l->tokens, l->hidden);
    for (int64_t i = 0; i < l->tokens * l->hidden; i++) {
        const int64_t first = i / l->hidden * l->k;
        float sum = 0;
        for (int64_t choice = first; choice < first + l->k; choice++) {
            const int64_t expert = expert_at(args->experts, choice);
            if (expert >= 0 && expert < l->experts)
                sum = fmaf(((float *)args->weights.data)[choice],
                           (float)km_get(all.data, all.dtype, (size_t)(expert * l->tokens * l->hidden + i)),
                           sum);
        }
        km_put(out.data, out.dtype, (size_t)i, sum * args->scale);
    }
    return out;
}

static void check_layer(const setting *s, layer l) {
    const weights gate_up = random_weights(s, l.experts, 2 * l.intermediate, l.hidden);
    const weights down = random_weights(s, l.experts, l.hidden, l.intermediate);
    kmint_moe_args args = {.size = sizeof args,
                           .x = random_matrix(s->dtype, l.tokens, l.hidden),
                           .gate_up = gate_up.values,
                           .down = down.values,
                           .gate_up_scale = gate_up.scales,
                           .down_scale = down.scales,
                           .gate_up_bias = gate_up.bias,
                           .down_bias = down.bias,
                           .scale = 2.5F,
                           .activation = s->activation};
    choose_experts(&l, &args);
    const kmint_tensor wanted = layer_by_parts(s, &l, &args, &gate_up, &down);
    for (int order = 0; order < 2; order++) {
        size_t bytes = 0;
        args.out = order ? args.x : new_matrix(s->dtype, l.tokens, l.hidden); /* the last run is in place */
        KM_ASSERT_OK(kmint_moe_workspace(&args, &bytes));
        args.workspace = kmint_vector(new_matrix(KMINT_U8, 1, (int64_t)bytes).data, KMINT_U8, (int64_t)bytes);
        const km_emulation emulation = {.target = s->target, .reversed = order};
        km_emulate(KM_OP_MOE, &args, emulation);
        expect_same_bytes(args.out, wanted, "moe", emulation);
    }
}

/* Two blocks of the sort, and more choices to a token than the combining kernel loads at once. */
Test(emulated_moe, bf16_on_mma_sync) {
    check_layer(&(setting){"sm_80", KMINT_BF16, KMINT_BF16, NO_SCALES, KMINT_ACTIVATION_SILU},
                (layer){7, 12, 11, 72, 24, KMINT_I32});
}

/* It has no sort. Some choices repeat, and some are of other ranks. */
Test(emulated_moe, a_lone_token) {
    check_layer(&(setting){"sm_80", KMINT_BF16, KMINT_BF16, NO_SCALES, KMINT_ACTIVATION_SILU},
                (layer){1, 12, 13, 72, 24, KMINT_I32});
    check_layer(&(setting){"gfx90a", KMINT_F16, KMINT_F16, NO_SCALES, KMINT_ACTIVATION_GELU_TANH},
                (layer){1, 4, 4, 13, 5, KMINT_I64});
}

/* The sort's large blocks, and the unaligned kernels. */
Test(emulated_moe, f16_with_odd_sizes_and_many_choices_on_mfma) {
    check_layer(&(setting){"gfx90a", KMINT_F16, KMINT_F16, NO_SCALES, KMINT_ACTIVATION_GELU_TANH},
                (layer){350, 3, 4, 13, 5, KMINT_I64});
}

/* A thread of the sort's large blocks takes a second span of choices, and the last span is partial. */
Test(emulated_moe, more_choices_than_the_sort_loads_at_once) {
    check_layer(&(setting){"sm_80", KMINT_BF16, KMINT_BF16, NO_SCALES, KMINT_ACTIVATION_SILU},
                (layer){267, 31, 9, 8, 8, KMINT_I32});
}

Test(emulated_moe, fp8_with_block_scales_on_mma_sync) {
    check_layer(&(setting){"sm_89", KMINT_BF16, KMINT_E4M3, PER_BLOCK, KMINT_ACTIVATION_SILU},
                (layer){6, 2, 3, 144, 256, KMINT_I64});
}

Test(emulated_moe, fp8_with_row_scales_on_mfma) {
    check_layer(&(setting){"gfx942", KMINT_BF16, KMINT_E4M3FNUZ, PER_ROW, KMINT_ACTIVATION_SILU},
                (layer){9, 2, 3, 48, 32, KMINT_I32});
}
