/* A model of how long a tiling takes on Hopper.
 *
 * Five resources work side by side, and the time is a soft maximum of what each needs, plus what cannot
 * overlap: the launch and the last epilogue. The constants are fitted to the mean of bench/tuning/sweep.c's
 * two times on an H200, with those of clusters and strays set high, as such launches vary most. Only the four
 * operations and square roots appear, so that every host ranks tilings alike. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm/hopper/tiling.h"

#include <math.h>

/* Rates are per microsecond, and times in microseconds. */
static const double clock_cycles = 1710;
static const double power_cycles = 2150;  /* tensor-core cycles per SM that the power limit is worth */
static const double ingest_bytes = 164e3; /* into one SM */
static const double l2_bytes = 8.74e6, dram_bytes = 4.13e6;
static const double launch_time = 2.07, cluster_time = 0.55, large_grid_time = 0.112;
static const double tile_time = 0.291, time_per_output = 4.96e-5, slab_wait_time = 0.293;
static const double most_trips_of_a = 3.19, most_trips_of_b = 5.01;
static const double plain_slab_factor = 1.32, stray_factor = 1.25, crowding_weight = 0.863;

/* In cycles. */
static const double narrow_cycles = 16.5, wgmma_overhead = 6.06;
static const double stage_cycles = 186; /* the least that a stage's copies and barriers take */
static const double add_cycles = 0.92, factor_cycles = 3.61, add_drag = 0.336, run_latency = 73.2;

static double fourth_power(double x) {
    return x * x * x * x;
}

/* How many times `readers` blocks ask L2 for a line, over their number. Neighbours share trips, so there are
 * only about `most` however many read. A multicast shares with its cluster alone. */
static double trips_per_reader(double readers, double most, int cluster) {
    return cluster > 1 ? 1.0 / cluster : most / (readers + most - 1);
}

/* One SM's cycles for 32 bytes of K. A narrow wgmma waits on shared memory, where it reads all 64 rows of P.
 */
static double cycles_per_step(const km_tiling *tiling, const km_gemm_shape *shape) {
    const double wgmma = fmax(tiling->q / 2.0, narrow_cycles + tiling->q / 4.0);
    const double count = (double)km_ceil_div(tiling->p, 64);
    if (!km_dtype_is_fp8(shape->a))
        return count * wgmma;

    /* Adding a run into FP32 holds up its own warpgroup, and slows the others' wgmma. */
    const int scale_run = km_tiling_scale_run(tiling);
    const double factors = shape->scaling != KM_SCALING_BLOCK ? 0
                           : tiling->swap                     ? (scale_run >= 16 ? 0.25 : 0.5)
                                                              : 2.0 / scale_run;
    const double steps = shape->k && shape->k < KM_FP8_LONG_K(shape->scaling) ? 2 : 4;
    const double adding = tiling->q * (add_cycles + factor_cycles * factors) / steps;
    const double latency = tiling->partials ? run_latency / steps / tiling->partials : 0;
    return sqrt(sqrt(fourth_power(count * (wgmma + add_drag * adding)) +
                     fourth_power((tiling->p > 192 ? 2.15 : 1) * (wgmma + adding + latency))));
}

/* Rows of a slab that are not whole swizzled lines are slower to write. */
static double epilogue_time(const km_tiling *tiling, double outputs) {
    const bool plain = tiling->slab_q > 0 && (tiling->swap ? tiling->p : tiling->slab_q) % 64;
    return tile_time + time_per_output * outputs * (plain ? plain_slab_factor : 1);
}

double km_tiling_cost(const km_tiling *tiling, const km_gemm_shape *shape, const km_arch *arch) {
    const int tile_m = km_tile_m(tiling);
    const int tile_n = km_tile_n(tiling);
    const int cluster = tiling->cluster_m * tiling->cluster_n;
    const km_spread spread = km_tiling_spread(tiling, shape, arch->sms);
    const double down = (double)spread.down, across = (double)spread.across, tiles = (double)spread.blocks;
    const double waves = ceil(tiles / arch->sms);
    const double k_bytes = (double)(shape->k ? shape->k : 1024) * km_dtype_bytes(shape->a);
    const double a_rows = (double)km_min(tile_m, shape->m);

    /* A wave's clusters cover a patch of the output, as gemm/schedule.cuh deals them out. */
    const double b_readers = fmin(down, (double)KM_GEMM_GROUP_ROWS / (tile_m * tiling->cluster_m));
    const double a_readers = fmin(across, fmax(arch->sms / (cluster * b_readers), 1));
    const double l2_rows = a_rows * trips_per_reader(a_readers, most_trips_of_a, tiling->cluster_n) +
                           tile_n * trips_per_reader(b_readers, most_trips_of_b, tiling->cluster_m);
    /* Two grids of up to half the SMs run side by side. A larger one that starts early crowds some paths. */
    const bool large_grid = 2 * tiles > arch->sms;
    const double crowding =
        large_grid && waves == 1 && !spread.holds_sms ? 1 + crowding_weight * (arch->sms / tiles - 1) : 1;
    /* Where a wave is this deep, few neighbours share anything. */
    const bool strays = waves == 1 && (spread.across_first ? across : down * tiling->cluster_m) >= 8;

    /* Loads go on during every epilogue but the last. */
    const double epilogue = epilogue_time(tiling, a_rows * tile_n);
    const double step =
        fmax(cycles_per_step(tiling, shape), tiling->pieces ? stage_cycles / 4 / tiling->pieces : 0);
    const double multiply = waves * k_bytes / 32 * step / clock_cycles +
                            (waves - 1) * (epilogue + slab_wait_time * km_tiling_waiting_slabs(tiling));
    const double power = tiles / arch->sms * k_bytes / 32 * (double)km_ceil_div(tiling->p, 64) *
                         (tiling->q / 2.0 + wgmma_overhead) / power_cycles;
    const double ingest = waves * k_bytes * (a_rows + tile_n) * (strays ? stray_factor : 1) / ingest_bytes;
    const double l2 = tiles * k_bytes * l2_rows * crowding / l2_bytes;
    const double dram = (double)(shape->batch * shape->n) *
                        (k_bytes + (double)shape->m * km_dtype_bytes(shape->out)) / dram_bytes;
    const double overlapped = sqrt(sqrt(fourth_power(multiply) + fourth_power(power) + fourth_power(ingest) +
                                        fourth_power(l2) + fourth_power(dram)));
    return launch_time + (cluster > 1 ? cluster_time : 0) + (large_grid ? large_grid_time : 0) + overlapped +
           epilogue;
}
