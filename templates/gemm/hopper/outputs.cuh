// From a consumer's sums to elements of the output, by way of the epilogue.
#pragma once

#include "gemm/epilogue/terms.cuh"
#include "gemm/hopper/fragment.cuh"

// The output has the shape of the sums, but for being BRANCHES times narrower along b. Where b is P, a
// thread's two rows of it therefore become one.
constexpr int OUT_Q = TILE_Q / Q::PER_OUTPUT;
constexpr int OUT_HALVES = HALF_ROWS ? 1 : 2 / P::PER_OUTPUT;
constexpr int OUT_ITEMS = 2 * OUT_HALVES; // per thread and octet

// The output's row along P for a thread's item, counted from its wgmma's first.
KM_DEVICE int out_p_row(Place place, int item) {
    if constexpr (FOUR_ROWS_A_WARP)
        return place.lane < 16 ? place.warp * 4 + place.lane / 4 : TILE_P;
    return (place.warp * OUT_HALVES + item / 2) * 8 + place.lane / 4;
}

// A tile's outer scales and bias are requested before the main loop, which hides their latency. A thread
// holds those of its own rows of P, and fetches a share of those along Q for its warpgroup.
struct Outputs {
    static constexpr bool Q_SCALED = Q::SCALING == KM_SCALING_OUTER;
    static constexpr int SHARE = (TILE_Q + 127) / 128;
    float p_scale[MMAS][2], q_scale[SHARE], p_bias[MMAS][2] = {};
    u32 p_bias_bits[MMAS][2], q_bias_bits[SHARE];
    Place place;

    template <typename X>
    static KM_METHOD void load(const km_gemm_params &p, const Tile &tile, int row, float &scale,
                               u32 &bias_bits) {
        scale = X::IS_B ? load_column_scale(p, tile, row) : load_row_scale(p, tile, row);
        bias_bits = X::IS_B ? load_bias_bits(p, tile, row) : 0;
    }

    // A packed b's short tiles are bound by the count of instructions, so one test skips all of a missing
    // bias.
    static KM_METHOD bool is_bare(const km_gemm_params &p) {
        return B::PACKED && !OUTER_SCALED && !p.bias;
    }

    KM_METHOD Outputs(const km_gemm_params &p, const Tile &tile, Place where) : place(where) {
        if (is_bare(p))
            return;
#pragma unroll
        for (int i = 0; i < MMAS * 2; i++)
            load<P>(p, tile, place.p_row(i / 2, i % 2), p_scale[i / 2][i % 2], p_bias_bits[i / 2][i % 2]);
#pragma unroll
        for (int i = 0; i < SHARE; i++)
            load<Q>(p, tile, i * 128 + threadIdx.x % 128, q_scale[i], q_bias_bits[i]);
    }

    KM_METHOD float *shared_along_q(int at) const {
        return reinterpret_cast<float *>(shared_memory() + at) + place.consumer * TILE_Q;
    }

    // Call after the main loop.
    KM_METHOD void prepare(const km_gemm_params &p) {
        if (is_bare(p))
            return;
        if constexpr (P::IS_B) {
#pragma unroll
            for (int i = 0; i < MMAS * 2; i++)
                p_bias[i / 2][i % 2] = bias_of_bits(p, p_bias_bits[i / 2][i % 2]);
            pin(p_bias);
        }
        if (!Q_SCALED && (P::IS_B || !p.bias))
            return;
        sync_warpgroup(place.consumer); // nobody still reads the last tile's
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            const int row = i * 128 + threadIdx.x % 128;
            if (row < TILE_Q) {
                if constexpr (Q_SCALED)
                    shared_along_q(Q_SCALES_AT)[row] = q_scale[i];
                if constexpr (Q::IS_B)
                    shared_along_q(Q_BIAS_AT)[row] = bias_of_bits(p, q_bias_bits[i]);
            }
        }
        sync_warpgroup(place.consumer);
    }

    // The outer scales and the bias of the thread's two rows in an octet of Q.
    struct QTerms {
        float2 scale, bias;
    };
    KM_METHOD QTerms q_terms(const km_gemm_params &p, int octet) const {
        const int q = octet * 8 + place.q_row();
        QTerms terms = {{1.0f, 1.0f}, {}};
        if constexpr (Q_SCALED)
            terms.scale = reinterpret_cast<const float2 &>(shared_along_q(Q_SCALES_AT)[q]);
        if (Q::IS_B && p.bias)
            terms.bias = reinterpret_cast<const float2 &>(shared_along_q(Q_BIAS_AT)[q]);
        return terms;
    }

    KM_METHOD Sum sum_at(const Sums &sums, int mma, int octet, int item, const QTerms &q) const {
        return {sums[mma][octet * 4 + item],
                OUTER_SCALED ? combine_scales(p_scale[mma][item / 2], item % 2 ? q.scale.y : q.scale.x)
                             : 1.0f,
                P::IS_B    ? p_bias[mma][item / 2]
                : item % 2 ? q.bias.y
                           : q.bias.x};
    }

    // The thread's items in one octet of one wgmma's output, as EPILOGUE gives them. A wide tile has dozens
    // of copies of this, so each statement in it shows in the compile time.
    template <auto EPILOGUE = output, typename Item>
    KM_METHOD void compute(const km_gemm_params &p, const Tile &tile, const Sums &sums, int mma,
                           int out_octet, Item (&out)[OUT_ITEMS]) const {
        const int octet = out_octet * Q::PER_OUTPUT;
        const QTerms first = q_terms(p, octet);
        const QTerms last = Q::PER_OUTPUT > 1 ? q_terms(p, octet + 1) : first;
#pragma unroll
        for (int i = 0; i < OUT_ITEMS; i++) {
            const Offset at = from_pq(place.first_p_row(mma) / P::PER_OUTPUT + out_p_row(place, i),
                                      out_octet * 8 + place.q_row() + i % 2);
            Sum branches[BRANCHES] = {sum_at(sums, mma, octet, i, first)};
            if constexpr (BRANCHES > 1)
                branches[BRANCHES - 1] = sum_at(sums, mma, octet + Q::IS_B, i + 2 * P::IS_B, last);
            out[i] = EPILOGUE(p, {tile.batch, tile.m + at.m, tile.n + at.n}, branches);
        }
    }
};
