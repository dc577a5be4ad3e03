// Finds the span of keys that each row of the mask leaves visible. A block reads one row.
#include "attention/mask/read.cuh"
#include "attention/mask/reduce.cuh"

// An additive mask hides a key whose value is more than this below the row's largest. That takes in all the
// usual stand-ins for minus infinity, from -10000 down, but not in a row that holds nothing else.
constexpr float HIDING_DEPTH = 8192.0f;

// Calls visit(key, bias) for this thread's share of the keys, in any order.
template <typename Visit> KM_DEVICE void walk(const MaskRow &mask, int keys, Visit visit) {
    // A contiguous row is read in aligned packets, and only its two ends by the element.
    constexpr int PER_PACKET = sizeof(Packet) / sizeof(MaskElement), PER_WORD = PER_PACKET / 4;
    const int head =
        mask.stride == 1 ? lesser(-u64(mask.values) % sizeof(Packet) / sizeof(MaskElement), keys) : keys;
    const int packets = (keys - head) / PER_PACKET;
    constexpr int UNROLLED = IS_ADDITIVE ? 2 : 1;
#pragma unroll UNROLLED
    for (int index = threadIdx.x; index < packets; index += THREADS) {
        const Packet packet = reinterpret_cast<const Packet *>(mask.values + head)[index];
#pragma unroll
        for (int i = 0; i < PER_PACKET; i++)
            visit(head + index * PER_PACKET + i,
                  bias_of(MaskElement(packet.word[i / PER_WORD] >> i % PER_WORD * (32 / PER_WORD))));
    }
#pragma unroll 4
    for (int index = threadIdx.x; index < keys - packets * PER_PACKET; index += THREADS) {
        const int key = index < head ? index : index + packets * PER_PACKET;
        visit(key, mask.bias(key));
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
    u32 bias_bits = 0;
    walk(mask, keys, [&](int key, float bias) {
        // A bit mask, since AMD has too few registers for so many conditions at once.
        const u32 shown = hides(bias, floor) ? 0 : ~0u;
        first = lesser(first, (key | ~shown) & 0x7fffffff);
        end = greater(end, (key + 1) & shown);
        visible += shown & 1;
        bias_bits |= float_bits(bias) & shown;
    });
    end = block_max(end);
    first = lesser(end, block_min(first));
    int kind = block_sum(visible) == end - first ? KM_SPAN_PLAIN : KM_SPAN_HOLES;
    if (IS_ADDITIVE && count_block(bias_bits << 1 != 0))
        kind = KM_SPAN_BIASED;
    if (threadIdx.x == 0)
        p.mask.spans[blockIdx.x] = {first, end, floor, kind};

    // Where one span is that of all the queries, there is nothing for attention/mask/order.cuh to do.
    if (p.mask.order || !p.mask.plain_requests)
        return;
    const int plain_queries = kind == KM_SPAN_PLAIN ? p.bounds.queries : 0;
    for (int i = threadIdx.x; i < p.batch / p.mask.batch; i += THREADS) {
        p.mask.plain_requests[blockIdx.x + i] = {0, plain_queries, first, end - first, end - first - 1};
        p.mask.masked_requests[blockIdx.x + i] = {0, p.bounds.queries - plain_queries, 0, 0, 0};
    }
}
