// The rotary embedding of queries and keys. A team of lanes takes a few adjacent heads of one token.
// Each pair of columns (x, y) is turned by its angle at the token's position, in FP32, and rounded once:
//     x' = fma(x, cos, -rn(y * sin))    y' = fma(y, cos, rn(x * sin))
// With a KV cache, a turned key also goes to its token's slot, and further teams copy the values there.
#include "rows/teams/team.cuh"

// The part of a row that starts at column `from` and ends before column `to`.
template <int TYPE, bool HELD> KM_DEVICE Row<TYPE, HELD> columns_of(Row<TYPE, HELD> row, u32 from, u32 to) {
    row.start += from * (HELD ? i64(sizeof(element<TYPE>)) : row.stride);
    row.length = smaller(row.length, to) - smaller(smaller(row.length, to), from);
    return row;
}

// RUN pairs. Each has one element in either run or, if they are interleaved, two adjacent ones in the same
// run.
struct Pairs {
    Run<IN_DTYPE> first, second;
};

template <bool INTERLEAVED> KM_DEVICE Pairs turn(const Pairs &in, const Run<F32> &cos, const Run<F32> &sin) {
    constexpr int APART = INTERLEAVED ? 1 : RUN;
    const auto value = [&](int i) { return i < RUN ? in.first[i] : in.second[i - RUN]; };
    float turned[2 * RUN];
#pragma unroll
    for (int pair = 0; pair < RUN; pair++) {
        const int at = INTERLEAVED ? 2 * pair : pair;
        const float x = value(at), y = value(at + APART);
        turned[at] = fma_rn(x, cos[pair], -mul_rn(y, sin[pair]));
        turned[at + APART] = fma_rn(y, cos[pair], mul_rn(x, sin[pair]));
    }
    return {rounded_run<IN_DTYPE>([&](int i) { return turned[i]; }),
            rounded_run<IN_DTYPE>([&](int i) { return turned[RUN + i]; })};
}

// A token's position or slot. A negative one comes back larger than any table or cache.
KM_DEVICE u64 index_of(u32 token, const km_team_view &vector, bool is_i64) {
    const u8 *at = static_cast<const u8 *>(vector.data) + token * vector.column_stride;
    return is_i64 ? *reinterpret_cast<const i64 *>(at) : *reinterpret_cast<const int *>(at);
}

template <bool HELD> KM_DEVICE void embed(const km_rotary_params &p, Team<HELD> team) {
    using Head = Row<IN_DTYPE, HELD>;
    const bool is_query = team.row < p.query_teams, is_value = team.row >= p.query_teams + p.key_teams;
    team.row -= is_query ? 0 : p.query_teams + (is_value ? p.key_teams : 0);
    team.row *= p.heads_per_team;
    const u32 heads = smaller(p.heads_per_team, (is_query ? p.query_heads : p.key_heads) - team.row);
    // Each of these gives the team's i-th head.
    const auto heads_of = [&](const km_team_view &view, bool present) {
        return [first = team.template row_of<IN_DTYPE>(view, present), stride = view.row_stride](u32 i) {
            return Head{first.start + i * stride, first.stride, first.length, first.present};
        };
    };
    const auto input = heads_of(is_query ? p.team.input : is_value ? p.value : p.key, true);
    const auto out = heads_of(is_query ? p.team.out : p.key_out, !is_value);
    const u32 first_end = p.interleaved ? 2 * p.pairs : p.pairs, second_start = p.interleaved ? RUN : p.pairs;
    const auto first_column = [&](u32 pair) { return p.interleaved ? 2 * pair : pair; };
    const auto load = [&](const Head &head, u32 pair) {
        return Pairs{columns_of(head, 0, first_end).load(first_column(pair)),
                     columns_of(head, second_start, 2 * p.pairs).load(first_column(pair))};
    };
    const auto store = [&](const Head &head, u32 pair, const Pairs &pairs) {
        columns_of(head, 0, first_end).store(first_column(pair), pairs.first);
        columns_of(head, second_start, 2 * p.pairs).store(first_column(pair), pairs.second);
    };
    const auto copy_unturned = [&](const Head &from, const Head &to) {
        const Head unturned = columns_of(from, 2 * p.pairs, from.length);
#pragma unroll 1
        for (u32 step = 0; team.column(step) < unturned.length; step++)
            columns_of(to, 2 * p.pairs, to.length).store(team.column(step), unturned.load(team.column(step)));
    };
    begin_after_previous_kernel();
    if (!team.live)
        return;

    // These loads need not wait for the position.
    const auto first_head = hold_runs(team, [&](u32 pair) { return load(input(0), pair); });
    const u64 slot =
        !is_query && p.cache_slots ? index_of(team.batch, p.slots, p.slots_are_i64) : p.cache_slots;
    const u64 position = index_of(team.batch, p.positions, p.positions_are_i64);
    const bool in_table = position < p.table_rows;
    const Row<F32, HELD> angles = {static_cast<u8 *>(p.table.data) +
                                       (in_table ? position : 0) * p.table.row_stride,
                                   p.table.column_stride, 2 * p.pairs, !is_value};
    const float sin_factor = !in_table ? bits_float(0x7fffffffu) : p.inverse ? -1.0f : 1.0f;
    team.batch = u32(slot);
    const auto cached = heads_of(is_value ? p.value_cache : p.key_cache, slot < p.cache_slots);

    team.walk([&](int held, u32 pair) {
        const Run<F32> cos = columns_of(angles, 0, p.pairs).load(pair);
        const Run<F32> stored_sin = columns_of(angles, p.pairs, 2 * p.pairs).load(pair);
        const Run<F32> sin = rounded_run<F32>([&](int i) { return mul_rn(stored_sin[i], sin_factor); });
        Pairs next = HELD ? first_head(held, pair) : Pairs{}; // a team that holds runs loads a head ahead
#pragma unroll 1
        for (u32 i = 0; i < heads; i++) {
            if constexpr (!HELD && KM_WARP == 64)
                pair = fresh(pair); // or AMD's compiler would hold each column's bounds test in a register
            Pairs pairs = HELD ? next : load(input(i), pair);
            if (HELD && i + 1 < heads)
                next = load(input(i + 1), pair);
            if (!is_value)
                pairs = p.interleaved ? turn<true>(pairs, cos, sin) : turn<false>(pairs, cos, sin);
            store(out(i), pair, pairs);
            store(cached(i), pair, pairs);
        }
    });

#pragma unroll 1
    for (u32 i = 0; 2 * p.pairs < p.team.columns && i < heads; i++) {
        if (!is_value && out(i).start != input(i).start)
            copy_unturned(input(i), out(i));
        if (cached(i).present)
            copy_unturned(input(i), cached(i));
    }
}

// As many blocks on an SM as leave enough registers.
KM_KERNEL(KM_ROTARY_THREADS, KM_ARCH == 90 && IN_DTYPE != F32 ? 5 : 4)
kmint_rotary_kernel(KM_PARAMS(km_rotary_params) p) {
    with_team(p.team, [&](const auto &team) { embed(p, team); });
}
