/* Tilings of the Hopper GEMM. templates/gemm/hopper/layout.cuh explains P, Q, pieces and slabs. */
#pragma once

#include "ops/gemm/gemm.h"

enum { KM_LEAST_FLEXIBLE_Q = 72 };

typedef struct km_tiling {
    /* The choice. */
    int swap; /* P is b and Q is a */
    int p, q; /* the tile */
    int cluster_m, cluster_n;
    int most_q; /* nonzero if the kernel takes q at run time, from KM_LEAST_FLEXIBLE_Q up to this */

    /* What km_tiling_fit works out, unless it is given. */
    int groups; /* warpgroups that multiply */
    int pieces; /* per stage */
    int stages;
    int slab_q;   /* -1 to store from registers */
    int slots;    /* slabs that each group holds in shared memory */
    int held;     /* further slabs that wait in registers; -1 for none */
    int partials; /* FP8 runs in flight */
    int prefetch; /* stages of b; -1 for none */
} km_tiling;

static inline int km_tile_m(const km_tiling *tiling) {
    return tiling->swap ? tiling->q : tiling->p;
}

static inline int km_tile_n(const km_tiling *tiling) {
    return tiling->swap ? tiling->p : tiling->q;
}

/* A flexible tiling's kernel is laid out for its widest tile. */
static inline km_tiling km_tiling_widest(const km_tiling *tiling) {
    km_tiling widest = *tiling;
    widest.q = tiling->most_q ? tiling->most_q : tiling->q;
    return widest;
}

/* Gathering waits on memory far more than it computes, so two blocks share an SM. */
static inline int km_blocks_per_sm(bool unaligned) {
    return unaligned ? 2 : 1;
}

/* How a launch's tiles fall on the SMs. `down` and `across` count clusters, and `blocks` all their blocks. */
typedef struct km_spread {
    int64_t down, across, blocks;
    bool across_first; /* the order in which tiles are dealt out */
    bool holds_sms;    /* the next kernel starts only when this one has finished */
} km_spread;

/* gemm_hopper_tiling.c */

/* Completes a choice. False if the shape's layout, the registers or shared memory rule it out. */
bool km_tiling_fit(km_tiling *tiling, const km_gemm_shape *shape, const km_arch *arch);
int km_tiling_mmas(const km_tiling *tiling);
int km_tiling_shared_bytes(const km_tiling *tiling, const km_gemm_shape *shape);

/* A run of this many columns of a tile never crosses the edge of a scale's block. */
int km_tiling_scale_run(const km_tiling *tiling);

/* The slabs that have neither a slot nor registers to wait in; 0 until the tiling is fitted. */
int km_tiling_waiting_slabs(const km_tiling *tiling);

/* Registers per thread once loaders have handed theirs over; both are 0 where there is no need to. */
typedef struct km_registers {
    int loader, group;
} km_registers;
km_registers km_tiling_registers(const km_tiling *tiling, const km_gemm_shape *shape);

/* gemm_hopper_cost.c */

/* The model's time, in microseconds. For a tiling that is not yet fitted, it is a lower bound. */
double km_tiling_cost(const km_tiling *tiling, const km_gemm_shape *shape, const km_arch *arch);

/* gemm_hopper_menu.c */

enum { KM_MAX_TILINGS = 2048 };

/* Every fitted tiling that a layer may use, whatever its M. Returns how many. */
int km_tiling_candidates(const km_gemm_shape *shape, const km_arch *arch, km_tiling tilings[KM_MAX_TILINGS]);
km_tiling km_tiling_choose(const km_gemm_shape *shape, const km_arch *arch);

/* gemm_hopper.c */
km_spread km_tiling_spread(const km_tiling *tiling, const km_gemm_shape *shape, int sms);
void km_tiling_recipe(const km_tiling *tiling, const km_gemm_shape *shape, km_recipe *recipe);
