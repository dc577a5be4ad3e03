// Where the two branches of a gated MLP, gate and up, lie in a row: in its halves, or alternating.
#pragma once

#include "gemm/epilogue/activation.cuh"
#include "rows/teams/team.cuh"

KM_CONSTANT(ACTIVATION); // a kmint_activation

constexpr bool ALTERNATING = ACTIVATION == ACTIVATION_GPT_OSS;

// The branches of one run of results: a run of gates and one of ups, or two runs in which they alternate.
struct Branches {
    Run<IN_DTYPE> first, second;

    // Branch 0 is the gate, and 1 is up.
    KM_METHOD float get(int i, int branch) const {
        const int at = ALTERNATING ? 2 * i + branch : branch * RUN + i;
        return (at < RUN ? first : second)[at % RUN];
    }
};

// The branches whose `get` gives value(i, branch), rounded.
template <typename Value> KM_DEVICE Branches rounded_branches(Value value) {
    const auto at = [&](int place) {
        return ALTERNATING ? value(place / 2, place % 2) : value(place % RUN, place / RUN);
    };
    return {rounded_run<IN_DTYPE>(at), rounded_run<IN_DTYPE>([&](int i) { return at(RUN + i); })};
}

// A team's row of both branches. Columns are counted in one branch.
template <bool HELD> struct BranchRow {
    Row<IN_DTYPE, HELD> row, ups;

    KM_METHOD BranchRow(const Team<HELD> &team, const km_team_view &whole, const km_team_view &second_half)
        : row(team.template row_of<IN_DTYPE>(whole)), ups(team.template row_of<IN_DTYPE>(second_half)) {
        row.length *= ALTERNATING ? 2 : 1;
    }

    KM_METHOD Branches load(u32 column) const {
        return ALTERNATING ? Branches{row.load(2 * column), row.load(2 * column + RUN)}
                           : Branches{row.load(column), ups.load(column)};
    }

    KM_METHOD void store(u32 column, const Branches &branches) const {
        row.store(ALTERNATING ? 2 * column : column, branches.first);
        (ALTERNATING ? row : ups).store(ALTERNATING ? 2 * column + RUN : column, branches.second);
    }
};
