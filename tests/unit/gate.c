/* What the gate's backward pass refuses. */
#include "ops/op.h"
#include "support/calls.h"
#include "support/test.h"

static kmint_status describe(const kmint_act_and_mul_backward_args *args) {
    km_call call;
    return km_op_act_and_mul_backward.describe(args, &call);
}

Test(gate, the_backward_pass_refuses_bad_tensors) {
    const kmint_act_and_mul_backward_args good = {
        .size = sizeof good,
        .input = kmint_matrix(km_fake_address(0), KMINT_BF16, 3, 20),
        .gradient = kmint_matrix(km_fake_address(1), KMINT_BF16, 3, 10),
        .out = kmint_matrix(km_fake_address(2), KMINT_BF16, 3, 20)};
    KM_ASSERT_OK(describe(&good));
    kmint_act_and_mul_backward_args args[] = {good, good, good, good, good};
    args[0].out.shape[1] = 10;
    KM_ASSERT_FAILS(describe(&args[0]), KMINT_ERROR_INVALID, "input is [3, 20] but out is [3, 10]");
    args[1].gradient.shape[0] = 2;
    KM_ASSERT_FAILS(describe(&args[1]), KMINT_ERROR_INVALID, "gradient is [2, 10]; it must be [3, 10]");
    args[2].gradient.dtype = KMINT_F32;
    KM_ASSERT_FAILS(describe(&args[2]), KMINT_ERROR_UNSUPPORTED, "gradient is f32");
    args[3].input.shape[1] = args[3].out.shape[1] = 19;
    KM_ASSERT_FAILS(describe(&args[3]), KMINT_ERROR_INVALID, "a gate and an equal up half");
    args[4].out.data = good.input.data;
    KM_ASSERT_FAILS(describe(&args[4]), KMINT_ERROR_INVALID, "overlaps input");
}
