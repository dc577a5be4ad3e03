/* The router on a GPU: FP64's experts and weights, and the same bits for a token alone and in a batch. */
#include "base/dtype.h"
#include "gpu/logits.h"
#include "support/routing.h"

static size_t row_bytes(const kmint_tensor *tensor) {
    return (size_t)(tensor->shape[tensor->rank - 1] * km_dtype_bytes(tensor->dtype));
}

/* Routes some of the tokens of host arguments, and puts their results in place. */
static void run(kmint_context *context, const kmint_route_args *host, size_t first, size_t tokens) {
    kmint_route_args args = *host;
    const size_t in = row_bytes(&host->logits), out = row_bytes(&host->weights);
    args.logits.shape[0] = args.weights.shape[0] = args.experts.shape[0] = (int64_t)tokens;
    args.logits.data = km_gpu_copy_of((const char *)host->logits.data + first * in, tokens * in);
    args.weights.data = km_gpu_alloc(tokens * out);
    args.experts.data = km_gpu_alloc(tokens * out);
    if (host->bias.data)
        args.bias.data = km_gpu_copy_of(host->bias.data, row_bytes(&host->bias));
    KM_ASSERT_OK(kmint_route(context, &args, NULL));
    km_gpu_download((char *)host->weights.data + first * out, args.weights.data, tokens * out);
    km_gpu_download((char *)host->experts.data + first * out, args.experts.data, tokens * out);
    km_gpu_free(args.logits.data);
    km_gpu_free(args.weights.data);
    km_gpu_free(args.experts.data);
    if (host->bias.data)
        km_gpu_free(args.bias.data);
}

static void check(kmint_context *context, const km_router *router, size_t tokens) {
    enum { ALONE = 10 };
    const kmint_route_args batch = km_route_args(router, (int64_t)tokens),
                           alone = km_route_args(router, ALONE);
    run(context, &batch, 0, tokens);
    km_assert_routed(router, &batch);
    for (size_t token = 0; token < ALONE; token++)
        run(context, &alone, token, 1);
    cr_expect_arr_eq(alone.weights.data, batch.weights.data, ALONE * row_bytes(&batch.weights), "%s",
                     router->name);
    cr_expect_arr_eq(alone.experts.data, batch.experts.data, ALONE * row_bytes(&batch.experts), "%s",
                     router->name);
    km_route_args_free(&batch);
    km_route_args_free(&alone);
}

Test(route, models_and_awkward_shapes) {
    kmint_context *context = km_gpu_start();
    for (const km_router *router = km_routers; router->name; router++)
        check(context, router, router < km_routers + 2 ? 4096 : 101);
}

Test(route, golden_hashes_on_sm_90) {
    kmint_context *context = km_gpu_start();
    const uint64_t hashes[] = {0x77036c5649666b3a, 0x4a763a12dc0b60ea};
    for (size_t i = 0; i < 2; i++) {
        const kmint_route_args args = km_route_args(&km_routers[i], 64);
        run(context, &args, 0, 64);
        logits_assert_golden(args.weights.data, 64 * row_bytes(&args.weights), hashes[i]);
        km_route_args_free(&args);
    }
}

Test(sanitize, route) {
    kmint_context *context = km_gpu_start();
    check(context, &km_routers[0], 11);
    check(context, &km_routers[3], 11);
}
