/* Fits a tile into a Hopper SM's registers and shared memory. */
#include "ops/gemm/hopper/tiling.h"
#include "base/dtype.h"
#include "base/util.h"

enum {
    SM_REGISTERS = 65536,
    BLOCK_RESERVE_BYTES = 1024, /* what the driver keeps of each block's shared memory */
    STAGE_BYTES = 32768,
    NARROW_STAGE_BYTES = 36864,
    MOST_STAGES = 24,
    MOST_WIDE_FP8_STAGES = 6,
    PREFETCH_BYTES = 65536,
    ENOUGH_STAGES = 4,
    MOST_HELD_SLABS = 3,
};

static int ceil_div(int value, int divisor) {
    return (value + divisor - 1) / divisor;
}

int km_tiling_mmas(const km_tiling *tiling) {
    return ceil_div(tiling->p, 64 * tiling->groups);
}

int km_tiling_scale_run(const km_tiling *tiling) {
    const int n = km_tile_n(tiling);
    return (int)km_min(n & -n, KM_FP8_BLOCK);
}

int km_tiling_waiting_slabs(const km_tiling *tiling) {
    if (tiling->slab_q <= 0)
        return 0;
    const int slabs = km_tiling_mmas(tiling) * ceil_div(tiling->q, tiling->slab_q);
    return (int)km_max(slabs - tiling->slots - km_max(tiling->held, 0), 0);
}

static int registers_needed(const km_tiling *tiling, const km_gemm_shape *shape) {
    const int sums = km_tiling_mmas(tiling) * tiling->q / 2;
    const int per_slab = ceil_div(tiling->slab_q, 16) * 2 * km_dtype_bytes(shape->out);
    const int held = tiling->held > 0 ? tiling->held * per_slab + 8 : 0;
    if (!km_dtype_is_fp8(shape->a))
        return sums + held + (shape->out == KMINT_F32 || shape->n % 8 || tiling->swap ? 48 : 40);
    const int factors = shape->scaling != KM_SCALING_BLOCK ? 0 : tiling->swap ? tiling->q / 4 + 2 : 4;
    /* With a single stage, each run has variables of its own. */
    const bool single = shape->k && shape->k <= tiling->pieces * 128;
    return sums + (tiling->partials + single) * (tiling->q / 2 + factors) +
           (tiling->swap ? 32 + 6 * km_tiling_mmas(tiling) : 28);
}

static int registers_at_launch(const km_tiling *tiling, const km_gemm_shape *shape) {
    const int warpgroups = tiling->groups + (shape->unaligned ? 2 : 1);
    return SM_REGISTERS / (warpgroups * 128 * km_blocks_per_sm(shape->unaligned)) / 8 * 8;
}

static km_registers registers_handed_over(const km_tiling *tiling, const km_gemm_shape *shape) {
    const int loader = tiling->groups > 2 ? 32 : 40;
    const int pool = registers_at_launch(tiling, shape) * (tiling->groups + 1);
    return (km_registers){loader, (int)km_min((pool - loader) / tiling->groups / 8 * 8, 240)};
}

km_registers km_tiling_registers(const km_tiling *tiling, const km_gemm_shape *shape) {
    const int at_launch = registers_at_launch(tiling, shape);
    const bool roomy =
        shape->unaligned || at_launch > 240 || registers_needed(tiling, shape) + 16 <= at_launch;
    return roomy ? (km_registers){0} : registers_handed_over(tiling, shape);
}

static bool fits_registers(const km_tiling *tiling, const km_gemm_shape *shape) {
    /* ptxas wants room for one instruction's operands even before the hand-over. */
    if (registers_at_launch(tiling, shape) < tiling->q / 2 + 26)
        return false;
    const int group = km_tiling_registers(tiling, shape).group;
    return registers_needed(tiling, shape) <=
           (group ? group : km_min(registers_at_launch(tiling, shape), 248));
}

static int stage_bytes(const km_tiling *tiling) {
    return (tiling->p + tiling->q) * tiling->pieces * 128;
}

/* A stage with its scales and barriers. */
static int bytes_per_stage(const km_tiling *tiling, const km_gemm_shape *shape) {
    const int runs = (int)km_round_up(km_tile_n(tiling) / km_tiling_scale_run(tiling), 2);
    const int scales =
        shape->scaling == KM_SCALING_BLOCK ? tiling->pieces * (km_tile_m(tiling) + runs) * 4 : 0;
    /* A flexible kernel may cut its ring into three times as many. */
    return stage_bytes(tiling) + scales + (tiling->most_q ? 3 : 1) * 16;
}

static int epilogue_bytes(const km_tiling *tiling, const km_gemm_shape *shape) {
    const int64_t slab = km_min(tiling->p, 64) * km_max(tiling->slab_q, 0) * km_dtype_bytes(shape->out);
    const int terms = tiling->q + (shape->scaling == KM_SCALING_OUTER ? tiling->q : 2);
    return tiling->groups * (tiling->slots * (int)km_round_up(slab, 1024) + terms * 4);
}

/* How far the instructions read past the last stage. */
static int overrun_bytes(const km_tiling *tiling) {
    const int covered = tiling->groups * km_tiling_mmas(tiling) * 64;
    return (int)km_max(covered - tiling->p - tiling->q * tiling->pieces, 0) * 128;
}

int km_tiling_shared_bytes(const km_tiling *tiling, const km_gemm_shape *shape) {
    return tiling->stages * bytes_per_stage(tiling, shape) +
           (int)km_max(epilogue_bytes(tiling, shape), overrun_bytes(tiling));
}

static int stages_within(int budget, const km_tiling *tiling, const km_gemm_shape *shape) {
    return (budget - (int)km_max(epilogue_bytes(tiling, shape), overrun_bytes(tiling))) /
           bytes_per_stage(tiling, shape);
}

/* Wide stages cost fewer barriers and copies, but the ring needs several, and none should be mostly tail. */
static int choose_pieces(const km_tiling *tiling, const km_gemm_shape *shape, int budget, int pieces_of_k) {
    const int most = shape->a_k_major && shape->b_k_major ? 8 : 4;
    const int rows = tiling->p + tiling->q;
    const int64_t target = km_min(rows <= 72 ? NARROW_STAGE_BYTES : STAGE_BYTES, budget / ENOUGH_STAGES);
    int pieces = 1;
    while (pieces < most && rows * pieces * 256 <= target &&
           km_round_up(pieces_of_k, 2 * pieces) * 8 <= (int64_t)pieces_of_k * 9)
        pieces *= 2;
    return pieces;
}

/* Holds as much of the output tile in shared memory as leaves the ring deep enough. */
static void choose_slabs(km_tiling *tiling, const km_gemm_shape *shape, int budget, int wanted_stages) {
    const bool whole_warps = tiling->p % (tiling->p < 64 ? 16 : 64) == 0;
    if (tiling->swap && (tiling->q <= 16 || !whole_warps)) {
        tiling->slab_q = -1;
        return;
    }
    tiling->slab_q = tiling->q;
    tiling->slots = km_tiling_mmas(tiling);
    if (stages_within(budget, tiling, shape) >= wanted_stages)
        return;
    tiling->slots = 1;
    for (int parts = 2; parts <= 8 && stages_within(budget, tiling, shape) < wanted_stages; parts++)
        if (tiling->q % (8 * parts) == 0)
            tiling->slab_q = tiling->q / parts;
}

static bool fits_layout(const km_tiling *tiling, const km_gemm_shape *shape) {
    if ((!shape->a_k_major && km_tile_m(tiling) % 64) || (!shape->b_k_major && km_tile_n(tiling) % 64))
        return false;
    if (tiling->slab_q < 0)
        return tiling->swap;
    return tiling->p % (tiling->p < 64 ? 16 : 64) == 0;
}

static bool fit_widest(km_tiling *tiling, const km_gemm_shape *shape, const km_arch *arch) {
    if (!tiling->groups)
        tiling->groups = tiling->p <= 64 ? 1 : tiling->p > 128 && tiling->p <= 192 ? 3 : 2;

    const int budget =
        (arch->shared_bytes + BLOCK_RESERVE_BYTES) / km_blocks_per_sm(shape->unaligned) - BLOCK_RESERVE_BYTES;
    const int pieces_of_k = shape->k ? (int)km_ceil_div(shape->k * km_dtype_bytes(shape->a), 128) : 2;
    if (!tiling->pieces)
        tiling->pieces = choose_pieces(tiling, shape, budget, pieces_of_k);

    /* Past the next two tiles, a deeper ring holds nothing of use. It also delays the first stage, which a
     * narrow FP8 tile has no time to make up for. */
    const int most = km_dtype_is_fp8(shape->a) && tiling->pieces > 1 ? MOST_WIDE_FP8_STAGES : MOST_STAGES;
    const int useful = shape->k ? (int)km_min(km_max(2 * ceil_div(pieces_of_k, tiling->pieces), 3), most) : 8;
    if (!tiling->slab_q)
        choose_slabs(tiling, shape, budget, (int)km_min(useful, ENOUGH_STAGES));
    if (!tiling->stages)
        tiling->stages = (int)km_min(stages_within(budget, tiling, shape), useful);
    if (!tiling->partials) {
        tiling->partials =
            km_dtype_is_fp8(shape->a)
                ? (int)km_min(tiling->pieces * (shape->k < KM_FP8_LONG_K(shape->scaling) ? 2 : 1), 4)
                : 1;
        while (tiling->partials > 1 && (tiling->partials * tiling->q > 256 || !fits_registers(tiling, shape)))
            tiling->partials /= 2;
    }
    if (!tiling->held && !km_dtype_is_fp8(shape->a) && tiling->slab_q > 0) {
        tiling->held = (int)km_min(km_tiling_waiting_slabs(tiling), MOST_HELD_SLABS);
        while (tiling->held > 0 && !fits_registers(tiling, shape))
            tiling->held--;
    }
    if (!tiling->prefetch)
        tiling->prefetch = (int)km_min(PREFETCH_BYTES / (km_tile_n(tiling) * tiling->pieces * 128), 4);
    return tiling->stages >= 2 && km_tiling_shared_bytes(tiling, shape) <= budget &&
           fits_layout(tiling, shape) && fits_registers(tiling, shape);
}

bool km_tiling_fit(km_tiling *tiling, const km_gemm_shape *shape, const km_arch *arch) {
    const int q = tiling->q;
    *tiling = km_tiling_widest(tiling);
    const bool fits = fit_widest(tiling, shape, arch);
    tiling->q = q;
    return fits;
}
