// A row's settings, and the formulas that define its filters and its draw. The two ways of sampling use only
// these, and so give the same token.
//
// A token's *mass* is its probability in fixed point, rounded to a multiple of 2^-40. Sums of masses are
// exact, so they do not depend on their order.
#pragma once

#include "rows/tiles/denominator.cuh"
#include "rows/tiles/kernels/sample/params.h"
#include "rows/tiles/kernels/sample/philox.cuh"
#include "rows/tiles/select/histogram.cuh"

constexpr u64 WHOLE_MASS = u64(1) << 40;

// A row's settings lie in shared memory, where they take no registers.
struct Settings {
    km_topk_limits top; // k is the column count if top-k is off, and 1 if the temperature is not positive
    float temperature;
    float top_p; // 1 if off
    float min_p; // 0 if off
    u64 seed, position, random;
    u64 raw_total; // the softmax's denominator at a temperature of 1, if `wants_raw_total`
    bool wants_raw_total;
};
static_assert(sizeof(Settings) <= KM_SAMPLE_SETTINGS_BYTES);

KM_DEVICE Settings &settings(const km_sample_params &p) {
    return *shared_at<Settings>(p.select.offsets.settings);
}

// Loading is apart from widening, which waits for the load. So all of a row's settings are in flight
// together.
struct IntegerSetting {
    u32 low, high;
    bool is_int64;

    KM_METHOD explicit IntegerSetting(const km_sample_setting &from) : is_int64(from.is_int64) {
        const u32 *words = static_cast<const u32 *>(from.data) + row_index() * from.stride * (1 + is_int64);
        low = from.data ? words[0] : 0;
        high = is_int64 ? words[1] : 0;
    }

    KM_METHOD i64 value() const {
        return is_int64 ? i64(u64(high) << 32 | low) : int(low);
    }
};

KM_DEVICE float read_float(const km_sample_setting &from, float absent) {
    return from.data ? static_cast<const float *>(from.data)[row_index() * from.stride] : absent;
}

// One thread of each block calls this.
KM_DEVICE void read_settings(const km_sample_params &p) {
    const IntegerSetting seed(p.seeds), position(p.positions), given_top_k(p.top_k);
    const float temperature = row_temperature(p.select);
    const float top_p = read_float(p.top_p, 1.0f), min_p = read_float(p.min_p, 0.0f);
    const i64 top_k = given_top_k.value();
    const u32 k = !(temperature > 0.0f) ? 1 : top_k > 0 && top_k < COLUMNS ? u32(top_k) : COLUMNS;

    Settings &own = settings(p);
    own.top = km_topk_limits_for(smaller(k, p.select.top.k), p.select.warps * KM_WARP);
    own.top.k = k;
    own.temperature = temperature;
    own.top_p = top_p < 1.0f ? larger(top_p, 0.0f) : 1.0f;
    own.min_p = min_p > 0.0f ? smaller(min_p, 1.0f) : 0.0f;
    own.seed = seed.value();
    own.position = position.value();
    own.wants_raw_total = p.log_probability_kind == KM_LOG_RAW && temperature > 0.0f && temperature != 1.0f;
}

// Every thread calls this, at a point where the given warp has time to spare. The block reads the result
// after its next barrier.
KM_DEVICE void make_random(const km_sample_params &p, u32 warp) {
    Settings &own = settings(p);
    if (threadIdx.x == warp * KM_WARP)
        own.random = random_bits(own.seed, own.position);
}

// The softmax's denominator at the row's temperature and, if the log-probability needs it, also at 1.
struct Denominators {
    const km_sample_params &params;
    Denominator tempered, raw;

    KM_METHOD explicit Denominators(const km_sample_params &p) : params(p) {
        tempered.set_temperature(settings(p).temperature);
        raw.slots = shared_at<u64>(p.select.offsets.raw_slots);
    }

    // How many results they send to each receiving block.
    KM_METHOD u32 results(const Row &row) const {
        return settings(params).wants_raw_total ? 2 * row.parts() : row.parts();
    }

    KM_METHOD void add(const Row &row, u32 step, const Values &values, u32 lane_ordinal, u32 receivers) {
        const u32 top = warp_max(lane_ordinal);
        tempered.add(row, step, values, top, receivers);
        if (settings(params).wants_raw_total)
            raw.add(row, step, values, top, receivers);
    }

    // One warp calls this, and the block reads the totals after its next barrier.
    KM_METHOD void share_totals(const Row &row) const {
#pragma unroll 1
        for (u32 is_raw = 0; is_raw <= settings(params).wants_raw_total; is_raw++) {
            Denominator one = tempered;
            if (is_raw)
                one = raw;
            const u64 all = pack_sum(one.total(row));
            if (lane_index() == 0)
                (is_raw ? settings(params).raw_total : header().total) = all;
        }
    }
};

// The tempered softmax of a row that has one.
struct Mass {
    const Softmax &softmax;
    float max, scale;

    KM_METHOD Mass(const Softmax &tempered, ExpSum all)
        : softmax(tempered), max(all.max), scale(div_rn(float(WHOLE_MASS), all.sum)) {}

    KM_METHOD u64 of(float x) const {
        return u64(fma_rn(softmax.weight(x, max), scale, 0.5f));
    }

    // The hardware's exponential is not promised to be monotonic, so this leaves a margin of several ulp.
    KM_METHOD u64 least(float x) const {
        return u64(mul_rn(softmax.weight(x, max), mul_rn(scale, 1.0f - 0x1p-19f)));
    }

    // The lowest key that min-p keeps. A masked token is always below it. A whole warp calls this.
    KM_METHOD u64 min_p_threshold(float min_p) const {
        const auto passes = [&](float x) { return !(softmax.weight(x, max) < min_p); };
        return key_of((min_p > 0.0f ? highest_failing_ordinal(passes) : MINUS_INFINITY_ORDINAL) + 1, ~0u);
    }
};

// Whether top-p sees only the tokens that min-p kept.
KM_DEVICE bool top_p_follows_min_p(const km_sample_params &p) {
    return p.filter_order == KM_FILTER_MIN_P_FIRST && settings(p).min_p > 0.0f;
}

// Whether top-p is a share of the mass that an earlier filter kept, and not of the whole row's.
KM_DEVICE bool top_p_is_share(const km_sample_params &p, u32 top_k) {
    return top_p_follows_min_p(p) || (top_k < COLUMNS && p.filter_order != KM_FILTER_JOINT);
}

// Top-p keeps a token if the mass of all better tokens is less than this. The best token is always kept.
KM_DEVICE u64 top_p_target(float top_p, u64 mass) {
    return top_p < 1.0f ? larger<u64>(multiply_high(u64(mul_rn(top_p, 0x1p64f)), mass), 1) : ~u64(0);
}

// The drawn token is the first, in column order, at which the running sum of the kept masses reaches this.
KM_DEVICE Target draw_target(const km_sample_params &p) {
    return {1, settings(p).random};
}

// What a thread has drawn. One thread of the row's blocks has a token.
struct Draw {
    u32 token = NONE;
    float logit = 0.0f;
    u64 kept_mass = 0;

    static constexpr u32 NONE = ~0u;
};

// The thread that has the token calls this.
KM_DEVICE void write_token(const km_sample_params &p, const Row &row, Draw draw) {
    row.write_index(0, draw.token);
    if (!p.select.values.data)
        return;
    const Settings &own = settings(p);
    const ExpSum all = unpack_sum(own.wants_raw_total ? own.raw_total : header().total);
    Softmax softmax;
    if (!own.wants_raw_total)
        softmax.set_temperature(own.temperature);
    float sum = all.sum;
    if (p.log_probability_kind == KM_LOG_FILTERED && !is_greedy(own.temperature) && has_softmax(all))
        sum = larger(div_rn(float(draw.kept_mass), Mass(softmax, all).scale), 1.0f);
    *row.output<float>(p.select.values, 0) = softmax.log_probability(draw.logit, all.max, logarithm(sum));
}
