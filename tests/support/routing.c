#include "support/routing.h"

#include "base/dtype.h"
#include "base/util.h"
#include "ops/rows/teams/route.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

const km_router km_routers[] = {
    {"DeepSeek-V3", 256, 8, 8, 4, KMINT_SCORING_SIGMOID, true, 2.5F, KMINT_F32, KMINT_F32, 0},
    {"Qwen3", 128, 8, 0, 0, KMINT_SCORING_SOFTMAX, true, 0, KMINT_BF16, 0, 0},
    {"DeepSeek-V2", 160, 6, 8, 3, KMINT_SCORING_SOFTMAX, false, 16, KMINT_F32, 0, 0},
    {"every expert of two in three groups", 39, 26, 3, 2, KMINT_SCORING_SOFTMAX, false, 0, KMINT_F16,
     KMINT_F16, 2},
    {"Mixtral", 8, 2, 0, 0, KMINT_SCORING_SOFTMAX, true, 0, KMINT_BF16, 0, 0},
    {"Kimi-K2", 384, 8, 1, 1, KMINT_SCORING_SIGMOID, true, 2.827F, KMINT_F32, KMINT_BF16, 0},
    {"GLM-4.5", 160, 8, 1, 1, KMINT_SCORING_SIGMOID, true, 2.5F, KMINT_BF16, KMINT_F32, 0},
    {"the limits", 1024, 32, 32, 5, KMINT_SCORING_SIGMOID, false, -1, KMINT_BF16, 0, 0},
    {"groups of one", 7, 3, 7, 3, KMINT_SCORING_SIGMOID, true, 0, KMINT_F32, KMINT_F32, 0},
    {"one expert", 1, 1, 0, 0, KMINT_SCORING_SOFTMAX, true, 0, KMINT_F32, 0, 0},
    {0},
};

enum { PLAIN, CONSTANT, TIED, ALL_NAN, SOME_NAN, MASKED, ALL_MASKED, SOME_INFINITY };

static double logit(int64_t token, int64_t expert, uint64_t *seed) {
    const double normal = km_decode(KMINT_BF16, km_encode(KMINT_BF16, 2 * km_random_normal(seed)));
    switch (token) {
    case CONSTANT: return 0.5;
    case TIED: return round(fabs(normal));
    case ALL_NAN: return NAN;
    case SOME_NAN: return expert % 50 == 5 ? -NAN : normal;
    case MASKED: return expert % 40 ? -INFINITY : normal;
    case ALL_MASKED: return -INFINITY;
    case SOME_INFINITY: return expert == 3 ? INFINITY : normal;
    default: return normal;
    }
}

static kmint_tensor poisoned(kmint_dtype dtype, int64_t rows, int64_t columns) {
    const size_t bytes = (size_t)(rows * columns * km_dtype_bytes(dtype));
    void *data = bytes ? malloc(bytes) : NULL;
    if (!data)
        abort();
    return kmint_matrix(memset(data, 0xff, bytes), dtype, rows, columns);
}

kmint_route_args km_route_args(const km_router *router, int64_t tokens) {
    kmint_route_args args = {.size = sizeof args,
                             .logits = poisoned(router->dtype, tokens, router->experts),
                             .weights = poisoned(KMINT_F32, tokens, router->k + router->shared_experts),
                             .experts = poisoned(KMINT_I32, tokens, router->k + router->shared_experts),
                             .scoring = router->scoring,
                             .groups = router->groups,
                             .top_groups = router->top_groups,
                             .renormalize = router->renormalize,
                             .scale = router->scale,
                             .shared_experts = router->shared_experts,
                             .shared_weight = 0.375F};
    uint64_t seed = 1;
    if (router->bias_dtype) {
        args.bias = kmint_vector(poisoned(router->bias_dtype, 1, router->experts).data, router->bias_dtype,
                                 router->experts);
        for (size_t i = 0; i < (size_t)router->experts; i++)
            km_put(args.bias.data, router->bias_dtype, i, i % 2 ? 0 : km_random_normal(&seed) / 8);
    }
    for (int64_t i = 0; i < tokens * router->experts; i++)
        km_put(args.logits.data, router->dtype, (size_t)i,
               logit(i / router->experts, i % router->experts, &seed));
    return args;
}

void km_route_args_free(const kmint_route_args *args) {
    free(args->logits.data);
    free(args->bias.data);
    free(args->weights.data);
    free(args->experts.data);
}

/* Takes the best of those not yet taken: NaN first, and equals by lowest index. */
static int take_best(const double *values, bool *taken, int count) {
    int best = -1;
    for (int i = 0; i < count; i++)
        if (!taken[i] && (best < 0 || values[i] > values[best] || (isnan(values[i]) && !isnan(values[best]))))
            best = i;
    cr_assert_geq(best, 0);
    taken[best] = true;
    return best;
}

/* Marks the experts of the groups that are not chosen as taken. */
static void limit_to_groups(const km_router *router, const double *ranked, bool *taken) {
    const int size = router->experts / router->groups;
    double scores[KM_ROUTE_MOST_GROUPS] = {0};
    bool chosen[KM_ROUTE_MOST_GROUPS] = {0};
    for (int group = 0; group < router->groups; group++) {
        const int first = group * size;
        for (int i = 0; i < (router->bias_dtype && size > 1 ? 2 : 1); i++)
            scores[group] += ranked[first + take_best(ranked + first, taken + first, size)];
    }
    for (int i = 0; i < router->top_groups; i++)
        take_best(scores, chosen, router->groups);
    for (int group = 0; group < router->groups; group++)
        for (int i = 0; i < size; i++)
            taken[group * size + i] = !chosen[group];
}

static void check_token(const km_router *router, const kmint_route_args *args, int64_t token) {
    double scores[KM_ROUTE_MOST_EXPERTS] = {0}, ranked[KM_ROUTE_MOST_EXPERTS] = {0}, sum = 0;
    bool taken[KM_ROUTE_MOST_EXPERTS] = {0};
    for (int i = 0; i < router->experts; i++) {
        ranked[i] = km_get(args->logits.data, router->dtype, (size_t)(token * router->experts + i));
        sum += exp(ranked[i]);
    }
    for (int i = 0; i < router->experts; i++) {
        scores[i] = router->scoring ? 1 / (1 + exp(-ranked[i])) : isinf(sum) ? NAN : exp(ranked[i]) / sum;
        if (router->bias_dtype)
            ranked[i] = scores[i] + km_get(args->bias.data, router->bias_dtype, (size_t)i);
    }
    if (router->groups)
        limit_to_groups(router, ranked, taken);

    const int32_t *experts = (const int32_t *)args->experts.data + token * args->experts.shape[1];
    const float *weights = (const float *)args->weights.data + token * args->experts.shape[1];
    for (int i = 0; i < router->shared_experts; i++)
        cr_assert(experts[router->k + i] == router->experts + i &&
                  weights[router->k + i] == args->shared_weight);
    double total = 1e-20;
    for (int i = 0; i < router->k; i++) {
        const int best = take_best(ranked, taken, router->experts);
        if (experts[i] != best)
            cr_assert_fail("%s: token %ld's choice %d is %d, not %d", router->name, token, i, experts[i],
                           best);
        total += scores[best];
    }
    for (int i = 0; i < router->k; i++) {
        const double wanted =
            scores[experts[i]] / (router->renormalize ? total : 1) * (router->scale != 0 ? router->scale : 1);
        if (isnan(wanted) ? !isnan(weights[i]) : !(fabs(weights[i] - wanted) <= 3e-6 * fabs(wanted)))
            cr_assert_fail("%s: token %ld's weight %d is %.9g, not %.9g", router->name, token, i, weights[i],
                           wanted);
    }
}

void km_assert_routed(const km_router *router, const kmint_route_args *args) {
    for (int64_t token = 0; token < args->logits.shape[0]; token++)
        check_token(router, args, token);
}
