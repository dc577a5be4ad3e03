/* Every number by which the Hopper GEMM is tuned. None changes a bit of a result, but each can change which
 * kernels a layer has, so that packs must be baked again. */
#pragma once

/* The constants of the model in cost.c. bench/tuning/fit.py fits them to the sweep's measurements, and
 * rewrites the values here. Times are in microseconds, and rates are per microsecond. */
#define KM_COST_CONSTANTS(X)                                                                                 \
    X(clock_cycles, 1.95e+03)    /* of an SM under load */                                                   \
    X(power_cycles, 2.81e+03)    /* tensor-core cycles per SM that the power limit allows */                 \
    X(ingest_bytes, 1.45e+05)    /* from L2 into one SM */                                                   \
    X(l2_bytes, 6.17e+06)        /* from L2 into all SMs */                                                  \
    X(dram_bytes, 4.07e+06)      /* to and from DRAM */                                                      \
    X(launch_time, 2.93)         /* of any launch */                                                         \
    X(cluster_time, 0.273)       /* more for a launch with clusters */                                       \
    X(large_grid_time, 0.0641)   /* more for a grid that takes over half the SMs */                          \
    X(tile_time, 0.26)           /* of any tile's epilogue */                                                \
    X(time_per_output, 4.18e-05) /* more for each of its elements */                                         \
    X(time_per_q, 0.00331)       /* and for each row of Q that a consumer holds */                           \
    X(unswapped_time, 0.0833)    /* and where b is Q, whose bias passes through shared memory */             \
    X(unswizzled_factor, 1.38)   /* on that, where the staging buffer is not swizzled */                     \
    X(subtile_wait_time, 0.248)  /* for each subtile that must wait for a staging buffer */                  \
    X(gate_time, 5.6e-05)        /* for each output of a gate that is not deferred until the next tile */    \
    X(most_trips_of_a, 1.07)     /* how often L2 is asked for a line of a, however many SMs read it */       \
    X(most_trips_of_b, 0.717)    /* likewise for b */                                                        \
    X(edge_weight, 0.269)  /* on ingest, for the rows of a tile that lie past b's end, where TMA is slow */  \
    X(idle_weight, 0.0433) /* on DRAM, for the share of the SMs that have no tile */                         \
    X(short_read_weight, 0.0572) /* on DRAM, where a stage has one K block of a gate's interleaved rows */   \
    X(crowding_weight, 0.196)    /* on L2, where an early start packs blocks into one part of the GPU */     \
    X(narrow_cycles, 20.5)       /* that a wgmma takes to read its 64 rows of P */                           \
    X(wgmma_overhead, 14.9)      /* cycles' worth of power that a wgmma takes at any width */                \
    X(stage_cycles, 234)         /* the least that a stage's copies and barriers take */                     \
    X(flexible_cycles, 42.1)     /* more for the jump in each stage of a flexible kernel */                  \
    X(add_cycles, 0.159)         /* per row of Q, to add an FP8 partial sum into FP32 */                     \
    X(scale_cycles, 1.06)        /* more for each product of two block scales */                             \
    X(add_drag, 2.92)            /* the share of those cycles by which other warpgroups' wgmma slow down */  \
    X(partial_latency, 73.7)     /* cycles from a partial sum's last wgmma to its results */                 \
    X(two_mma_factor, 1.88)      /* on a consumer's serial work, where it has two sets of rows */

#define KM_COST_MEMBER(name, value) double name;
typedef struct km_cost_model {
    KM_COST_CONSTANTS(KM_COST_MEMBER)
} km_cost_model;

extern const km_cost_model km_fitted_model;

/* The rest are set by hand. These factors price risks that a sweep of lone products hardly shows.
 *
 * How well many tiles of under 64 rows of P share a small b differs even between cards of one kind. */
#define KM_THIN_TILE_FACTOR 1.4
/* Within a model, blocks that share b drift apart, and some of it then comes from DRAM twice. */
#define KM_SHARED_B_FACTOR 1.02
/* Over more than this many waves at the power limit, blocks that share b cost more unless a cluster keeps
 * them in step. */
#define KM_UNCLUSTERED_FACTOR 1.03
enum { KM_MANY_WAVES = 112 };

/* These come from sweeps with `try` lines. */
enum {
    /* A stage grows by K blocks up to this size. */
    KM_STAGE_BYTES = 32768,
    /* The same for a narrow tile, which has at most KM_NARROW_TILE_ROWS of both operands together. */
    KM_NARROW_STAGE_BYTES = 36864,
    KM_NARROW_TILE_ROWS = 72,
    /* Stages and staging buffers shrink until the ring is this deep. */
    KM_ENOUGH_STAGES = 4,
    KM_MOST_STAGES = 24,
    /* For FP8 with several K blocks in a stage. A deep ring delays the first stage, and such a tile is too
     * short to make up for that. */
    KM_MOST_WIDE_FP8_STAGES = 6,
    KM_MOST_DEFERRED_SUBTILES = 3,
    /* Consumers with at least this many rows of Q run their gate during the next tile's main loop. */
    KM_LEAST_DEFERRING_Q = 128,
    /* A deferred gate is cut into at most this many subtiles. */
    KM_MOST_GATE_SUBTILES = 4,
    /* Each of those subtiles has at least this many rows of Q. */
    KM_LEAST_GATE_SUBTILE_Q = 32,
    /* How much of b a block prefetches into L2 while the previous kernel runs. A grouped product takes twice
       as much. */
    KM_PREFETCH_BYTES = 32768,
    KM_MOST_PREFETCHED_STAGES = 2,
    /* Up to this M, all the tiles that need a part of b run together, and L2 need not keep it. */
    KM_STREAMING_ROWS = 1024,
    /* The same for a group's mean count of rows: a group's tiles do not run together, so it must fit in one.
     */
    KM_STREAMING_GROUP_ROWS = 64,
    /* A larger output fills L2, which then drops lines of such a b before they have been used. */
    KM_STREAMING_OUTPUT_BYTES = 24 << 20,
    /* Up to this M, DRAM bounds a product, so its tiles are shared evenly among fewer blocks. */
    KM_BALANCED_ROWS = 64,
    /* A block that loads this much runs for some 8 microseconds or more. */
    KM_LONG_BLOCK_BYTES = 600000,
    /* The fewest rows that a flexible dense kernel's tile may have. */
    KM_LEAST_FLEXIBLE_Q = 72,
    /* The rows in a TMA box of a group's a, of which a tile loads only as many as it needs. */
    KM_GROUP_BOX_ROWS = 32,
    /* Up to this K, a grouped product of few rows takes smaller tiles. */
    KM_SHORT_GROUP_K = 1024,
    /* From this K on, it takes wider stages, and in FP8 smaller tiles too. */
    KM_LONG_GROUP_K = 4096,
    /* How many of its tiles a grouped kernel's block finds in advance. */
    KM_LISTED_TILES = 256,
};

/* The constants of the model in packed.c, in cycles of an SM. They come from sweeps of every format. */
enum {
    /* What 16 of K takes beyond expanding and the rows of a: in a relay; */
    KM_RELAY_CYCLES = 12,
    /* for a consumer that has the SM to itself, with no other to fill its waits; */
    KM_LONE_CONSUMER_CYCLES = 17,
    /* and with several consumers, for each set of 64 rows of b and once more for all of them. */
    KM_PACKED_SET_CYCLES = 6,
    KM_PACKED_STEP_CYCLES = 8,
    /* A stage, for each set of 64 rows of b. */
    KM_PACKED_STAGE_CYCLES = 28,
    KM_PACKED_TILE_CYCLES = 500,
};
/* More for each row of a that a wgmma has. */
#define KM_PACKED_COLUMN_CYCLES 0.28
/* The share of the expanding that even the widest wgmma does not hide. */
#define KM_UNHIDDEN_EXPANDING 0.15
/* A third consumer in a relay expands while the other two hand the sums on. */
#define KM_THIRD_RELAY_FACTOR 0.9
