/* A model of how long a tiling takes on Hopper.
 *
 * Five resources work side by side, and the time is a soft maximum of what each needs, plus what cannot
 * overlap: the launch and each tile's epilogue. The constants are a least-squares fit to bench/sweep.c. Only
 * the four operations and square roots appear, so that every host ranks tilings alike. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm_hopper.h"

#include <math.h>

/* Rates are per microsecond, and times in microseconds. */
static const double clock_cycles = 1750;
static const double power_cycles = 2260;  /* tensor-core cycles per SM that the power limit is worth */
static const double ingest_bytes = 154e3; /* into one SM */
static const double l2_bytes = 5e6;
static const double dram_bytes = 3.6e6; /* between an H100 and an H200 */
static const double launch_time = 1.16, cluster_time = 0.1;
static const double tile_time = 0.136, time_per_output = 5.4e-5;

/* Blocks that ask for the same line at about the same time share a trip to L2, so that however many there
 * are, they make only about this many. */
static const double most_trips = 5.2;

static double trips_per_reader(double readers) {
    return most_trips / (readers + most_trips - 1);
}

/* One SM's cycles for 32 bytes of K. A narrow wgmma waits on shared memory, where it reads all 64 rows of P.
 */
static double cycles_per_step(const km_tiling *tiling, const km_gemm_shape *shape) {
    const double q = tiling->q;
    const double cycles = (double)km_ceil_div(tiling->p, 64) * fmax(q / 2, 17 + q / 4);
    if (!km_dtype_is_fp8(shape->a))
        return cycles;
    /* A warpgroup issues nothing while it adds a run into FP32. */
    const double run = shape->k && shape->k < KM_FP8_LONG_K ? 2 : 4;
    const bool scales_per_column = tiling->swap && shape->scaling == KM_SCALING_BLOCK;
    const double adding = (50 + (scales_per_column ? 1.5 : 1) * q) / run;
    return fmax(cycles, (tiling->p > 192 ? 2 : 1) * (q / 2 + adding));
}

static double fourth_power(double x) {
    return x * x * x * x;
}

double km_tiling_cost(const km_tiling *tiling, const km_gemm_shape *shape, const km_arch *arch) {
    const int tile_m = km_tile_m(tiling);
    const int tile_n = km_tile_n(tiling);
    const int cluster = tiling->cluster_m * tiling->cluster_n;
    const int down = ((int)shape->m - 1) / (tile_m * tiling->cluster_m) + 1;
    const int across = ((int)shape->n - 1) / (tile_n * tiling->cluster_n) + 1;
    const double tiles = (double)shape->batch * down * across * cluster;
    const double waves = ceil(tiles / arch->sms);
    const double k_bytes = (double)(shape->k ? shape->k : 1024) * km_dtype_bytes(shape->a);
    const double a_rows = (double)km_min(tile_m, shape->m);

    /* A wave's clusters cover a patch of the output, as gemm/schedule.cuh deals them out. */
    const double b_readers = fmin(down, (double)KM_GEMM_GROUP_ROWS / (tile_m * tiling->cluster_m));
    const double a_readers = fmin(across, fmax(arch->sms / (cluster * b_readers), 1));
    const double l2_rows = a_rows / tiling->cluster_n * trips_per_reader(a_readers) +
                           (double)tile_n / tiling->cluster_m * trips_per_reader(b_readers);

    /* Loads go on during every epilogue but the last. */
    const double epilogue = tile_time + time_per_output * tile_m * tile_n;
    const double multiply =
        waves * k_bytes / 32 * cycles_per_step(tiling, shape) / clock_cycles + (waves - 1) * epilogue;
    const double power = tiles / arch->sms * k_bytes / 32 * (double)km_ceil_div(tiling->p, 64) *
                         (tiling->q / 2.0 + 4.7) / power_cycles;
    const double ingest = waves * k_bytes * (a_rows + tile_n) / ingest_bytes;
    const double l2 = tiles * k_bytes * l2_rows / l2_bytes;
    const double dram = (double)(shape->batch * shape->n) *
                        (k_bytes + (double)shape->m * km_dtype_bytes(shape->out)) / dram_bytes;
    const double overlapped = sqrt(sqrt(fourth_power(multiply) + fourth_power(power) + fourth_power(ingest) +
                                        fourth_power(l2) + fourth_power(dram)));
    return launch_time + (cluster > 1 ? cluster_time : 0) + overlapped + epilogue;
}
