/* The host's side of the kernels that cut a long row into tiles: see templates/rows/tiles/params.h. A kernel
 * is compiled for a column count and dtypes. The row count and k only decide how many warps and blocks share
 * a row, and how much shared memory they take. */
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
    KM_TILES_ROWS,   /* the largest of its bucket */
    KM_TILES_BLOCKS, /* tests set these two, to force the blocks for a row and the warps in a block */
    KM_TILES_WARPS
};

enum { KM_TILES_MOST_COLUMNS = 1 << 24, KM_SELECT_MOST_K = 2048, KM_KEY_BYTES = 8 };

/* Up to this k, a running top-k reads the row once. A larger one takes a radix select. */
enum { KM_SELECT_SINGLE_PASS_K = 256 };

/* The last bucket, which also holds every larger row count. */
enum { KM_TILES_MANY_ROWS = 512 };

/* ---- Entries and calls ---- */

/* An op's fields. It passes the names of those that it has, and "" for the others. */
#define KM_TILES_FIELDS(k, out_dtype, open_shape)                                                            \
    {                                                                                                        \
        [KM_TILES_COLUMNS] = {"columns", KM_FIELD_SIZE, .largest = KM_TILES_MOST_COLUMNS},                   \
        [KM_TILES_K] = {k, KM_FIELD_SIZE, .largest = KM_SELECT_MOST_K},                                      \
        [KM_TILES_DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},                                        \
        [KM_TILES_OUT_DTYPE] = {.name = (out_dtype), .kind = KM_FIELD_DTYPE},                                \
        [KM_TILES_OPEN_SHAPE] = {.name = (open_shape), .kind = KM_FIELD_FLAG},                               \
        [KM_TILES_MAX_ROWS] = {"max_rows", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},                       \
        [KM_TILES_ROWS] = {"rows", KM_FIELD_SIZE, .derived = true}, {0},                                     \
    }

#define KM_INDEX_DTYPES (KM_DTYPE_SET(KMINT_I64) | KM_DTYPE_SET(KMINT_I32))

kmint_status km_tiles_complete(km_problem *entry);
kmint_status km_tiles_expand(const km_problem *entry, km_problem_visitor visit, void *user);
km_problem km_tiles_entry_of(const km_problem *problem);

/* Rounds a problem's exact sizes up to their buckets. */
void km_tiles_bucket(km_problem *problem);

/* Checks the input's size and layout, and sets the parameters and the problem that follow from it. The
 * problem's sizes are left exact. */
kmint_status km_tiles_start(km_op_id op, const char *name, const kmint_tensor *input, km_call *call);

static inline km_tiles_output km_tiles_output_of(const kmint_tensor *tensor) {
    return (km_tiles_output){tensor->data, tensor->strides[0], tensor->rank == 2 ? tensor->strides[1] : 0};
}

/* ---- Launches ---- */

/* A recipe's state: how a launch shares out each row. No result depends on it, and no kernel's key. */
typedef struct km_tiles_layout {
    int64_t tiles, tile_columns;
    int64_t blocks;         /* for each row; more than 1 only as a cluster */
    int64_t warps, threads; /* in each block */
    int64_t steps;          /* the tiles that each warp takes */
    int64_t early_steps, saved_steps;
    int64_t fragment_bytes; /* of a lane's share of a tile */
    unsigned shared_bytes;  /* reserved so far, for the largest column count and k of the problem's buckets */
    km_tiles_offsets offsets;
} km_tiles_layout;

/* What an op's recipe says of its kernel. */
typedef struct km_tiles_kernel {
    const char *template_name, *entry;
    kmint_constant constant; /* its own, if it has one */
    bool any_columns;        /* it takes the column count at run time */
    int64_t k;               /* the best columns that it usually keeps */
    int64_t least_blocks;    /* for each row, where there are clusters */
    int sm_threads;          /* the most that an SM has registers for; zero for 1024 */
    int sm_blocks;           /* the most blocks that should share those; zero for 4 */
    /* Reserves its arrays in shared memory. */
    void (*lay_out)(const km_problem *problem, km_tiles_layout *layout);
} km_tiles_kernel;

int64_t km_tiles_count(const km_problem *problem, const km_arch *arch);

/* Returns the offset of `bytes` more of shared memory. */
unsigned km_tiles_reserve(km_tiles_layout *layout, int64_t bytes);
void km_tiles_reserve_running_topk(km_tiles_layout *layout, int64_t k);

kmint_status km_tiles_choose(const km_tiles_kernel *kernel, const km_problem *problem, const km_arch *arch,
                             km_recipe *recipe);
void km_tiles_pack(const km_recipe *recipe, km_capacity capacity, km_call *call);
