// Top-k for any k from 2, with or without probabilities. Each block reads its tiles once, and pools only the
// values that clear its bar. The row's first block then picks among every block's k best.
#include "select/pool.cuh"
#include "select/result.cuh"

// Pools what may matter of one step's tiles. `grade` is the highest among the lane's values.
KM_DEVICE void offer(Pool &pool, const Row &row, u32 step, const Values &values, u32 grade) {
    const u32 first = row.lane_column(step);
    const u64 at_best = first < row.columns ? key_of(grade, first) : 0;
    const u32 hopeful = count_block(at_best >= pool.bar);
    if (hopeful == 0)
        return;
    if (hopeful > row.params.crowd) {
        // The first step, or a row that keeps rising: the lanes' maxima set a bar before anything is pooled.
        u64 *at_worst = pool.keys + pool.size;
        at_worst[threadIdx.x] = key_of(grade, first + column_offset(KM_LANE_VALUES - 1));
        sync_block();
        pool.raise_bar(at_worst, pool.threads(), pool.size);
    }
    if (at_best >= pool.bar) {
        const float least = value_of(key_grade(pool.bar));
        u32 chosen = 0;
#pragma unroll
        for (int i = 0; i < KM_LANE_VALUES; i++)
            chosen |= u32(!(values.at[i] < least)) << i;
        u64 *to = pool.reserve(count_bits(chosen));
#pragma unroll
        for (int i = 0; i < KM_LANE_VALUES; i++)
            if (chosen >> i & 1)
                *to++ = key_of(grade_of(values.at[i]), first + column_offset(i));
    }
    pool.settle();
}

// Sends exactly k keys to the first block: the pool's best, and then distinct ones that are below all others.
KM_DEVICE void send_best(const Pool &pool, u64 *inbox) {
    const u32 k = pool.params.k;
    const auto send = [&](u32 place, u64 key) {
        if (place < k)
            send_mail(0, inbox + place * row_blocks() + blockIdx.x, key);
    };
    pool.rank(pool.keys, pool.size, send);
    for (u32 place = pool.size + threadIdx.x; place < k; place += pool.threads())
        send(place, key_of(0, place * row_blocks() + blockIdx.x));
}

KM_KERNEL(1024, 1) kmint_topk(KM_PARAMS(km_select_params) p) {
    if (row_index() >= p.rows)
        return;
    Row row(p);
    expect_mail(row_blocks() * p.k + (SOFTMAX ? row.parts() : 0));
    row.start();
    Softmax softmax;
    if (SOFTMAX)
        softmax.read_temperature(p);
    Pool pool = {p, shared_at<u64>(p.store_at), 0, 1};
    if (threadIdx.x == 0)
        header().pool_size = 0;

#pragma unroll 1
    for (u32 step = 0; step < p.steps; step++) {
        const Values values(row.take(step));
        const u32 grade = values.top_grade();
        if (SOFTMAX && row.part(step) < row.parts())
            softmax.add(row, step, values, wave_max(grade), 1);
        offer(pool, row, step, values, grade);
        if (pool.size > p.pool_slack || step + 1 == p.steps) // beyond its slack, it holds one whole step
            pool.shrink();
    }

    if (row_blocks() > 1) {
        send_best(pool, shared_at<u64>(p.inbox_at));
        if (blockIdx.x != 0)
            return;
        receive_mail();
        pool.keys = shared_at<u64>(p.inbox_at);
        pool.size = row_blocks() * p.k;
        pool.shrink();
    }
    const Mass all = SOFTMAX ? softmax.block_total(row) : Mass{};
    pool.rank(pool.keys, pool.size, [&](u32 place, u64 key) {
        if (place < p.k)
            write_result(row, place, key, softmax, all);
    });
}
