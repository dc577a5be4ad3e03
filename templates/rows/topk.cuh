// Top-k for any k from 2, with or without probabilities. Each block reads its tiles once, and pools only the
// values that clear its bar. The row's first block then picks among every block's k best.
#include "rows/pool.cuh"
#include "rows/result.cuh"

// Where lanes whose best value clears the bar leave all their values, unsorted. Few do at any step, and the
// whole block would wait while they looked through them; later every thread can take one run.
struct Shelf {
    Run<IN_DTYPE> *runs;
    u32 *columns; // each lane's first
    u32 size;

    // `grade` is the highest among the lane's values.
    KM_METHOD void offer(Pool &pool, const Row &row, u32 step, const Stored &stored, u32 grade) {
        const u32 first = row.lane_column(step);
        const u64 at_best = first < row.columns ? key_of(grade, first) : 0;
        u32 hopeful = count_block(at_best >= pool.bar);
        if (hopeful > row.params.crowd) {
            // The first step, or a row that keeps rising: the lanes' maxima raise the bar first.
            u64 *at_worst = pool.keys + pool.size;
            at_worst[fresh(threadIdx.x)] = key_of(grade, first + column_offset(KM_LANE_VALUES - 1));
            sync_block();
            pool.raise_bar(at_worst, pool.threads(), pool.size);
            hopeful = count_block(at_best >= pool.bar);
        }
        size += hopeful;
        if (at_best >= pool.bar) {
            const u32 slot = fetch_add(&header().shelf_size, 1);
            columns[slot] = first;
#pragma unroll
            for (int r = 0; r < RUNS; r++)
                runs[slot * RUNS + r] = stored.run[r];
        }
    }

    KM_METHOD void pool_run(const Pool &pool, const Row &row, u32 index) const {
        const Run<IN_DTYPE> run = runs[index];
        const u32 first = columns[index / RUNS] + column_offset(index % RUNS * RUN);
        u64 keys[RUN];
        u32 count = 0;
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            keys[i] = first + i < row.columns ? key_of(grade_of(run_value(run, i)), first + i) : 0;
            count += keys[i] >= pool.bar;
        }
        if (count == 0)
            return;
        u64 *to = pool.reserve(count);
#pragma unroll
        for (const u64 key : keys)
            if (key >= pool.bar)
                *to++ = key;
    }

    KM_METHOD void empty_into(Pool &pool, const Row &row) {
        sync_block();
        if (fresh(threadIdx.x) == 0)
            header().shelf_size = 0;
#pragma unroll 1
        for (u32 first = 0; first < size * RUNS; first += pool.threads()) {
            if (first > 0)
                sync_block(); // every thread has learnt the pool's size
            const u32 index = first + fresh(threadIdx.x);
            if (index < size * RUNS)
                pool_run(pool, row, index);
            pool.settle();
            pool.shrink();
        }
        size = 0;
    }
};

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

KM_KERNEL(1024, 1) kmint_topk_kernel(KM_PARAMS(km_select_params) p) {
    if (row_index() >= p.rows)
        return;
    Row row(p);
    expect_mail(row_blocks() * p.k + (SOFTMAX ? row.parts() : 0));
    row.start();
    Softmax softmax;
    if (SOFTMAX)
        softmax.read_temperature(p);
    Pool pool = {p, shared_at<u64>(p.pool_at), 0, 1};
    Shelf shelf = {shared_at<Run<IN_DTYPE>>(p.runs_at), shared_at<u32>(p.columns_at), 0};
    if (fresh(threadIdx.x) == 0)
        header().pool_size = header().shelf_size = 0;

#pragma unroll 1
    for (u32 step = 0; step < p.steps; step++) {
        const Stored stored = row.take(step);
        const Values values(stored);
        const u32 grade = values.top_grade();
        if (SOFTMAX && row.part(step) < row.parts())
            softmax.add(row, step, values, warp_max(grade), 1);
        shelf.offer(pool, row, step, stored, grade);
        if (shelf.size > p.shelf_slack || step + 1 == p.steps) // beyond its slack, it holds one whole step
            shelf.empty_into(pool, row);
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
    if (SOFTMAX && warp_index() == p.warps - 1) // the warp with the least to rank
        softmax.share_total(row);
    u64 *sorted = shared_at<u64>(p.maxima_at);
    pool.rank(pool.keys, pool.size, [&](u32 place, u64 key) {
        if (place < p.k)
            sorted[place] = key;
    });
    sync_block();
#pragma unroll 1
    for (u32 place = threadIdx.x; place < p.k; place += pool.threads())
        write_result(row, place, sorted[place], softmax, SOFTMAX ? shared_total() : Mass{});
}
