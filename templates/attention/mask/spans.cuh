// Finds the span of keys that each row of the mask leaves visible. A block reads one row.
#include "attention/mask/read.cuh"
#include "attention/mask/reduce.cuh"

// An additive mask hides a key whose value is more than this below the row's largest. That takes in all the
// usual stand-ins for minus infinity, from -10000 down, but not in a row that holds nothing else.
constexpr float HIDING_DEPTH = 8192.0f;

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
    const int query = blockIdx.x % p.mask.queries, plane = blockIdx.x / p.mask.queries;
    const MaskRow mask(p,
                       row_in<MaskElement>(p.mask.view, plane / p.mask.heads, plane % p.mask.heads, query));
    const int keys = visible_keys(p, p.bounds, query, query).end;
    wait_for_previous_kernel();
    release_next_kernel();

    const float floor = floor_of(mask, keys);
    int first = keys, end = 0, visible = 0;
    bool biased = false;
    walk(mask, keys, [&](int key, float bias) {
        if (hides(bias, floor))
            return;
        first = lesser(first, key);
        end = key + 1;
        visible++;
        biased |= bias != 0.0f;
    });
    end = block_max(end);
    first = lesser(end, block_min(first));
    int kind = block_sum(visible) == end - first ? KM_SPAN_PLAIN : KM_SPAN_HOLES;
    if (IS_ADDITIVE && count_block(biased))
        kind = KM_SPAN_BIASED;
    if (threadIdx.x == 0)
        p.mask.spans[blockIdx.x] = {first, end, floor, kind};
}
