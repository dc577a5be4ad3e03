/* What the convolution and the copy refuse. */
#include "ops/op.h"
#include "support/calls.h"
#include "support/test.h"

static kmint_tensor4 packed(int address, int64_t images, int64_t pixels, int64_t channels) {
    return (kmint_tensor4){km_fake_address(address),
                           KMINT_BF16,
                           4,
                           {images, pixels, 1, channels},
                           {pixels * channels, channels, channels, 1}};
}

#define REFUSES(op, change, status, part)                                                                    \
    do {                                                                                                     \
        args = good;                                                                                         \
        change;                                                                                              \
        KM_ASSERT_FAILS(km_op_##op.describe(&args, &call), KMINT_ERROR_##status, part);                      \
    } while (0)

Test(convolution, refuses_what_it_cannot_honour) {
    const kmint_convolution_args good = {.size = sizeof good,
                                         .input = packed(1, 2, 30, 16),
                                         .weight = kmint_matrices(km_fake_address(2), KMINT_BF16, 1, 7, 96),
                                         .out = packed(3, 2, 12, 7),
                                         .height = {.size = 5, .taps = 2},
                                         .width = {.size = 6, .taps = 3, .stride = 2, .padding = 1}};
    kmint_convolution_args args;
    km_call call;
    KM_ASSERT_OK(km_op_convolution.describe(&good, &call));
    REFUSES(convolution, args.width.stride = 1, INVALID, "out is [2, 12, 1, 7]; it must be [2, 24, 1, 7]");
    REFUSES(convolution, args.height.size = 4, INVALID, "they must be [images, 24, groups, channels]");
    REFUSES(convolution, args.height.taps = 6, INVALID, "the taps must fit");
    REFUSES(convolution, args.depth.dilation = -1, INVALID, "none may be negative");
    REFUSES(convolution, args.width.padding = INT32_MAX, INVALID, "under 2^31");
    REFUSES(convolution, args.input.strides[1] = 20, UNSUPPORTED, "multiple of 16 bytes");
    REFUSES(convolution, args.weight.strides[1] = 100, UNSUPPORTED, "multiple of 16 bytes");
    REFUSES(convolution, args.input.strides[0] = INT64_C(1) << 35, UNSUPPORTED, "under 64 GiB");
    REFUSES(convolution, args.out.dtype = KMINT_F32, UNSUPPORTED, "one dtype");
    REFUSES(convolution, args.bias = kmint_matrix(km_fake_address(4), KMINT_BF16, 1, 8), INVALID,
            "bias is [1, 8]; it must be [1, 7]");
}

Test(convolution, a_copy_drops_and_converts_nothing) {
    const kmint_copy_args good = {sizeof good, packed(1, 2, 30, 3), packed(2, 2, 30, 8)};
    kmint_copy_args args;
    km_call call;
    KM_ASSERT_OK(km_op_copy.describe(&good, &call));
    REFUSES(copy, args.out.shape[1] = 29, INVALID, "at least as large");
    REFUSES(copy, args.out.dtype = KMINT_F16, UNSUPPORTED, "out is f16");
    REFUSES(copy, args.out.data = args.input.data, INVALID, "overlaps input");
}
