/* A model of how long a dense product takes on Hopper with a given tiling. tuning.h explains its constants.
 *
 * Five resources work side by side, and the time is a soft maximum of what each needs, plus what cannot
 * overlap: the launch and the last epilogue. Only the four operations and square roots appear, so that every
 * host ranks tilings alike. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm/hopper/tiling.h"

#include <math.h>

#define VALUE(name, value) .name = (value),
const km_cost_model km_fitted_model = {KM_COST_CONSTANTS(VALUE)};

/* Neighbouring SMs that ask L2 for the same line at about the same time share the trip, and a single wave of
 * small tiles depends on that. On an idle GPU, blocks land in order, and then share most if the shorter side
 * is assigned first. Blocks that start early land wherever an SM comes free, which may also crowd one part of
 * the GPU; in a long kernel, that costs more than the early start gains. */
km_spread km_tiling_spread(const km_tiling *tiling, const km_gemm_shape *shape, int sms) {
    km_spread spread = {.down = ((int)shape->m - 1) / (km_tile_m(tiling) * tiling->cluster) + 1,
                        .across = ((int)shape->n - 1) / km_tile_n(tiling) + 1};
    spread.blocks = shape->batch * spread.down * spread.across * tiling->cluster;
    if (tiling->cluster > 1 || spread.blocks > sms || shape->packing.format)
        return spread;
    const int64_t block_bytes =
        (km_min(km_tile_m(tiling), shape->m) + km_tile_n(tiling)) * shape->k * km_dtype_bytes(shape->a);
    spread.across_first = 2 * spread.down > 3 * spread.across;
    spread.starts_late = block_bytes >= KM_LONG_BLOCK_BYTES && 2 * spread.blocks > sms &&
                         (spread.down > 1 || 7 * spread.blocks < 6 * (int64_t)sms);
    return spread;
}

static double fourth_power(double x) {
    return x * x * x * x;
}

/* How many times `readers` blocks ask L2 for a line, over their number. Neighbouring SMs share trips, so
 * there are only about `most` however many read. */
static double trips_per_reader(double readers, double most) {
    return most / (readers + most - 1);
}

/* One SM's cycles for 32 bytes of K. A narrow wgmma waits on shared memory, where it reads all 64 rows of P.
 */
static double cycles_per_step(const km_cost_model *model, const km_tiling *tiling,
                              const km_gemm_shape *shape) {
    const double wgmma = fmax(tiling->q / 2.0, model->narrow_cycles + tiling->q / 4.0);
    const double count = (double)km_ceil_div(tiling->p, 64);
    if (!km_dtype_is_fp8(shape->a))
        return count * wgmma;

    /* Adding a partial sum into FP32 holds up its own warpgroup, and slows the others' wgmma. */
    const int run = km_tiling_scale_run(tiling, shape);
    const double scales_per_row = shape->scaling != KM_SCALING_BLOCK ? 0
                                  : !tiling->swap                    ? 2.0 / run
                                  : run >= 16 && !shape->activation  ? 0.25
                                                                     : 0.5;
    const double steps = 4; /* to a partial sum */
    const double adding = tiling->q * (model->add_cycles + model->scale_cycles * scales_per_row) / steps;
    const double latency = tiling->partials ? model->partial_latency / steps / tiling->partials : 0;
    const double shared = count * (wgmma + model->add_drag * adding);
    const double serial =
        (km_tiling_mmas(tiling) > 1 ? model->two_mma_factor : 1) * (wgmma + adding + latency);
    return sqrt(sqrt(fourth_power(shared) + fourth_power(serial)));
}

static double epilogue_time(const km_cost_model *model, const km_tiling *tiling, const km_gemm_shape *shape,
                            double sums) {
    const bool unswizzled = tiling->subtile_q > 0 && !km_tiling_subtile(tiling, shape).swizzle_bytes;
    const int consumer_q = km_tiling_mmas(tiling) * tiling->q;
    return model->tile_time + model->time_per_q * consumer_q + (tiling->swap ? 0 : model->unswapped_time) +
           model->time_per_output * sums * (unswizzled ? model->unswizzled_factor : 1);
}

double km_tiling_cost(const km_cost_model *model, const km_tiling *tiling, const km_gemm_shape *shape,
                      const km_arch *arch) {
    const int tile_m = km_tile_m(tiling), tile_n = km_tile_n(tiling), cluster = tiling->cluster;
    const km_spread spread = km_tiling_spread(tiling, shape, arch->sms);
    const double down = (double)spread.down, across = (double)spread.across, tiles = (double)spread.blocks;
    const double waves = ceil(tiles / arch->sms);
    const double k_bytes = (double)(shape->k ? shape->k : 1024) * km_dtype_bytes(shape->a);
    const double a_rows = (double)km_min(tile_m, shape->m);

    /* A wave's clusters cover a patch of the output, as the dense schedule assigns them. A multicast shares
     * its trip to L2 with its own cluster alone. */
    const double b_readers = fmin(down, (double)KM_GEMM_BAND_ROWS / (tile_m * cluster));
    const double a_readers = fmin(across, fmax(arch->sms / (cluster * b_readers), 1));
    const double l2_rows =
        a_rows * trips_per_reader(a_readers, model->most_trips_of_a) +
        tile_n * (cluster > 1 ? 1.0 / cluster : trips_per_reader(b_readers, model->most_trips_of_b));
    /* Two grids of up to half the SMs run side by side. A larger one that starts early takes whichever SMs
     * come free first, and so loads some paths to L2 more than others. */
    const bool large_grid = 2 * tiles > arch->sms;
    const double crowding = large_grid && waves == 1 && !spread.starts_late
                                ? 1 + model->crowding_weight * (arch->sms / tiles - 1)
                                : 1;

    /* Loads go on during every epilogue but the last. */
    const double epilogue = epilogue_time(model, tiling, shape, a_rows * tile_n);
    const double step = fmax(cycles_per_step(model, tiling, shape),
                             tiling->k_blocks ? model->stage_cycles / 4 / tiling->k_blocks : 0) +
                        (tiling->most_q ? model->flexible_cycles / 4 : 0);
    const double gate =
        shape->activation ? model->gate_time * a_rows * tile_n / 2 * km_tiling_undeferred_share(tiling, shape)
                          : 0;
    const double multiply =
        waves * k_bytes / 32 * step / model->clock_cycles +
        (waves - 1) *
            (epilogue + gate + model->subtile_wait_time * km_tiling_waiting_subtiles(tiling, shape));
    const double power = tiles / arch->sms * k_bytes / 32 * (double)km_ceil_div(tiling->p, 64) *
                         (tiling->q / 2.0 + model->wgmma_overhead) / model->power_cycles;
    const double past_edge = waves == 1 ? across * tile_n - (double)shape->n : 0;
    const double ingest =
        waves * k_bytes * (a_rows + tile_n + model->edge_weight * past_edge) / model->ingest_bytes;
    const double l2 = tiles * k_bytes * l2_rows * crowding / model->l2_bytes;
    const double out_bytes = (double)shape->m * km_dtype_bytes(shape->out) / km_gemm_branches(shape);
    const double idle = fmax(1 - tiles / arch->sms, 0);
    const double short_reads =
        shape->activation && tiling->k_blocks ? model->short_read_weight / tiling->k_blocks : 0;
    const double dram = (double)(shape->batch * shape->n) * (k_bytes + out_bytes) / model->dram_bytes *
                        (1 + model->idle_weight * idle + short_reads) * (down > 1 ? KM_SHARED_B_FACTOR : 1);
    const double overlapped = sqrt(sqrt(fourth_power(multiply) + fourth_power(power) + fourth_power(ingest) +
                                        fourth_power(l2) + fourth_power(dram)));
    const bool thin = tiling->p < 64 && large_grid && shape->m > 64 && shape->n <= 2 * shape->m;
    const bool drifts = cluster == 1 && down > 1 && waves > KM_MANY_WAVES;
    const double risk = thin ? KM_THIN_TILE_FACTOR : drifts ? KM_UNCLUSTERED_FACTOR : 1;
    return model->launch_time + (cluster > 1 ? model->cluster_time : 0) +
           (large_grid ? model->large_grid_time : 0) + overlapped * risk + epilogue;
}
