/* Which queries of a masked call go to the kernels that take no mask. The choice changes only the speed, so
 * the tests of bits cannot see it. */
#include "attention/params.h"
#include "emulator.h"
#include "ops/attention/attention.h"

#include <stdlib.h>
#include <string.h>

enum { LENGTH = 300 };

typedef struct division {
    int requests, masked_queries;
} division;

static division divide_queries(bool (*sees)(int query, int key)) {
    static uint8_t mask[LENGTH][LENGTH];
    static uint16_t zeros[LENGTH], out[LENGTH];
    for (int i = 0; i < LENGTH * LENGTH; i++)
        mask[i / LENGTH][i % LENGTH] = sees(i / LENGTH, i % LENGTH);
    const kmint_tensor4 input = {zeros, KMINT_BF16, 4, {1, 1, LENGTH, 1}, {0, 0, 1, 1}};
    kmint_attention_args args = {
        sizeof args, input, input,
        input,       input, .mask = {mask, KMINT_BOOL, 4, {1, 1, LENGTH, LENGTH}, {0, 0, LENGTH, 1}}};
    args.out.data = out;
    size_t bytes;
    KM_ASSERT_OK(kmint_attention_workspace(&args, &bytes));
    args.workspace = kmint_vector(km_emulated_memory(bytes), KMINT_U8, (int64_t)bytes);
    km_emulate(KM_OP_ATTENTION, &args, (km_emulation){.target = "sm_80"});

    km_sequence sequence;
    km_attention_params p;
    KM_ASSERT_OK(km_sequence_describe(&km_op_attention, &args, &sequence));
    memcpy(&p, sequence.calls[0].params, sizeof p);
    division found = {.masked_queries = p.mask.masked_requests->queries};
    for (int i = 0; i < p.mask.requests_per_entry; i++)
        found.requests += p.mask.plain_requests[i].queries > 0;
    free(args.workspace.data);
    return found;
}

static bool padded(int query, int key) {
    return key <= query && key >= 17 && key < 250;
}

static bool packed(int query, int key) {
    return key <= query && key / 70 == query / 70;
}

static bool windowed(int query, int key) {
    return key <= query && key > query - 280;
}

Test(emulated_attention_masks, only_short_runs_and_moving_windows_take_the_masked_kernel) {
    const division found[] = {divide_queries(padded), divide_queries(packed), divide_queries(windowed)};
    const division expected[] = {{1, 0}, {4, 20}, {1, 20}};
    for (size_t i = 0; i < 3; i++)
        cr_expect_arr_eq(&found[i], &expected[i], sizeof *found,
                         "mask %zu has %d requests and %d masked queries", i, found[i].requests,
                         found[i].masked_queries);
}
