/* Small calls of paged attention, one for each kind of kernel, for compute-sanitizer. Every operand has guard
 * bands, and the workspace has exactly the size that kmint asks for. */
#include "base/dtype.h"
#include "base/util.h"
#include "support/gpu.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>

/* In pages of 24, some keys lie in the runs that TMA copies, and others do not. */
enum { HEADS = 4, QUERIES = 40, KEYS = 600, PAGE_SIZE = 24, PAGES = KEYS / PAGE_SIZE, BATCH = 3 };

static void *random_elements(kmint_dtype dtype, int64_t count) {
    static uint64_t state = 1;
    const size_t bytes = (size_t)(count * km_dtype_bytes(dtype));
    void *host = malloc(bytes);
    for (size_t i = 0; i < (size_t)count; i++)
        km_put(host, dtype, i, (double)km_random_between(&state, -64, 64) / 32);
    void *data = km_gpu_copy_of(host, bytes);
    free(host);
    return data;
}

static kmint_tensor4 random_cache(kmint_dtype dtype, int64_t width) {
    return (kmint_tensor4){random_elements(dtype, KEYS * width),
                           dtype,
                           4,
                           {PAGES, PAGE_SIZE, 1, width},
                           {PAGE_SIZE * width, width, width, 1}};
}

/* The first request has the sequence's last `queries` tokens but one, the second is empty, and the third has
 * the last token. Its length, and every request's last page, are out of range. */
static void run(kmint_context *context, kmint_paged_attention_args args, int32_t queries, uint16_t *results) {
    int32_t table[BATCH][PAGES];
    for (int i = 0; i < BATCH * PAGES; i++)
        table[i / PAGES][i % PAGES] = i % PAGES == PAGES - 1 ? -1 : i * 7 % PAGES;
    const int32_t starts[] = {QUERIES - queries, QUERIES - 1, QUERIES - 1, INT32_MAX};
    const int32_t lengths[] = {KEYS - 1, -5, INT32_MAX};
    args.page_table = kmint_matrix(km_gpu_copy_of(table, sizeof table), KMINT_I32, BATCH, PAGES);
    args.query_starts = kmint_vector(km_gpu_copy_of(starts, sizeof starts), KMINT_I32, BATCH + 1);
    args.lengths = kmint_vector(km_gpu_copy_of(lengths, sizeof lengths), KMINT_I32, BATCH);
    args.max_queries = queries - 1;

    const int64_t value_size = args.value_cache.shape[3];
    const size_t out_bytes = (size_t)value_size * QUERIES * HEADS * sizeof *results;
    args.out = kmint_matrices(km_gpu_alloc(out_bytes), KMINT_BF16, QUERIES, HEADS, value_size);
    size_t bytes = 0;
    KM_ASSERT_OK(kmint_paged_attention_workspace(&args, &bytes));
    args.workspace = kmint_vector(km_gpu_alloc(bytes), KMINT_U8, (int64_t)bytes);
    KM_ASSERT_OK(kmint_paged_attention(context, &args, NULL));
    km_gpu_download(results, args.out.data, out_bytes);
    void *allocations[] = {args.out.data, args.workspace.data, args.page_table.data, args.query_starts.data,
                           args.lengths.data};
    for (size_t i = 0; i < KM_COUNT(allocations); i++)
        km_gpu_free(allocations[i]);
}

static void expect_steps_to_match_a_chunk(int64_t head_size, kmint_dtype cache_dtype, int64_t window) {
    kmint_context *context = km_gpu_start();
    const int64_t value_size = km_min(head_size, 512), token = HEADS * value_size;
    kmint_paged_attention_args args = {
        .size = sizeof args,
        .query = kmint_matrices(random_elements(KMINT_BF16, head_size * QUERIES * HEADS), KMINT_BF16, QUERIES,
                                HEADS, head_size),
        .key_cache = random_cache(cache_dtype, head_size),
        .sinks = kmint_vector(random_elements(KMINT_F32, HEADS), KMINT_F32, HEADS),
        .window = window};
    args.value_cache = value_size < head_size ? args.key_cache : random_cache(cache_dtype, value_size);
    args.value_cache.shape[3] = value_size;

    uint16_t *chunk = calloc(2 * (size_t)(QUERIES * token), sizeof *chunk), *step = chunk + QUERIES * token;
    run(context, args, QUERIES, chunk);
    int64_t ordinary = 0;
    for (int64_t i = 0; i < QUERIES * token; i++)
        ordinary += isnormal(km_decode(KMINT_BF16, chunk[i]));
    cr_expect_gt(ordinary, QUERIES * token * 99 / 100);

    const int32_t short_and_medium[] = {2, 10};
    for (size_t n = 0; n < KM_COUNT(short_and_medium); n++) {
        const int32_t queries = short_and_medium[n];
        run(context, args, queries, step);
        int64_t written = 0, different = 0;
        for (int64_t i = 0; i < QUERIES * token; i++) {
            written += step[i] != UINT16_MAX;
            different += i >= (QUERIES - queries) * token && step[i] != chunk[i];
        }
        cr_expect_eq(written, queries * token, "%d queries wrote %ld elements", queries, written);
        cr_expect_eq(different, 0, "%ld elements of %d queries have other bits", different, queries);
    }
    free(chunk);
}

Test(paged_attention_small, heads_of_128) {
    expect_steps_to_match_a_chunk(128, KMINT_BF16, 0);
}

Test(paged_attention_small, heads_of_64_in_a_window) {
    expect_steps_to_match_a_chunk(64, KMINT_BF16, 150);
}

Test(paged_attention_small, heads_of_256) {
    expect_steps_to_match_a_chunk(256, KMINT_BF16, 0);
}

Test(paged_attention_small, fp8) {
    expect_steps_to_match_a_chunk(128, KMINT_E4M3, 0);
}

Test(paged_attention_small, mla) {
    expect_steps_to_match_a_chunk(576, KMINT_BF16, 0);
}

Test(paged_attention_small, unaligned) {
    expect_steps_to_match_a_chunk(37, KMINT_BF16, 0);
}
