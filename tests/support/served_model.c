#include "support/served_model.h"

#include "base/util.h"
#include "support/numbers.h"
#include "support/program.h"
#include "support/test.h"

#include <inttypes.h>
#include <math.h>

kmint_status km_server_launch(km_op_id op, const void *args, void *user) {
    switch (op) {
    case KM_OP_QUANTIZE_FP8: return kmint_quantize_fp8(user, args, NULL);
    case KM_OP_ARGMAX: return kmint_argmax(user, args, NULL);
    case KM_OP_TOPK: return kmint_topk(user, args, NULL);
    case KM_OP_SOFTMAX_TOPK: return kmint_softmax_topk(user, args, NULL);
    case KM_OP_LOG_SOFTMAX: return kmint_log_softmax(user, args, NULL);
    default: return kmint_gemm(user, args, NULL);
    }
}

/* Criterion sends even a passed assertion to its runner, which is too slow for so many calls. */
static void call(const km_server *server, km_op_id op, const void *args) {
    if (server->call(op, args, server->user) != KMINT_OK)
        cr_assert_fail("%s", kmint_last_error());
}

static void quantize(const km_server *server, kmint_tensor input, int64_t groups) {
    const bool batched = input.rank == 3;
    const int64_t batch = batched ? input.shape[0] : 1, rows = input.shape[batched];
    const int64_t columns = input.shape[batched + 1];
    const kmint_quantize_args args = {
        .size = sizeof args,
        .input = input,
        .out = batched ? kmint_matrices(server->results, KMINT_E4M3, batch, rows, columns)
                       : kmint_matrix(server->results, KMINT_E4M3, rows, columns),
        .scales = batched ? kmint_matrices(server->small_results, KMINT_F32, batch, rows, groups)
                          : kmint_matrix(server->small_results, KMINT_F32, rows, groups)};
    call(server, KM_OP_QUANTIZE_FP8, &args);
}

static void run_layer(const km_server *server, km_layer layer, int64_t m) {
    kmint_gemm_args args = {.size = sizeof args,
                            .a = kmint_matrix(server->activations, KMINT_BF16, m, layer.k),
                            .b =
                                kmint_transposed(kmint_matrix(server->weights, KMINT_BF16, layer.n, layer.k)),
                            .out = kmint_matrix(server->results, KMINT_BF16, m, layer.n)};
    if (m % 2)
        args.bias = kmint_vector(server->factors, KMINT_BF16, layer.n);
    if (layer.kind == KM_LAYER_BLOCK_FP8) {
        const int64_t groups = km_ceil_div(layer.k, 128);
        quantize(server, args.a, groups);
        args.a.dtype = args.b.dtype = KMINT_E4M3;
        args.a_scale = m % 3 ? kmint_matrix(server->factors, KMINT_F32, m, groups)
                             : kmint_transposed(kmint_matrix(server->factors, KMINT_F32, groups, m));
        args.b_scale = kmint_matrix(server->factors, KMINT_F32, km_ceil_div(layer.n, 128), groups);
    }
    if (m == 77) /* a view that starts on an odd element */
        args.a.data = server->activations + 2;
    call(server, KM_OP_GEMM, &args);
    if (layer.kind == KM_LAYER_SCORES) {
        args.out.dtype = KMINT_F32;
        call(server, KM_OP_GEMM, &args);
    }
}

/* [heads, m, width] within a buffer of [m, heads, pitch]. */
static kmint_tensor by_head(void *data, int64_t heads, int64_t m, int64_t width, int64_t pitch) {
    return (kmint_tensor){data, KMINT_BF16, 3, {heads, m, width}, {pitch, heads * pitch, 1}};
}

static void run_per_head(const km_server *server, kmint_tensor a, kmint_tensor out) {
    const int64_t heads = a.shape[0], m = a.shape[1], k = a.shape[2], n = out.shape[2];
    kmint_gemm_args args = {.size = sizeof args,
                            .a = a,
                            .b = kmint_transposed(kmint_matrices(server->weights, KMINT_BF16, heads, n, k)),
                            .out = out};
    call(server, KM_OP_GEMM, &args);
    quantize(server, a, 1);
    args.a = kmint_matrices(server->activations, KMINT_E4M3, heads, m, k);
    args.b.dtype = KMINT_E4M3;
    args.a_scale = args.b_scale = kmint_vector(server->factors, KMINT_F32, 1);
    call(server, KM_OP_GEMM, &args);
    args.a_scale = kmint_matrices(server->factors, KMINT_F32, heads, m, 1);
    call(server, KM_OP_GEMM, &args);
}

static void pick(const km_server *server, km_op_id op, kmint_tensor input, int64_t k) {
    const int64_t rows = input.shape[0];
    kmint_select_args args = {
        .size = sizeof args, .input = input, .indices = kmint_vector(server->small_results, KMINT_I64, rows)};
    if (op != KM_OP_ARGMAX) {
        args.indices = kmint_matrix(server->small_results, KMINT_I64, rows, k);
        args.values = kmint_matrix(server->results, op == KM_OP_TOPK ? input.dtype : KMINT_F32, rows, k);
    }
    call(server, op, &args);
}

static void run_selection(const km_server *server, int64_t vocabulary, int64_t m) {
    static const int64_t ks[] = {1, 4, 8, 10, 20, 50, 64}, drafts[] = {1, 4, 8, 10};
    /* Successive steps take turns with the dtypes, the k and the padding. */
    kmint_tensor logits = kmint_matrix(server->activations, m % 3 ? KMINT_F32 : KMINT_BF16, m, vocabulary);
    if (m % 5 == 0)
        logits.strides[0] = km_round_up(vocabulary, 64);
    pick(server, KM_OP_ARGMAX, logits, 1);
    pick(server, KM_OP_TOPK, logits, ks[m % 7]);
    pick(server, KM_OP_SOFTMAX_TOPK, logits, ks[m % 7]);
    const kmint_row_args rows = {
        .size = sizeof rows,
        .input = logits,
        .out = kmint_matrix(server->results, m % 2 ? KMINT_F32 : logits.dtype, m, vocabulary)};
    call(server, KM_OP_LOG_SOFTMAX, &rows);
    const int64_t draft = drafts[m % 4];
    pick(server, KM_OP_TOPK, kmint_matrix(server->activations, KMINT_F32, m, draft * draft), draft);
}

void km_serve_step(const km_served_model *model, const km_server *server, int64_t m) {
    for (const km_layer *layer = model->layers; layer->n; layer++)
        run_layer(server, *layer, m);
    const int64_t heads = model->heads;
    if (heads) {
        run_per_head(server, by_head(server->activations, heads, m, model->nope, model->nope + model->rope),
                     by_head(server->results, heads, m, model->latent, model->latent + model->rope));
        run_per_head(server, by_head(server->activations, heads, m, model->latent, model->latent),
                     by_head(server->results, heads, m, model->value, model->value));
    }
    run_selection(server, model->vocabulary, m);
}

void km_serve_every_m(const km_served_model *model, const km_server *server) {
    for (int64_t m = 1; m <= 512; m++)
        km_serve_step(model, server, m);
    uint64_t seed = 7;
    for (int i = 0; i < 200; i++) /* log-uniform, as the buckets are */
        km_serve_step(
            model, server,
            (int64_t)(513 * pow(KM_SERVED_LARGEST_M / 513.0, (double)(km_random(&seed) >> 11) * 0x1p-53)));
    km_serve_step(model, server, KM_SERVED_LARGEST_M);
}

static kmint_context *open_context(const char *cache, const char *pack) {
    const kmint_options options = {
        .size = sizeof options, .cache = cache, .packs = pack, .compile = KMINT_COMPILE_NEVER};
    kmint_context *context = NULL;
    KM_ASSERT_OK(kmint_create(&options, &context));
    return context;
}

static void close_context(const km_server *server, const char *pack) {
    kmint_context *context = server->user;
    if (server->wait)
        server->wait();

    const kmint_stats stats = km_test_stats(context);
    cr_assert(stats.compiled == 0 && stats.fallbacks == 0);
    cr_assert_gt(stats.loaded, 0);
    cr_assert_eq(stats.pack_hits, stats.loaded);
    cr_log_info("%s served %" PRIu64 " kernels", pack, stats.loaded);
    kmint_destroy(context);
}

static void assert_serves(const km_served_model *model, km_server server, const char *pack) {
    server.user = open_context("served", pack);
    km_serve_every_m(model, &server);
    /* No model has these dtypes, so nothing can stand in. */
    const kmint_gemm_args stranger = {.size = sizeof stranger,
                                      .a = kmint_matrix(server.activations, KMINT_F16, 1, 40),
                                      .b = kmint_transposed(kmint_matrix(server.weights, KMINT_F16, 24, 40)),
                                      .out = kmint_matrix(server.results, KMINT_F32, 1, 24)};
    KM_ASSERT_FAILS(kmint_gemm(server.user, &stranger, NULL), KMINT_ERROR_NOT_CACHED, "\"n\": 24");
    close_context(&server, pack);
}

void km_assert_served_from_packs(const km_served_model *model, km_server server, const char *pack) {
    assert_serves(model, server, pack);

    /* These steps make each kind of call in run_selection, and reach few of any layer's kernels. */
    server.user = open_context("recording", pack);
    for (int64_t m = 1; m <= 21; m++)
        km_serve_step(model, &server, m);
    close_context(&server, pack);
    km_exited(km_shell("kmint plan --seen recording > seen.json"), 0);
    km_exited(km_shell("KMINT_PACKS='%s' kmint pack seen.json --target %s -o seen.pack", pack, server.target),
              0);
    assert_serves(model, server, "seen.pack");
}
