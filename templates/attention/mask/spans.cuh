// Finds the span of keys that each row of the mask leaves visible. A block reads one row.
#include "attention/mask/read.cuh"

KM_CONSTANT(THREADS); // in a block

// An additive mask hides a key whose value is more than this below the row's largest. That takes in all the
// usual stand-ins for minus infinity, from -10000 down, but not in a row that holds nothing else.
constexpr float HIDING_DEPTH = 8192.0f;

// Gives every thread the combination of all threads' values.
template <typename Combine> KM_DEVICE u32 reduce_block(u32 value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < KM_WARP; distance *= 2)
        value = combine(value, shuffle_xor(value, distance));
    u32 *of_warp = reinterpret_cast<u32 *>(shared_memory());
    if (threadIdx.x % KM_WARP == 0)
        of_warp[threadIdx.x / KM_WARP] = value;
    sync_block();
    value = of_warp[0];
#pragma unroll
    for (int warp = 1; warp < THREADS / KM_WARP; warp++)
        value = combine(value, of_warp[warp]);
    sync_block();
    return value;
}

// Calls visit(key, bias) for this thread's share of the keys, with several loads in flight.
template <typename Visit> KM_DEVICE void walk(const MaskRow &mask, int keys, Visit visit) {
    constexpr int LOADS = 8;
    for (u32 start = threadIdx.x; start < u32(keys); start += LOADS * THREADS) {
        float biases[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            biases[i] = start + i * THREADS < u32(keys) ? mask.bias(start + i * THREADS) : minus_infinity();
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            visit(int(start + i * THREADS), biases[i]);
    }
}

KM_DEVICE float floor_of(const MaskRow &mask, int keys) {
    if (!IS_ADDITIVE)
        return LOWEST_FLOAT;
    float largest = LOWEST_FLOAT;
    walk(mask, keys, [&](int, float bias) { largest = bias > largest ? bias : largest; });
    const auto larger = [](u32 a, u32 b) { return bits_float(a) > bits_float(b) ? a : b; };
    return add_rn(bits_float(reduce_block(float_bits(largest), larger)), -HIDING_DEPTH);
}

KM_KERNEL(THREADS, 1) attention_spans(KM_PARAMS(km_attention_params) p) {
    const int query = blockIdx.x % p.span_queries, plane = blockIdx.x / p.span_queries;
    const MaskRow mask(p, row_in<MaskElement>(p.mask, plane / p.span_heads, plane % p.span_heads, query));
    const int keys = causal_end(p, query);
    wait_for_previous_kernel();
    release_next_kernel();

    const float floor = floor_of(mask, keys);
    int first = keys, end = 0, unbiased = 0;
    walk(mask, keys, [&](int key, float bias) {
        if (hides(bias, floor))
            return;
        first = lesser(first, key);
        end = key + 1;
        unbiased += bias == 0.0f;
    });
    end = reduce_block(end, [](u32 a, u32 b) { return a > b ? a : b; });
    first = lesser(end, reduce_block(first, [](u32 a, u32 b) { return a < b ? a : b; }));
    unbiased = reduce_block(unbiased, [](u32 a, u32 b) { return a + b; });
    if (threadIdx.x == 0)
        p.spans[blockIdx.x] = {first, end, floor, unbiased == end - first};
}
