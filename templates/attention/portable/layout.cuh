// The attention kernel's constants, and where its data lie in registers and in shared memory.
#pragma once

#include "attention/mask/read.cuh"

KM_CONSTANT(IN_DTYPE);   // of query, key, value and out
KM_CONSTANT(HEAD_SIZE);  // the columns of query and key
KM_CONSTANT(VALUE_SIZE); // the columns of value and out
// None of the rest can change a bit of a result.
KM_CONSTANT(TILE_ROWS); // the rows of a block's tile; a row is one query of one head
KM_CONSTANT(TILE_KEYS); // the keys in a stage of the ring in shared memory
KM_CONSTANT(STAGES);    // of that ring
KM_CONSTANT(WARPS);     // in a team
// 0: the block is one team, whose warps have rows of their own. 1: the tile is too short to divide, so all
// warps share its rows, and form a pipeline of three teams: one for each role below.
KM_CONSTANT(SHARED_ROWS);
KM_CONSTANT(ASYNC_COPY);   // whether there is cp.async
KM_CONSTANT(SHARED_BYTES); // what the launch gives a block

using Element = element<IN_DTYPE>;
constexpr int PER_PACKET = sizeof(Packet) / sizeof(Element);

// ---- Warps ----

// Where they share the rows, warps that score divide a stage's keys, and those that sum divide the columns of
// the values. The sums then lag a stage behind the scores.
enum Role { LOADS, SCORES, SUMS, ROLES };
constexpr int SUMS_LAG = SHARED_ROWS ? TILE_KEYS : 0;

constexpr int TEAM_THREADS = WARPS * KM_WARP;
constexpr int THREADS = SHARED_ROWS ? ROLES * TEAM_THREADS : TEAM_THREADS;

KM_DEVICE bool has_role(Role role) {
    return !SHARED_ROWS || uniform(threadIdx.x / TEAM_THREADS) == role;
}

// ---- Registers ----
//
// Scores and sums are held in fragments of 16 by 16. Four lanes, a quad, share each row of a fragment, with
// four items each.
constexpr int FRAGMENT = KM_KEY_GROUP, QUAD = 4, ITEMS = 4;
constexpr int QUAD_STRIDE = KM_WARP == 32 ? 1 : 16; // between the lanes of a quad

constexpr int ROW_SHARERS = SHARED_ROWS ? WARPS : 1;
constexpr int WARP_ROWS = TILE_ROWS * ROW_SHARERS / WARPS;
constexpr int LANE_ROWS = WARP_ROWS * QUAD / KM_WARP;
constexpr int GROUPS = TILE_KEYS / FRAGMENT;      // of keys in a stage
constexpr int WARP_GROUPS = GROUPS / ROW_SHARERS; // those that one warp scores
constexpr int HEAD_FRAGMENTS = (HEAD_SIZE + FRAGMENT - 1) / FRAGMENT;
constexpr int VALUE_FRAGMENTS =
    (VALUE_SIZE + FRAGMENT * ROW_SHARERS - 1) / (FRAGMENT * ROW_SHARERS); // a warp's
static_assert(WARP_ROWS % FRAGMENT == 0 && TILE_KEYS % (FRAGMENT * ROW_SHARERS) == 0);

template <int COUNT> using Fragments = float[LANE_ROWS][COUNT][ITEMS];

// The weighted sums of the values. One more fragment holds, as its first item, the sum of the weights.
using Sums = Fragments<VALUE_FRAGMENTS + 1>;
constexpr int TOTAL = VALUE_FRAGMENTS;

// The weights of one group of keys.
using Weights = float[LANE_ROWS][ITEMS];

// A lane's part of one finished row.
using Outputs = float[VALUE_FRAGMENTS][ITEMS];

KM_DEVICE int lane_index() {
    return threadIdx.x % KM_WARP;
}

KM_DEVICE int place_in_quad() {
    return lane_index() / QUAD_STRIDE % QUAD;
}

// Which of the warp's rows is this lane's r-th.
KM_DEVICE int row_in_warp(int r) {
    return (KM_WARP == 32 ? lane_index() / QUAD : lane_index() % FRAGMENT) + r * (KM_WARP / QUAD);
}

KM_DEVICE int warp_first_row() {
    return SHARED_ROWS ? 0 : uniform(threadIdx.x / KM_WARP) * WARP_ROWS;
}

// The warp's place among those of its team that have the same rows.
KM_DEVICE int sharer_index() {
    return SHARED_ROWS ? uniform(threadIdx.x / KM_WARP % WARPS) : 0;
}

KM_DEVICE int warp_first_column() {
    return sharer_index() * VALUE_FRAGMENTS * FRAGMENT;
}

// ---- Shared memory ----

// A matrix of SIZE columns, filled up with zeros to whole fragments.
template <int SIZE, int FRAGMENTS> struct Matrix {
    static constexpr int COLUMNS = SIZE, FILLED_COLUMNS = FRAGMENTS * FRAGMENT;
    static constexpr int PITCH = FILLED_COLUMNS * sizeof(Element) + KM_ATTENTION_ROW_PADDING;

    KM_DEVICE int offset_of(int row, int column) {
        return row * PITCH + column * int(sizeof(Element));
    }
};

using Keys = Matrix<HEAD_SIZE, HEAD_FRAGMENTS>;
using Queries = Keys;
using Values = Matrix<VALUE_SIZE, VALUE_FRAGMENTS * ROW_SHARERS>;

struct Stage {
    u8 keys[TILE_KEYS * Keys::PITCH];
    u8 values[TILE_KEYS * Values::PITCH];
};

struct Shared {
    km_attention_row rows[TILE_ROWS];
    u8 queries[TILE_ROWS * Queries::PITCH];
    Stage ring[STAGES];
#if SHARED_ROWS
    Packet logits[2][GROUPS][LANE_ROWS][KM_WARP]; // a double buffer between the teams that score and sum
#endif
};
static_assert(sizeof(Shared) == SHARED_BYTES);

KM_DEVICE Shared &shared() {
    return *reinterpret_cast<Shared *>(shared_memory());
}

KM_DEVICE km_attention_row &lane_row(int r) {
    return shared().rows[warp_first_row() + row_in_warp(r)];
}
