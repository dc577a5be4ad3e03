// The constants of the Hopper GEMM, beside those of gemm/problem.cuh.
//
// wgmma multiplies 64 rows of one operand, P, by up to 256 of another, Q. Normally P is a and Q is b.
// Swapping them suits few tokens, which then take the side that can be as narrow as 8. A tile with fewer rows
// of P than its instructions cover lets them read whatever follows in shared memory, and drops those results.
#pragma once

#include "gemm/epilogue/epilogue.cuh"

// The tile.
KM_CONSTANT(SWAP);     // P is b, and Q is a
KM_CONSTANT(TILE_P);   // rows of P
KM_CONSTANT(TILE_Q);   // rows of Q; in a flexible kernel, the most
KM_CONSTANT(FLEXIBLE); // the rows of Q, which are tokens, are chosen at run time
KM_CONSTANT(CLUSTER);  // blocks whose tiles lie one below the other, and share b by multicast

// The ring. A K block is 128 bytes of a's row: one swizzled row of shared memory, and four wgmma.
KM_CONSTANT(K_BLOCKS);       // in a stage
KM_CONSTANT(STAGES);         // for the widest tile
KM_CONSTANT(MOST_STAGES);    // a flexible kernel cuts the same memory into more stages for a narrower one
KM_CONSTANT(WHOLE_K_BLOCKS); // K has no partial block, so one TMA box can hold all the K blocks of a stage
KM_CONSTANT(SCALE_RUN);      // a run of this many columns of a tile's output shares its block scales

// The warpgroups.
KM_CONSTANT(PRODUCERS);  // warpgroups that load
KM_CONSTANT(CONSUMERS);  // warpgroups that multiply
KM_CONSTANT(MMAS);       // sets of 64 rows of P that each consumer takes
KM_CONSTANT(PARTIALS);   // partial sums of FP8 that a consumer has in flight
KM_CONSTANT(RELAY);      // with a packed b: the consumers share the same rows, and take turns along K
KM_CONSTANT(WIDTH_STEP); // with a packed b: the distance between the widths of wgmma that a tile may take
KM_CONSTANT(PRODUCER_REGISTERS); // per thread, after setmaxnreg; 0 where no registers need to be handed over
KM_CONSTANT(CONSUMER_REGISTERS); // likewise

// The store. An epilogue subtile is the piece of one wgmma's output that passes through shared memory at
// once.
KM_CONSTANT(SUBTILE_Q);         // its extent along Q; 0 to store straight from registers
KM_CONSTANT(SUBTILE_SWIZZLE);   // the bytes in a swizzled row of it, 64 or 128; 0 for none
KM_CONSTANT(STAGING_BUFFERS);   // subtiles that each consumer has room for
KM_CONSTANT(DEFERRED_SUBTILES); // subtiles that wait in registers until the next tile is under way

// Offsets in shared memory, which begins with the stages. src/ops/gemm/hopper/layout.c lays them out.
KM_CONSTANT(STAGING_AT);    // [CONSUMERS][STAGING_BUFFERS] subtiles
KM_CONSTANT(SUBTILE_BYTES); // the distance between those
KM_CONSTANT(A_SCALES_AT);   // float[STAGES][K_BLOCKS][TILE_M]: block scales
KM_CONSTANT(B_SCALES_AT);   // float[STAGES][K_BLOCKS][B_SCALES]
KM_CONSTANT(B_SCALES);      // room for one scale per run
KM_CONSTANT(Q_SCALES_AT);   // float[CONSUMERS][TILE_Q]: outer scales
KM_CONSTANT(Q_BIAS_AT);     // float[CONSUMERS][TILE_Q]
KM_CONSTANT(OVERHANGS_AT);  // the unaligned loader's: a packet for each line of each stage
KM_CONSTANT(LANDED_AT);     // and an mbarrier for each stage
KM_CONSTANT(RELAY_AT);      // the sums that a relay hands on
KM_CONSTANT(BARRIERS_AT);   // the ring's
KM_CONSTANT(TILE_LIST_AT);  // Tile[LISTED_TILES]: a grouped kernel's first tiles
KM_CONSTANT(LISTED_TILES);  // how many those are
KM_CONSTANT(SCHEDULE_AT);   // the schedule's table

using Output = element<OUT_DTYPE>;

constexpr int TILE_M = SWAP ? TILE_Q : TILE_P;
constexpr int TILE_N = SWAP ? TILE_P : TILE_Q;
constexpr int BLOCK_K = 128 / AFormat::bytes(1);
constexpr int TILE_K = K_BLOCKS * BLOCK_K;

// A packed tile of 32 rows or fewer leaves out each thread's second row, which halves the expanding that a
// wgmma must wait for. One of 16 halves it again: a warp's lower 16 lanes expand the first half of a stage,
// and the others the second half of the same four rows.
constexpr bool HALF_ROWS = BFormat::PACKED && TILE_P <= 32;
constexpr bool QUARTER_ROWS = BFormat::PACKED && TILE_P == 16;

static_assert(!BFormat::PACKED || (SWAP && !FLEXIBLE && CLUSTER == 1 && A_K_MAJOR));
static_assert(!HALF_ROWS || !SUBTILE_Q);
static_assert(!QUARTER_ROWS || (RELAY && BRANCHES == 1));
static_assert(!FLEXIBLE || (SWAP && !FP8 && A_K_MAJOR && K_BLOCKS == 1 && CLUSTER == 1));
static_assert(!GROUPED || (CLUSTER == 1 && A_K_MAJOR && !DEFERRED_SUBTILES));
static_assert(TILE_N % (8 * BRANCHES) == 0 && (BRANCHES == 1 || B_K_MAJOR));
