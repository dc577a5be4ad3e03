/* What the ops on whole rows share: selection, sampling, the softmax and the mean. */
#pragma once

#include "ops/op.h"
#include "rows/tiles/params.h"

enum {
    KM_TILES_COLUMNS, /* in an open-shape problem, a bucket */
    KM_TILES_K,       /* an entry covers every k up to it; in a problem, a bucket */
    KM_TILES_DTYPE,
    KM_TILES_OUT_DTYPE, /* zero for the same as the input's */
    KM_TILES_OPEN_SHAPE,
    KM_TILES_MAX_ROWS,
    KM_TILES_ROWS /* the largest of its bucket */
};

enum { KM_TILES_MOST_COLUMNS = 1 << 24, KM_SELECT_MOST_K = 2048 };

/* Up to this k, a running top-k reads the row once. A larger one takes a radix select. */
enum { KM_SELECT_SINGLE_PASS_K = 256 };

/* The last bucket, which also holds every larger row count. */
enum { KM_TILES_MANY_ROWS = 512 };

/* A problem whose sizes are exact becomes one of buckets. */
void km_tiles_bucket(km_problem *problem);

kmint_status km_select_describe(km_op_id op, const kmint_select_args *args, km_call *call);
kmint_status km_select_describe_rows(km_op_id op, const kmint_row_args *args, km_call *call);
kmint_status km_select_describe_sample(const kmint_sample_args *args, km_call *call);

/* How a launch deals out each row. No result depends on it, and no kernel's key. */
typedef struct km_tiles_geometry {
    int blocks;        /* more than 1 only as a cluster */
    int warps;         /* in each block */
    int kept_steps;    /* the most tiles of each warp that a softmax keeps in shared memory */
    int early_steps;   /* the tiles of each warp that are prefetched while the previous kernel still runs */
    bool row_per_warp; /* for the mean, where no row is longer than a tile */
} km_tiles_geometry;

/* `choose` with a given geometry, for tests. */
void km_select_recipe(const km_problem *problem, const km_arch *arch, km_tiles_geometry geometry,
                      km_recipe *recipe);

kmint_status km_select_choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe);
void km_tiles_pack(const km_recipe *recipe, km_capacity capacity, km_call *call);
