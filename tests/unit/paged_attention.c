/* The checks, launches, workspace and manifest entries of paged and packed attention. */
#include "ops/attention/attention.h"

#include "attention/params.h"
#include "base/util.h"
#include "support/numbers.h"
#include "support/test.h"

#include <math.h>
#include <string.h>

static void *address(uintptr_t place) {
    return (void *)(place << 44); // NOLINT(performance-no-int-to-ptr): it is never followed
}

typedef struct shape {
    int64_t heads, key_heads, width;
    int64_t batch, queries, context; /* the last two of each request */
} shape;

static kmint_tensor4 cache_of(uintptr_t place, shape s) {
    const int64_t slot = s.key_heads * s.width;
    return (kmint_tensor4){
        address(place), KMINT_BF16, 4, {1000, 16, s.key_heads, s.width}, {16 * slot, slot, s.width, 1}};
}

static kmint_paged_attention_args call_of(shape s) {
    const int64_t tokens = s.batch * s.queries, value_size = km_min(s.width, KM_MLA_VALUE_SIZE);
    kmint_paged_attention_args args = {
        .size = sizeof args,
        .query = kmint_matrices(address(1), KMINT_BF16, tokens, s.heads, s.width),
        .key_cache = cache_of(2, s),
        .value_cache = cache_of(value_size < s.width ? 2 : 3, s),
        .page_table = kmint_matrix(address(4), KMINT_I32, s.batch, km_ceil_div(s.context, 16)),
        .query_starts = kmint_vector(address(5), KMINT_I32, s.batch + 1),
        .lengths = kmint_vector(address(6), KMINT_I32, s.batch),
        .out = kmint_matrices(address(7), KMINT_BF16, tokens, s.heads, value_size),
        .workspace = kmint_vector(address(8), KMINT_U8, 128000000),
        .max_queries = s.queries};
    args.value_cache.shape[3] = value_size;
    return args;
}

static km_sequence sequence;

static kmint_status describe(const kmint_paged_attention_args *args) {
    return km_sequence_describe(&km_op_paged_attention, args, &sequence);
}

/* Describes the call `good` after a change to `args`. */
#define REFUSES(change, status, message)                                                                     \
    do {                                                                                                     \
        kmint_paged_attention_args args = good;                                                              \
        change;                                                                                              \
        KM_ASSERT_FAILS(describe(&args), KMINT_ERROR_##status, message);                                     \
    } while (0)

Test(paged_attention, refuses_wrong_shapes) {
    const kmint_paged_attention_args good = call_of((shape){32, 8, 128, 3, 2, 64});
    KM_ASSERT_OK(describe(&good));
    REFUSES(args.lengths.shape[0] = 2, INVALID,
            "lengths is [2], query_starts is [4] and page_table is [3, 4]");
    REFUSES(args.page_table.shape[0] = 2, INVALID, "[batch, pages]");
    REFUSES(args.key_cache.shape[2] = 5, INVALID, "heads that divides");
    REFUSES(args.key_cache.shape[2] = 0, INVALID, "heads that divides");
    REFUSES(args.query.shape[2] = 64, INVALID, "it must have a width of 64");
    REFUSES(args.value_cache.shape[1] = 8, INVALID, "only their last sizes may differ");
    REFUSES(args.out.shape[2] = 64, INVALID, "out is [6, 32, 64]; it must be [6, 32, 128]");
    REFUSES(args.out.data = args.value_cache.data, INVALID, "overlaps value_cache");
    REFUSES(args.sinks = kmint_vector(address(9), KMINT_F32, 8), INVALID, "sinks is [8]; it must be [32]");
    REFUSES(args.query_tail = kmint_matrices(address(9), KMINT_BF16, 6, 1, 8), INVALID,
            "same tokens and heads");
    REFUSES(args.key_scale = kmint_vector(address(9), KMINT_F32, 8), INVALID, "it must be [] or [1]");
    REFUSES(args = call_of((shape){32, 8, 128, 3, 2, 4096});
            args.workspace.shape[0] = 100, INVALID, "kmint_paged_attention_workspace");
    REFUSES(args = call_of((shape){2, 1, 320, 1, 1, 64}), UNSUPPORTED, "widths of 320 and 320");
    REFUSES(args = call_of((shape){2, 1, 0, 1, 1, 64}); args.out.shape[2] = args.value_cache.shape[3] = 1;
            args.out.strides[1] = 1, UNSUPPORTED, "a width of at least 1");
    REFUSES(args = call_of((shape){64, 1, 8, 1, 1 << 25, 64}), UNSUPPORTED, "rows in all");
}

Test(paged_attention, refuses_wrong_dtypes_and_numbers) {
    const kmint_paged_attention_args good = call_of((shape){32, 8, 128, 3, 2, 64});
    REFUSES(args.query.dtype = KMINT_F32, UNSUPPORTED, "query is f32");
    REFUSES(args.page_table.dtype = KMINT_I64, UNSUPPORTED, "page_table is i64; it must be i32");
    REFUSES(args.out.dtype = KMINT_F16, INVALID, "out is f16");
    REFUSES(args.key_cache.dtype = KMINT_E4M3, INVALID, "are e4m3 and bf16");
    REFUSES(args.key_cache.dtype = args.value_cache.dtype = KMINT_F16, INVALID, "the query's bf16, or e4m3");
    REFUSES(args.query_tail = kmint_matrices(address(9), KMINT_F16, 6, 32, 0), INVALID, "query_tail is f16");
    REFUSES(args.value_scale = kmint_vector(address(9), KMINT_F32, 1), INVALID, "only FP8 takes");
    REFUSES(args.window = -1, INVALID, "window is -1");
    REFUSES(args.max_queries = -1, INVALID, "max_queries is -1");
    REFUSES(args.scale = -1, INVALID, "scale is -1");
    REFUSES(args.scale = NAN, INVALID, "scale is nan");
    REFUSES(args.softcap = INFINITY, INVALID, "softcap is inf");
}

Test(paged_attention, latent_values_must_be_the_keys) {
    const kmint_paged_attention_args good = call_of((shape){16, 1, 576, 3, 2, 4096});
    size_t bytes = 0;
    KM_ASSERT_OK(kmint_paged_attention_workspace(&good, &bytes));
    KM_ASSERT_OK(describe(&good));
    cr_assert_eq(sequence.taken, bytes);
    REFUSES(args.value_cache.data = address(3), UNSUPPORTED, "first 512 columns of key_cache");
    REFUSES(args.value_cache.strides[1] = 512, UNSUPPORTED, "first 512 columns of key_cache");
}

/* `wanted` lists the launches, as in "short merge". */
static void expect_kernels(kmint_paged_attention_args args, const char *wanted) {
    KM_ASSERT_OK(describe(&args));
    const char *const *names = km_op_attention_part.fields[KM_ATTENTION_KERNEL].choices;
    km_buffer found = {0};
    for (int i = 0; i < sequence.count; i++)
        km_buffer_printf(&found, "%s%s", i ? " " : "",
                         names[sequence.calls[i].problem.field[KM_ATTENTION_KERNEL]]);
    cr_expect_str_eq(km_buffer_text(&found), wanted, "\"%s\" is not \"%s\"", km_buffer_text(&found), wanted);
    km_buffer_free(&found);
}

Test(paged_attention, only_calls_that_can_gain_are_split) {
    expect_kernels(call_of((shape){32, 8, 128, 1, 1, 32768}), "short merge");
    expect_kernels(call_of((shape){32, 8, 128, 1, 1, 512}), "short");
    expect_kernels(call_of((shape){32, 8, 128, 1, 4, 32768}), "short merge");
    expect_kernels(call_of((shape){32, 8, 128, 1, 5, 32768}), "medium merge");
    expect_kernels(call_of((shape){32, 8, 128, 1, 16, 32768}), "medium merge");
    expect_kernels(call_of((shape){32, 8, 128, 1, 100, 32768}), "tall merge");
    expect_kernels(call_of((shape){32, 8, 128, 1, 4096, 32768}), "tall");
    expect_kernels(call_of((shape){32, 8, 128, 0, 1, 32768}), "");
    kmint_paged_attention_args args = call_of((shape){32, 8, 128, 8, 512, 32768});
    args.max_queries = 4000; /* so some requests may be decodes */
    expect_kernels(args, "tall merge");
    args = call_of((shape){64, 8, 64, 1, 1, 32768});
    args.window = 128;
    expect_kernels(args, "short");
}

Test(paged_attention, odd_layouts_take_the_general_tiles) {
    const kmint_paged_attention_args good = call_of((shape){32, 8, 128, 2, 1, 64});
    expect_kernels(call_of((shape){32, 8, 20, 2, 50, 64}), "general");
    expect_kernels(call_of((shape){32, 8, 20, 2, 1, 64}), "general_short");
    kmint_paged_attention_args args = good;
    args.value_cache.data = (char *)args.value_cache.data + 8;
    expect_kernels(args, "general_short");
    args = good;
    args.out.strides[0] += 4;
    expect_kernels(args, "general_short");

    /* Pages and slots whose strides share only 16 bytes, in 64 GiB or more. */
    args = good;
    args.key_cache.strides[0] += 8;
    args.key_cache.shape[0] = args.value_cache.shape[0] = 2000000;
    expect_kernels(args, "short");
    const km_row_numbering rows = ((const km_attention_params *)sequence.calls[0].params)->key_rows;
    cr_expect(rows.unit_bytes == 16 && rows.batch_units == 2049 && rows.row_units == 128);
    args.key_cache.shape[0] = args.value_cache.shape[0] = 2100000;
    expect_kernels(args, "general_short");
}

static kmint_status collect(const km_problem *problem, void *problems) {
    km_buffer_append(problems, problem, sizeof *problem);
    return km_buffer_status(problems);
}

Test(paged_attention, an_entry_and_128_mb_serve_every_call) {
    static const int64_t widths[] = {7, 64, 72, 128, 256, 576};
    uint64_t seed = 1;
    for (int i = 0; i < 3000; i++) {
#define UP_TO(bits) km_random_between(&seed, 1, INT64_C(1) << km_random_between(&seed, 0, bits))
        shape s = {.key_heads = UP_TO(3), .width = widths[(size_t)i % KM_COUNT(widths)]};
        s.heads = s.key_heads * UP_TO(4);
        s.batch = UP_TO(10);
        s.queries = UP_TO(12);
        s.context = UP_TO(28);
        kmint_paged_attention_args args = call_of(s);
        args.window = i % 5 ? 0 : UP_TO(40);
        args.max_queries = i % 7 ? s.queries : 0;
        args.softcap = i % 11 ? 0 : 30;
        if (i % 13 == 0)
            args.key_cache.dtype = args.value_cache.dtype = KMINT_E4M3;
        KM_ASSERT_OK(describe(&args));

        km_buffer problems = {0};
        KM_ASSERT_OK(km_op_paged_attention.expand(&sequence.entry, collect, &problems));
        cr_assert_gt(sequence.count, 0);
        for (const km_call *call = sequence.calls; call < sequence.calls + sequence.count; call++)
            cr_assert_not_null(memmem(problems.data, problems.size, &call->problem, sizeof call->problem));
        km_buffer_free(&problems);
        cr_assert_lt(((const km_attention_params *)sequence.calls[0].params)->partial_rows, 1 << 24);
    }
}

Test(paged_attention, entries_are_canonical) {
    km_problem entry = {KM_OP_PAGED_ATTENTION,
                        {[KM_ATTENTION_HEAD_SIZE] = 576, [KM_ATTENTION_CACHE_DTYPE] = KMINT_BF16}};
    KM_ASSERT_OK(km_op_paged_attention.complete(&entry));
    const kmint_paged_attention_args args = call_of((shape){16, 1, 576, 3, 2, 4096});
    KM_ASSERT_OK(describe(&args));
    cr_assert_arr_eq(&sequence.entry, &entry, sizeof entry);
    entry.field[KM_ATTENTION_CACHE_DTYPE] = KMINT_F16;
    KM_ASSERT_FAILS(km_op_paged_attention.complete(&entry), KMINT_ERROR_UNSUPPORTED, "cache_dtype is f16");
}

Test(varlen_attention, speaks_of_its_own_arguments) {
    kmint_varlen_attention_args args = {.size = sizeof args,
                                        .query = kmint_matrices(address(1), KMINT_BF16, 900, 8, 64),
                                        .key = kmint_matrices(address(2), KMINT_BF16, 900, 2, 64),
                                        .value = kmint_matrices(address(3), KMINT_BF16, 900, 2, 32),
                                        .starts = kmint_vector(address(4), KMINT_I32, 4),
                                        .out = kmint_matrices(address(5), KMINT_BF16, 900, 8, 32)};
    size_t bytes = 0;
    KM_ASSERT_OK(kmint_varlen_attention_workspace(&args, &bytes));
    args.log_sums = kmint_matrix(address(6), KMINT_F32, 900, 8);
    KM_ASSERT_FAILS(kmint_varlen_attention_workspace(&args, &bytes), KMINT_ERROR_INVALID, "[heads, tokens]");
    args.log_sums = kmint_transposed(args.log_sums);
    args.starts.shape[0] = 0;
    KM_ASSERT_FAILS(kmint_varlen_attention_workspace(&args, &bytes), KMINT_ERROR_INVALID, ": starts is [0]");
    args.value.shape[1] = 1;
    KM_ASSERT_FAILS(kmint_varlen_attention_workspace(&args, &bytes), KMINT_ERROR_INVALID,
                    "varlen_attention: key is [900, 2, 64] but value is [900, 1, 32]");
    args.key.shape[0] = 800;
    KM_ASSERT_FAILS(kmint_varlen_attention_workspace(&args, &bytes), KMINT_ERROR_INVALID, "the same tokens");
}
