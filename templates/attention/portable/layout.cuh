// The portable attention kernel's constants, and where its data lie in registers and in shared memory.
#pragma once

#include "attention/mask/read.cuh"
#include "attention/numerics.cuh"
#include "attention/portable/row.h"
#include "attention/schedule.cuh"

KM_CONSTANT(CACHE_DTYPE); // of key and value: IN_DTYPE, or a kind of FP8
KM_CONSTANT(SOFTCAP);     // whether there is one
// None of the rest can change a bit of a result.
KM_CONSTANT(TILE_ROWS); // the rows of a thread block's tile; a row is one query of one head
KM_CONSTANT(WARP_ROWS); // those of one warp
// The warps that have the same rows. They divide a stage's keys to score them, exchange the scores through
// shared memory, and divide the columns of the values.
KM_CONSTANT(ROW_SHARERS);
// How many fragments of a row's folded sums, which are seldom touched, lie in shared memory to spare
// registers.
KM_CONSTANT(SPILLED_FRAGMENTS);
KM_CONSTANT(STAGE_KEYS);   // the keys in a stage of the ring in shared memory
KM_CONSTANT(STAGES);       // of that ring
KM_CONSTANT(ASYNC_COPY);   // whether there is cp.async
KM_CONSTANT(SHARED_BYTES); // what the launch gives a thread block

using Element = element<IN_DTYPE>;
constexpr int PER_PACKET = sizeof(Packet) / sizeof(Element);

constexpr int ROW_WARPS = TILE_ROWS / WARP_ROWS;
constexpr int WARPS = ROW_WARPS * ROW_SHARERS;
constexpr int THREADS = WARPS * KM_WARP;

// ---- Registers ----
//
// Scores and sums are held in fragments of 16 by 16. Four lanes, a quad, share each row of a fragment, with
// four items each. The keys of a fragment of scores are a *group*.
constexpr int FRAGMENT = KM_KEY_GROUP, QUAD = 4, ITEMS = 4;
constexpr int QUAD_STRIDE = KM_WARP == 32 ? 1 : 16; // between the lanes of a quad

constexpr int LANE_ROWS = WARP_ROWS * QUAD / KM_WARP;
constexpr int BLOCK_GROUPS = BLOCK_KEYS / FRAGMENT, STAGE_GROUPS = STAGE_KEYS / FRAGMENT;
constexpr int SCORERS = ROW_SHARERS < STAGE_GROUPS ? ROW_SHARERS : STAGE_GROUPS; // the sharers that score
constexpr int WARP_GROUPS = STAGE_GROUPS / SCORERS;                              // what each of them takes
constexpr int HEAD_FRAGMENTS = (HEAD_SIZE + FRAGMENT - 1) / FRAGMENT;
constexpr int VALUE_FRAGMENTS =
    (VALUE_SIZE + FRAGMENT * ROW_SHARERS - 1) / (FRAGMENT * ROW_SHARERS); // a warp's
static_assert(WARP_ROWS % FRAGMENT == 0 && STAGE_KEYS % FRAGMENT == 0 && BLOCK_KEYS % STAGE_KEYS == 0);

template <int COUNT> using Fragments = float[LANE_ROWS][COUNT][ITEMS];

// The weighted sums of the values.
using Sums = Fragments<VALUE_FRAGMENTS>;

// The weights of one group of keys.
using Weights = float[LANE_ROWS][ITEMS];

// A lane's part of one row of sums.
using RowSums = float[VALUE_FRAGMENTS][ITEMS];

// Calls visit(fragment, i) for each of a lane's items in a row of COUNT fragments.
template <int COUNT, typename Visit> KM_DEVICE void for_each_item(Visit visit) {
#pragma unroll
    for (int fragment = 0; fragment < COUNT; fragment++)
#pragma unroll
        for (int i = 0; i < ITEMS; i++)
            visit(fragment, i);
}

KM_DEVICE int lane_index() {
    return fresh(threadIdx.x) % KM_WARP;
}

KM_DEVICE int place_in_quad() {
    return lane_index() / QUAD_STRIDE % QUAD;
}

// Which of the warp's rows is this lane's r-th.
KM_DEVICE int row_in_warp(int r) {
    return (KM_WARP == 32 ? lane_index() / QUAD : lane_index() % FRAGMENT) + r * (KM_WARP / QUAD);
}

// Which run of WARP_ROWS rows this warp has.
KM_DEVICE int row_warp_index() {
    return ROW_WARPS > 1 ? uniform(fresh(threadIdx.x) / KM_WARP / ROW_SHARERS) : 0;
}

KM_DEVICE int warp_first_row() {
    return row_warp_index() * WARP_ROWS;
}

// The warp's place among those that have the same rows.
KM_DEVICE int sharer_index() {
    return ROW_SHARERS > 1 ? uniform(fresh(threadIdx.x) / KM_WARP % ROW_SHARERS) : 0;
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

// Some keys, and the values of the keys that lie BLOCK_KEYS before them.
struct Stage {
    u8 keys[STAGE_KEYS * Keys::PITCH];
    u8 values[STAGE_KEYS * Values::PITCH];
};

// A thread block's position in the schedule.
struct Cursor {
    Schedule<TILE_ROWS> schedule;
    u32 round = 0;
};

// Where an item's keys and values lie.
struct alignas(16) KeyOrigin {
    const element<CACHE_DTYPE> *keys, *values; // of the item's head and, under a mask, of its entry
    int request_index, first_key;
};

struct Shared {
    Cursor cursor;
    KeyOrigin origin;
    km_attention_row rows[TILE_ROWS];
    u8 queries[TILE_ROWS * Queries::PITCH];
    Stage ring[STAGES];
#if SPILLED_FRAGMENTS
    float folded_sums[LANE_ROWS][SPILLED_FRAGMENTS][THREADS][ITEMS];
#endif
#if ROW_SHARERS > 1
    Packet scores[2][ROW_WARPS][STAGE_GROUPS][LANE_ROWS][KM_WARP]; // of alternate stages
#endif
};
static_assert(sizeof(Shared) == SHARED_BYTES);

KM_DEVICE Shared &shared() {
    return *reinterpret_cast<Shared *>(shared_memory());
}

KM_DEVICE km_attention_row &lane_row(int r) {
    return shared().rows[warp_first_row() + row_in_warp(r)];
}
