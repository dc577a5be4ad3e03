/* Fits a tile into a Hopper SM's registers and shared memory. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm/hopper/tiling.h"

enum { SM_REGISTERS = 65536 };

static int ceil_div(int value, int divisor) {
    return (value + divisor - 1) / divisor;
}

static int subtile_count(const km_tiling *tiling, const km_gemm_shape *shape) {
    if (tiling->subtile_q <= 0)
        return 0;
    return km_tiling_mmas(tiling) * ceil_div(km_tiling_out_q(tiling, shape), tiling->subtile_q);
}

int km_tiling_waiting_subtiles(const km_tiling *tiling, const km_gemm_shape *shape) {
    return (int)km_max(subtile_count(tiling, shape) - tiling->buffers - km_max(tiling->deferred, 0), 0);
}

double km_tiling_undeferred_share(const km_tiling *tiling, const km_gemm_shape *shape) {
    if (tiling->deferred <= 0)
        return tiling->stages > 0;
    const km_tiling widest = km_tiling_widest(tiling);
    return 1 - (double)tiling->deferred / subtile_count(&widest, shape);
}

/* ---- Registers ---- */

/* A consumer's. The constants are for addresses and the epilogue's temporaries, and keep ptxas from spilling.
 */
static int registers_needed(const km_tiling *tiling, const km_gemm_shape *shape) {
    const int sums = km_tiling_mmas(tiling) * tiling->q / 2;
    /* An output of a gate waits as its gate and its up. */
    const int deferred_bytes = shape->activation ? 4 : km_dtype_bytes(shape->out);
    const int per_subtile =
        ceil_div(tiling->subtile_q, 16) * 2 * deferred_bytes / (tiling->swap ? km_gemm_branches(shape) : 1);
    const int deferred = tiling->deferred > 0 ? tiling->deferred * per_subtile + 8 : 0;
    /* A relay holds a whole stage of expanded operands, and the other packed loop two batches of two. */
    if (km_tiling_relays(tiling))
        return sums + 16 * tiling->k_blocks / (tiling->p == 16 ? 2 : 1) + 28;
    if (shape->packing.format)
        return sums + deferred + 44 * km_tiling_mmas(tiling) + 20;
    /* A gate's temporaries are needed before its deferred subtiles are made, and fewer of them afterwards. */
    if (!km_dtype_is_fp8(shape->a) && shape->activation)
        return sums + (int)km_max(deferred + 32, 48);
    if (!km_dtype_is_fp8(shape->a))
        return sums + deferred + (shape->out == KMINT_F32 || shape->n % 8 || tiling->swap ? 48 : 40);
    const int scales = shape->scaling != KM_SCALING_BLOCK ? 0 : tiling->swap ? tiling->q / 4 + 2 : 4;
    /* With a single stage, each partial sum has variables of its own. */
    const bool single = shape->k && shape->k <= tiling->k_blocks * 128;
    return sums + (tiling->partials + single) * (tiling->q / 2 + scales) +
           (tiling->swap ? 32 + 6 * km_tiling_mmas(tiling) : 28);
}

static int registers_at_launch(const km_tiling *tiling, const km_gemm_shape *shape) {
    const int warpgroups = tiling->consumers + km_producers(shape);
    return SM_REGISTERS / (warpgroups * 128) / 8 * 8;
}

static km_registers registers_handed_over(const km_tiling *tiling, const km_gemm_shape *shape) {
    /* A gathering producer holds the index of each of its rows. */
    const int producer = tiling->consumers > 2 ? 32 : shape->gather ? 56 : 40;
    const int pool = registers_at_launch(tiling, shape) * (tiling->consumers + 1);
    return (km_registers){producer, (int)km_min((pool - producer) / tiling->consumers / 8 * 8, 240)};
}

km_registers km_tiling_registers(const km_tiling *tiling, const km_gemm_shape *shape) {
    const int at_launch = registers_at_launch(tiling, shape);
    const bool roomy =
        shape->unaligned || at_launch > 240 || registers_needed(tiling, shape) + 16 <= at_launch;
    return roomy ? (km_registers){0} : registers_handed_over(tiling, shape);
}

static bool fits_registers(const km_tiling *tiling, const km_gemm_shape *shape) {
    /* Three consumers leave a producer too few to gather more than one pass of rows. */
    if (shape->gather && km_tile_m(tiling) > 16 && tiling->consumers > 2 &&
        km_tiling_registers(tiling, shape).consumer)
        return false;
    /* ptxas wants room for one instruction's operands even before the hand-over. */
    if (registers_at_launch(tiling, shape) < tiling->q / 2 + 26)
        return false;
    const int consumer = km_tiling_registers(tiling, shape).consumer;
    return registers_needed(tiling, shape) <=
           (consumer ? consumer : km_min(registers_at_launch(tiling, shape), 248));
}

/* ---- Shared memory ---- */

/* As many stages as fit, up to `wanted`. */
static int stages_within(int budget, km_tiling tiling, const km_gemm_shape *shape, int wanted) {
    tiling.stages = (int)km_min(wanted, budget / km_tiling_stage_bytes(&tiling, shape));
    while (tiling.stages > 0 && km_tiling_layout(&tiling, shape).bytes > budget)
        tiling.stages--;
    /* In a relay, each stage of the ring belongs to one consumer. */
    return tiling.stages - (km_tiling_relays(&tiling) ? tiling.stages % tiling.consumers : 0);
}

/* Wide stages cost fewer barriers and copies, but the ring needs several, and none should be mostly tail. */
static int choose_k_blocks(const km_tiling *tiling, const km_gemm_shape *shape, int budget, int blocks_of_k) {
    const int most = tiling->most_q ? 1 : shape->a_k_major && shape->b_k_major ? 8 : 4;
    const int rows = tiling->p + tiling->q;
    const int64_t target = km_min(rows <= KM_NARROW_TILE_ROWS ? KM_NARROW_STAGE_BYTES : KM_STAGE_BYTES,
                                  budget / KM_ENOUGH_STAGES);
    int k_blocks = 1;
    while (k_blocks < most && rows * k_blocks * 256 <= target &&
           km_round_up(blocks_of_k, 2 * k_blocks) * 8 <= (int64_t)blocks_of_k * 9)
        k_blocks *= 2;
    return k_blocks;
}

/* A packed b's stage may have any count of K blocks that cuts no group, and whose scales TMA can copy.
 * Each stage costs about as much as half a K block, and so does padding past K. */
static int choose_packed_k_blocks(km_tiling tiling, const km_gemm_shape *shape, int budget, int blocks_of_k) {
    int best = 2, least = INT32_MAX;
    /* Few rows of a make a stage's own cost count for more. One that is a whole tile needs a short ring. */
    const int usual_bytes = 2 * budget / (2 * KM_ENOUGH_STAGES + (tiling.q <= 64 ? 1 : 2));
    for (tiling.k_blocks = 1; tiling.k_blocks <= 8; tiling.k_blocks++) {
        const int k = tiling.k_blocks * KM_CODE_BLOCK_K;
        const int most_bytes =
            tiling.k_blocks == blocks_of_k && tiling.q <= 16 ? budget * 3 / 10 : usual_bytes;
        const int cost = ceil_div(blocks_of_k, tiling.k_blocks) * (2 * tiling.k_blocks + 1);
        if ((k < shape->packing.group || k % km_max(shape->packing.group, 1) == 0) &&
            km_scale_bytes(shape->packing, k) % 16 == 0 &&
            (tiling.k_blocks == 1 || km_tiling_stage_bytes(&tiling, shape) <= most_bytes) && cost < least) {
            best = tiling.k_blocks;
            least = cost;
        }
    }
    return best;
}

/* Past the next two tiles, a deeper ring holds nothing of use. Groups' tiles are short and many, so theirs
 * does. */
static int useful_stages(const km_tiling *tiling, const km_gemm_shape *shape, int blocks_of_k) {
    if (!shape->k)
        return 8;
    const int most =
        km_dtype_is_fp8(shape->a) && tiling->k_blocks > 1 ? KM_MOST_WIDE_FP8_STAGES : KM_MOST_STAGES;
    return shape->grouped
               ? most
               : (int)km_min(
                     km_max(2 * ceil_div(blocks_of_k, tiling->k_blocks), 3 + km_tiling_relays(tiling)), most);
}

static bool has_whole_warps(const km_tiling *tiling) {
    return tiling->p % (tiling->p < 64 ? 16 : 64) == 0;
}

/* Stages as much of the output tile in shared memory as leaves the ring deep enough. */
static void choose_subtiles(km_tiling *tiling, const km_gemm_shape *shape, int budget, int wanted) {
    if (tiling->swap && (tiling->q <= 16 || !has_whole_warps(tiling) || km_tiling_relays(tiling) ||
                         (shape->packing.format && tiling->p < 64))) {
        tiling->subtile_q = -1;
        return;
    }
    const int out_q = km_tiling_out_q(tiling, shape);
    tiling->subtile_q = out_q;
    tiling->buffers = km_tiling_mmas(tiling);
    if (stages_within(budget, *tiling, shape, wanted) == wanted)
        return;
    tiling->buffers = 1;
    for (int pieces = 2; pieces <= 8 && stages_within(budget, *tiling, shape, wanted) < wanted; pieces++)
        if (out_q % (8 * pieces) == 0)
            tiling->subtile_q = out_q / pieces;
}

/* ---- The whole ---- */

static bool suits_layout(const km_tiling *tiling, const km_gemm_shape *shape) {
    return (shape->a_k_major || km_tile_m(tiling) % 64 == 0) &&
           (shape->b_k_major || km_tile_n(tiling) % 64 == 0) &&
           km_tile_n(tiling) % (8 * km_gemm_branches(shape)) == 0;
}

static void choose_partials(km_tiling *tiling, const km_gemm_shape *shape) {
    tiling->partials = km_dtype_is_fp8(shape->a) ? (int)km_min(tiling->k_blocks, 4) : 1;
    while (tiling->partials > 1 && (tiling->partials * tiling->q > 256 || !fits_registers(tiling, shape)))
        tiling->partials /= 2;
}

static bool can_defer(const km_gemm_shape *shape) {
    return !km_dtype_is_fp8(shape->a) && !shape->grouped;
}

/* A large tile defers all of its gate, in pieces that each take less time than a stage's wgmma. */
static bool defers_gate(const km_tiling *tiling, const km_gemm_shape *shape) {
    return shape->activation && can_defer(shape) &&
           km_tiling_mmas(tiling) * tiling->q >= KM_LEAST_DEFERRING_Q;
}

static void cut_subtiles_for_gate(km_tiling *tiling, const km_gemm_shape *shape) {
    for (int pieces = KM_MOST_GATE_SUBTILES; pieces > 1; pieces--)
        if (pieces * subtile_count(tiling, shape) <= KM_MOST_GATE_SUBTILES &&
            tiling->subtile_q % (8 * pieces) == 0 && tiling->subtile_q / pieces >= KM_LEAST_GATE_SUBTILE_Q) {
            tiling->subtile_q /= pieces;
            tiling->buffers *= pieces;
            return;
        }
}

static void choose_deferred(km_tiling *tiling, const km_gemm_shape *shape) {
    tiling->deferred =
        defers_gate(tiling, shape)
            ? (int)km_min(subtile_count(tiling, shape), KM_MOST_GATE_SUBTILES)
            : (int)km_min(km_tiling_waiting_subtiles(tiling, shape), KM_MOST_DEFERRED_SUBTILES);
    while (tiling->deferred > 0 && !fits_registers(tiling, shape))
        tiling->deferred--;
}

static bool fit_widest(km_tiling *tiling, const km_gemm_shape *shape, const km_arch *arch) {
    if (!suits_layout(tiling, shape))
        return false;
    if (!tiling->consumers)
        tiling->consumers = km_default_consumers(tiling);
    const int budget = arch->shared_bytes;
    const int blocks_of_k = shape->k ? (int)km_ceil_div(shape->k * km_dtype_bytes(shape->a), 128) : 2;
    if (!tiling->k_blocks)
        tiling->k_blocks = shape->packing.format ? choose_packed_k_blocks(*tiling, shape, budget, blocks_of_k)
                                                 : choose_k_blocks(tiling, shape, budget, blocks_of_k);
    const int useful = useful_stages(tiling, shape, blocks_of_k);
    if (!tiling->subtile_q) {
        choose_subtiles(tiling, shape, budget, (int)km_min(useful, KM_ENOUGH_STAGES));
        if (tiling->subtile_q > 0 && defers_gate(tiling, shape))
            cut_subtiles_for_gate(tiling, shape);
    }
    if (!tiling->stages)
        tiling->stages = stages_within(budget, *tiling, shape, useful);
    if (!tiling->partials)
        choose_partials(tiling, shape);
    if (!tiling->deferred && can_defer(shape))
        choose_deferred(tiling, shape);
    if (!tiling->prefetch && shape->packing.format && !shape->grouped)
        tiling->prefetch = -1; /* such a kernel prefetches without TMA */
    if (!tiling->prefetch)
        tiling->prefetch = (int)km_min(KM_PREFETCH_BYTES / (km_tile_n(tiling) * tiling->k_blocks *
                                                            (shape->packing.format ? 32 : 128)),
                                       KM_MOST_PREFETCHED_STAGES) *
                           (shape->grouped ? 2 : 1);
    return tiling->stages >= 2 && km_tiling_layout(tiling, shape).bytes <= budget &&
           (tiling->subtile_q < 0 ? tiling->swap : has_whole_warps(tiling)) && fits_registers(tiling, shape);
}

bool km_tiling_fit(km_tiling *tiling, const km_gemm_shape *shape, const km_arch *arch) {
    const int q = tiling->q;
    *tiling = km_tiling_widest(tiling);
    const bool fits = fit_widest(tiling, shape, arch);
    tiling->q = q;
    return fits;
}
