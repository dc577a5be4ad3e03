/* Checks on tensors: their messages, and overlap against brute force. */
#include "ops/op.h"

#include "base/dtype.h"
#include "base/util.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

enum { ARENA_BYTES = 4096, TRIALS = 40000 };

static _Alignas(8) char arena[ARENA_BYTES];

typedef struct test_args {
    kmint_tensor x, y;
    kmint_tensor4 wide;
} test_args;

static kmint_status check(kmint_tensor x, uint8_t x_use, kmint_tensor y, uint8_t least_rank) {
    const km_operand operands[] = {KM_OPERAND(test_args, x, least_rank, 3, x_use),
                                   KM_OPERAND(test_args, y, 0, 3, KM_READ | KM_OPTIONAL),
                                   {0}};
    return km_check_operands("op", operands, &(test_args){.x = x, .y = y});
}

static const kmint_tensor none;

static kmint_tensor random_view(unsigned short seed[3]) {
    static const kmint_dtype dtypes[] = {KMINT_E4M3, KMINT_BF16, KMINT_F32, KMINT_I64};
    kmint_tensor view = {.dtype = dtypes[nrand48(seed) % 4], .rank = (int32_t)(nrand48(seed) % 4)};
    view.data = arena + nrand48(seed) % 24 * km_dtype_bytes(view.dtype);
    for (int i = 0; i < view.rank; i++) {
        view.shape[i] = nrand48(seed) % 32 ? 1 + nrand48(seed) % 6 : 0;
        view.strides[i] = nrand48(seed) % 24;
    }
    return view;
}

/* Marks the view's bytes, and says whether it met a byte that was marked already. */
static bool mark(const kmint_tensor *view, bool marks[ARENA_BYTES]) {
    int64_t count = 1;
    for (int i = 0; i < view->rank; i++)
        count *= view->shape[i];
    const int bytes = km_dtype_bytes(view->dtype);
    bool met = false;
    for (int64_t element = 0; element < count; element++) {
        int64_t at = (char *)view->data - arena;
        for (int64_t i = 0, rest = element; i < view->rank; rest /= view->shape[i++])
            at += rest % view->shape[i] * view->strides[i] * bytes;
        met |= marks[at];
        memset(marks + at, true, (size_t)bytes);
    }
    return met;
}

Test(tensor, self_overlap_agrees_with_brute_force) {
    unsigned short seed[3] = {1};
    int overlapping = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        const kmint_tensor view = random_view(seed);
        const bool overlaps = mark(&view, (bool[ARENA_BYTES]){0});
        overlapping += overlaps;
        if ((check(view, KM_WRITTEN, none, 0) != KMINT_OK) != overlaps)
            cr_assert_fail("%s with strides %s: overlap is %d", km_shape_text(&view).text,
                           km_strides_text(&view).text, overlaps);
    }
    cr_assert(overlapping > TRIALS / 20 && overlapping < TRIALS / 2, "%d overlap", overlapping);
}

Test(tensor, overlap_of_two_agrees_with_brute_force) {
    unsigned short seed[3] = {2};
    int overlapping = 0;
    for (int trial = 0; trial < TRIALS / 4; trial++) {
        const kmint_tensor x = random_view(seed);
        const kmint_tensor y = random_view(seed);
        bool x_marks[ARENA_BYTES] = {0};
        bool y_marks[ARENA_BYTES] = {0};
        if (mark(&x, x_marks))
            continue; /* it is refused by itself */
        bool overlaps = false;
        mark(&y, y_marks);
        for (int at = 0; at < ARENA_BYTES; at++)
            overlaps |= x_marks[at] && y_marks[at];
        overlapping += overlaps;
        if ((check(x, KM_WRITTEN, y, 0) != KMINT_OK) != overlaps)
            cr_assert_fail("trial %d, %s with strides %s and %s with strides %s: overlap is %d", trial,
                           km_shape_text(&x).text, km_strides_text(&x).text, km_shape_text(&y).text,
                           km_strides_text(&y).text, overlaps);
    }
    cr_assert(overlapping > TRIALS / 40 && overlapping < TRIALS / 5, "%d overlap", overlapping);
}

Test(tensor, large_views_that_interleave_do_not_overlap) {
    /* DeepSeek's attention writes 512 of every 576 columns, and keeps rotary values in the rest. */
    const kmint_tensor out = {arena, KMINT_BF16, 3, {128, 65536, 512}, {576, INT64_C(576) * 128, 1}};
    kmint_tensor rest = {arena + 1024, KMINT_BF16, 3, {128, 65536, 64}, {576, INT64_C(576) * 128, 1}};
    cr_assert_eq(check(out, KM_WRITTEN, rest, 0), KMINT_OK);
    rest.shape[2]++;
    cr_assert_eq(check(out, KM_WRITTEN, rest, 0), KMINT_ERROR_INVALID);
}

Test(tensor, a_broken_rule_is_named_with_its_value) {
    const struct {
        kmint_tensor tensor;
        const char *message;
    } cases[] = {
        {{arena, KMINT_DTYPE_NONE, 2, {2, 3}, {3, 1}}, "op: x has dtype 0; it must be given"},
        {{arena, (kmint_dtype)99, 2, {2, 3}, {3, 1}}, "x has dtype 99"},
        {{arena, KMINT_F32, 1, {2}, {1}}, "x has 1 dimensions; it must have from 2 to 3"},
        {{arena, KMINT_F32, 4, {2, 3, 4}, {12, 4, 1}}, "x has 4 dimensions"},
        {{arena, KMINT_F32, 2, {-1, 3}, {3, 1}}, "x is [-1, 3]; sizes must be from 0 to"},
        {{arena, KMINT_F32, 2, {2, INT32_MAX}, {0, 1}}, "x is [2, 2147483647]; sizes must be from 0 to"},
        {{arena, KMINT_F32, 2, {2, 3}, {3, -1}}, "x has strides [3, -1]; they must not be negative"},
        {{arena, KMINT_F32, 2, {2, 3}, {INT64_MAX, 1}}, "x has strides [9223372036854775807, 1]"},
        {{arena, KMINT_F32, 3, {INT64_MIN, INT64_MIN, INT64_MIN}, {0}}, "-9223372036854775808]; sizes"},
        {{NULL, KMINT_F32, 2, {2, 3}, {3, 1}}, "x is [2, 3] but its data is null"},
        {{arena + 2, KMINT_F32, 2, {2, 3}, {3, 1}}, "f32 data must be aligned to 4 bytes"},
    };
    for (size_t i = 0; i < KM_COUNT(cases); i++) {
        cr_expect_eq(check(cases[i].tensor, KM_READ, none, 2), KMINT_ERROR_INVALID, "case %zu", i);
        cr_expect(strstr(kmint_last_error(), cases[i].message), "case %zu: %s", i, kmint_last_error());
    }
}

Test(tensor, an_empty_tensor_needs_no_data) {
    const kmint_tensor empty = kmint_matrix(NULL, KMINT_BF16, 0, 4096);
    cr_assert_eq(check(empty, KM_WRITTEN, none, 2), KMINT_OK);
}

Test(tensor, an_output_may_be_the_very_view_of_an_input_that_it_names) {
    static const km_operand operands[] = {KM_OPERAND(test_args, y, 2, 2, KM_READ),
                                          KM_OPERAND(test_args, x, 2, 2, KM_WRITTEN, .may_be = {"y"}),
                                          {0}};
    const kmint_tensor square = kmint_matrix(arena, KMINT_F32, 4, 4);
    cr_assert_eq(km_check_operands("op", operands, &(test_args){.x = square, .y = square}), KMINT_OK);
    cr_assert_eq(check(square, KM_WRITTEN, square, 2), KMINT_ERROR_INVALID);
    const test_args crossed = {.x = square, .y = kmint_transposed(square)};
    cr_assert_eq(km_check_operands("op", operands, &crossed), KMINT_ERROR_INVALID);
}

Test(tensor, four_dimensions_and_sets_of_dtypes) {
    static const km_operand operands[] = {
        KM_OPERAND(test_args, wide, 4, 4, KM_WRITTEN, .dtypes = KM_FLOAT_DTYPES), {0}};
    test_args args = {.wide = {arena, KMINT_F16, 4, {2, 3, 4, 5}, {60, 5, 15, 1}}};
    cr_assert_eq(km_check_operands("op", operands, &args), KMINT_OK);
    args.wide.strides[3] = 5;
    cr_assert_eq(km_check_operands("op", operands, &args), KMINT_ERROR_INVALID);
    cr_assert(strstr(kmint_last_error(), "wide is [2, 3, 4, 5] with strides [60, 5, 15, 5]"));
    args.wide.dtype = KMINT_BOOL;
    cr_assert_eq(km_check_operands("op", operands, &args), KMINT_ERROR_UNSUPPORTED);
    cr_assert_str_eq(kmint_last_error(), "op: wide is bool; it must be f32, f16 or bf16");
}

Test(tensor, every_ops_lists_fit_the_arrays_that_hold_them) {
    for (km_op_id id = 0; id < KM_OP_COUNT; id++) {
        const km_op *op = km_op_at(id);
        int fields = 0, operands = 0, scalars = 0;
        while (op->fields[fields].name)
            fields++;
        while (op->operands && op->operands[operands].name)
            operands++;
        while (op->scalars && op->scalars[scalars].name)
            scalars++;
        cr_expect(fields <= KM_MAX_FIELDS && operands <= KM_MAX_OPERANDS && scalars <= KM_MAX_SCALARS, "%s",
                  op->name);
    }
}
