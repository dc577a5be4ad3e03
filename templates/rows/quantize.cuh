// The FP8 quantiser. A team of threads takes each segment, a row or a group of its columns, and writes
//     scale = max(largest magnitude / the format's largest value, 2^-126)    out = input / scale
//
// Constants: IN_DTYPE and OUT_DTYPE; SEGMENTS in a row, of SEGMENT columns; THREADS in a block, and in a
// TEAM; the RUNS that a thread holds at once. A team that is wider than a warp is a whole block.
#include "rows/fp8.cuh"
#include "rows/quantize_params.h"

constexpr int RUN = KM_QUANTIZE_RUN;
constexpr u32 CHUNK = TEAM * RUNS * RUN; // a longer segment is read twice
constexpr u32 CHUNKS = (SEGMENT - 1) / CHUNK + 1;

template <typename T> KM_DEVICE T *element_at(const km_quantize_view &view, u32 batch, u64 row, u32 column) {
    return static_cast<T *>(view.data) + batch * view.batch_stride + row * view.row_stride +
           column * view.column_stride;
}

KM_DEVICE u32 run_column(u32 chunk, int run) {
    return chunk * CHUNK + (run * TEAM + threadIdx.x % TEAM) * RUN;
}

// Columns from `length` on read as zero.
KM_DEVICE Packet load_run(const km_quantize_params &p, const u16 *segment, u32 column, u32 length) {
    if (p.aligned && column + RUN <= length)
        return *reinterpret_cast<const Packet *>(segment + column);
    u64 low = 0;
    u64 high = 0;
#pragma unroll 1
    for (u32 i = 0; i < RUN && column + i < length; i++) {
        const u64 bits = u64(segment[(column + i) * p.input.column_stride]) << i % 4 * 16;
        low |= i < 4 ? bits : 0;
        high |= i < 4 ? 0 : bits;
    }
    return {{u32(low), u32(low >> 32), u32(high), u32(high >> 32)}};
}

KM_DEVICE void store_run(const km_quantize_params &p, u8 *segment, u32 column, u32 length, u64 codes) {
    if (p.aligned && column + RUN <= length) {
        *reinterpret_cast<u64 *>(segment + column) = codes;
        return;
    }
#pragma unroll 1
    for (u32 i = 0; i < RUN && column + i < length; i++)
        segment[(column + i) * p.out.column_stride] = u8(codes >> i * 8);
}

KM_DEVICE float run_value(const Packet &run, int i) {
    return widen<IN_DTYPE>(u16(run.word[i / 2] >> i % 2 * 16));
}

// Magnitudes compare as their bits do, with NaN above infinity.
KM_DEVICE u32 team_max(u32 magnitude) {
    if constexpr (TEAM < KM_WARP) {
#pragma unroll
        for (int distance = 1; distance < TEAM; distance *= 2) {
            const u32 other = shuffle_xor(magnitude, distance);
            magnitude = other > magnitude ? other : magnitude;
        }
        return magnitude;
    } else if constexpr (TEAM == KM_WARP) {
        return warp_max(magnitude);
    } else {
        u32 *of_warp = reinterpret_cast<u32 *>(shared_memory());
        const u32 lane = threadIdx.x % KM_WARP;
        magnitude = warp_max(magnitude);
        sync_block(); // the block's previous segment has been read
        if (lane == 0)
            of_warp[threadIdx.x / KM_WARP] = magnitude;
        sync_block();
        return warp_max(lane * KM_WARP < TEAM ? of_warp[lane] : 0);
    }
}

// Divides by a scale in four operations and no branch. One correction of the product with the reciprocal
// gives the FP8 code of the correctly rounded quotient, for every 16-bit value and every scale that can
// arise.
struct Divider {
    float boost; // keeps the remainder clear of underflow
    float divisor;
    float reciprocal;

    KM_METHOD explicit Divider(float scale)
        : boost(scale < 0x1p-60f ? 0x1p64f : 1.0f), divisor(mul_rn(scale, boost)),
          reciprocal(div_rn(1.0f, divisor)) {
        if (reciprocal == 0.0f) // finite values over infinity are zero
            divisor = 0.0f;
    }

    KM_METHOD float operator()(float value) const {
        const float dividend = mul_rn(value, boost);
        const float estimate = mul_rn(dividend, reciprocal);
        return fma_rn(fma_rn(divisor, estimate, -dividend), -reciprocal, estimate);
    }
};

KM_DEVICE void quantize_segment(const km_quantize_params &p, u32 batch, u64 index) {
    const u64 row = index / SEGMENTS;
    const u32 first = u32(index % SEGMENTS) * SEGMENT;
    // Teams past the last row still take part in their warp's shuffles.
    const u32 length = row >= p.rows ? 0 : p.columns - first < SEGMENT ? p.columns - first : SEGMENT;
    const u16 *input = element_at<const u16>(p.input, batch, row, first);
    Packet runs[RUNS];
    const auto load = [&](u32 chunk) {
#pragma unroll
        for (int r = 0; r < RUNS; r++)
            runs[r] = load_run(p, input, run_column(chunk, r), length);
    };

    float peak = 0.0f;
#pragma unroll 1
    for (u32 chunk = CHUNKS; chunk-- > 0;) {
        load(chunk);
#pragma unroll
        for (int i = 0; i < RUNS * RUN; i++)
            peak = max_nan(peak, magnitude_of(run_value(runs[i / RUN], i % RUN)));
    }
    peak = bits_float(team_max(float_bits(peak)));
    const float scale = max_nan(div_rn(peak, Fp8<OUT_DTYPE>::LARGEST), 0x1p-126f);
    if (threadIdx.x % TEAM == 0 && row < p.rows)
        *element_at<float>(p.scales, batch, row, u32(index % SEGMENTS)) = scale;

    const Divider divide(scale);
    u8 *out = element_at<u8>(p.out, batch, row, first);
#pragma unroll 1
    for (u32 chunk = 0; chunk < CHUNKS; chunk++) {
        if (chunk > 0)
            load(chunk);
#pragma unroll
        for (int r = 0; r < RUNS; r++) {
            if (run_column(chunk, r) >= length)
                break;
            u64 codes = 0;
#pragma unroll
            for (int i = 0; i < RUN; i += 2)
                codes |=
                    u64(fp8_pair<OUT_DTYPE>(divide(run_value(runs[r], i)), divide(run_value(runs[r], i + 1))))
                    << i * 8;
            store_run(p, out, run_column(chunk, r), length, codes);
        }
    }
}

KM_KERNEL(THREADS, 1024 / THREADS) kmint_quantize_fp8_kernel(KM_PARAMS(km_quantize_params) p) {
    constexpr u32 TEAMS = THREADS / TEAM;
    wait_for_previous_kernel();
    release_next_kernel();
#pragma unroll 1
    for (u32 batch = blockIdx.y; batch < p.batch; batch += gridDim.y)
#pragma unroll 1
        for (u64 first = u64(blockIdx.x) * TEAMS; first < u64(p.rows) * SEGMENTS; first += gridDim.x * TEAMS)
            quantize_segment(p, batch, first + threadIdx.x / TEAM);
}
