/* Tilings of the Hopper GEMM. templates/gemm/hopper/constants.cuh explains P, Q, K blocks and subtiles. */
#pragma once

#include "base/dtype.h"
#include "ops/gemm/gemm.h"
#include "ops/gemm/hopper/tuning.h"

typedef struct km_tiling {
    /* The choice. */
    int swap;    /* P is b and Q is a */
    int p, q;    /* the tile */
    int cluster; /* blocks along M that share b */
    int most_q;  /* nonzero for a flexible kernel, which takes q at run time, up to this */

    /* What km_tiling_fit works out, unless it is given. */
    int consumers; /* warpgroups that multiply */
    int k_blocks;  /* per stage */
    int stages;
    int subtile_q; /* -1 to store from registers */
    int buffers;   /* staging buffers of each consumer */
    int deferred;  /* subtiles that wait in registers for the next tile; -1 for none */
    int partials;  /* partial sums of FP8 in flight */
    int prefetch;  /* stages of b; -1 for none */
} km_tiling;

static inline int km_tile_m(const km_tiling *tiling) {
    return tiling->swap ? tiling->q : tiling->p;
}

static inline int km_tile_n(const km_tiling *tiling) {
    return tiling->swap ? tiling->p : tiling->q;
}

/* One for each 64 rows of P, but four would leave each too few registers. */
static inline int km_default_consumers(const km_tiling *tiling) {
    return tiling->p <= 64 ? 1 : tiling->p > 128 && tiling->p <= 192 ? 3 : 2;
}

/* The sets of 64 rows of P that each consumer takes. The tiling need not be fitted. */
static inline int km_tiling_mmas(const km_tiling *tiling) {
    return (tiling->p - 1) / (64 * (tiling->consumers ? tiling->consumers : km_default_consumers(tiling))) +
           1;
}

/* Whether the consumers of a packed b share the same rows, and take turns along K. */
static inline bool km_tiling_relays(const km_tiling *tiling) {
    return tiling->p <= 64 && tiling->consumers > 1;
}

/* The extent along Q of a tile's output, which a gate halves where Q is b. */
static inline int km_tiling_out_q(const km_tiling *tiling, const km_gemm_shape *shape) {
    return tiling->q / (tiling->swap ? 1 : km_gemm_branches(shape));
}

/* A flexible tiling's kernel is laid out for its widest tile. */
static inline km_tiling km_tiling_widest(const km_tiling *tiling) {
    km_tiling widest = *tiling;
    widest.q = tiling->most_q ? tiling->most_q : tiling->q;
    return widest;
}

/* The unaligned loader has a warpgroup that starts copies, and two that finish them. */
static inline int km_producers(const km_gemm_shape *shape) {
    return shape->unaligned ? 3 : 1;
}

/* K is compiled in, and has no partial K block. */
static inline bool km_whole_k_blocks(const km_gemm_shape *shape) {
    return shape->k > 0 && shape->k * km_dtype_bytes(shape->a) % 128 == 0;
}

/* ---- layout.c ---- */

/* A kernel's shared memory. The members are the constants of those names. */
typedef struct km_shared_layout {
    int staging_at, subtile_bytes, a_scales_at, b_scales_at, b_scales, q_scales_at, q_bias_at, overhangs_at,
        landed_at, relay_at, barriers_at, tile_list_at, schedule_at;
    int most_stages, listed_tiles;
    int bytes; /* in all */
} km_shared_layout;

int km_tiling_stage_bytes(const km_tiling *tiling, const km_gemm_shape *shape);

/* For the widest tile. */
km_shared_layout km_tiling_layout(const km_tiling *tiling, const km_gemm_shape *shape);

/* A run of this many columns of a tile's output never crosses the edge of a scale's block. */
int km_tiling_scale_run(const km_tiling *tiling, const km_gemm_shape *shape);

/* An epilogue subtile in the output's rows and columns, and the bytes in a swizzled row of it, or 0. */
typedef struct km_subtile {
    int rows, columns, swizzle_bytes;
} km_subtile;
km_subtile km_tiling_subtile(const km_tiling *tiling, const km_gemm_shape *shape);

/* ---- fit.c ---- */

/* Completes a choice. False if the shape's layout, the registers or shared memory rule it out. */
bool km_tiling_fit(km_tiling *tiling, const km_gemm_shape *shape, const km_arch *arch);

/* The subtiles that have neither a staging buffer nor registers to wait in; 0 until the tiling is fitted. */
int km_tiling_waiting_subtiles(const km_tiling *tiling, const km_gemm_shape *shape);

/* The share of a tile's output that is not deferred; 0 until the tiling is fitted. */
double km_tiling_undeferred_share(const km_tiling *tiling, const km_gemm_shape *shape);

/* Registers per thread once producers have handed theirs over; both are 0 where there is no need to. */
typedef struct km_registers {
    int producer, consumer;
} km_registers;
km_registers km_tiling_registers(const km_tiling *tiling, const km_gemm_shape *shape);

/* ---- cost.c ---- */

/* How a dense launch's tiles fall on the SMs. `down` and `across` count clusters, and `blocks` all their
 * blocks. */
typedef struct km_spread {
    int64_t down, across, blocks;
    bool across_first; /* the order in which tiles are assigned to blocks */
    bool starts_late;  /* it is no dependent launch, so that its blocks find the GPU idle */
} km_spread;

km_spread km_tiling_spread(const km_tiling *tiling, const km_gemm_shape *shape, int sms);

/* A dense product's time by the model, in microseconds. For a tiling that is not yet fitted, it is a lower
 * bound. */
double km_tiling_cost(const km_cost_model *model, const km_tiling *tiling, const km_gemm_shape *shape,
                      const km_arch *arch);

/* ---- menu.c ---- */

enum { KM_MAX_TILINGS = 2048 };

/* Every tiling that a dense problem may use, not yet fitted. Returns how many. */
int km_tiling_candidates(const km_gemm_shape *shape, const km_arch *arch, km_tiling tilings[KM_MAX_TILINGS]);
km_tiling km_tiling_choose(const km_gemm_shape *shape, const km_arch *arch);

/* ---- grouped.c ---- */

km_tiling km_tiling_choose_grouped(const km_gemm_shape *shape, const km_arch *arch);

/* ---- packed.c ---- */

km_tiling km_tiling_choose_packed(const km_gemm_shape *shape, const km_arch *arch);

/* ---- recipe.c ---- */

/* A recipe's state. */
typedef struct km_hopper_state {
    km_gemm_packer pack;
    km_tiling tiling;
    km_gemm_shape shape;
} km_hopper_state;

void km_tiling_recipe(const km_tiling *tiling, const km_gemm_shape *shape, const km_arch *arch,
                      km_recipe *recipe);

/* ---- launch.c ---- */

void km_hopper_pack(const km_recipe *recipe, int sms, km_call *call);

/* ---- tensor_maps.c ---- */

/* Sets the call's tensor maps, once the rest of its params are. */
void km_hopper_tensor_maps(const km_tiling *tiling, const km_gemm_shape *shape, km_call *call);
