/* The Hopper GEMM's cost model against the sweep's measurements. Regret is the time of the tiling that the
 * model likes best, over that of the fastest that was tried. */
#include "../../bench/tuning/trial.h"
#include "support/test.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>

typedef struct regret {
    double mean, worst;
    int cases;
} regret;

/* The best so far among one case's trials. */
typedef struct contest {
    km_problem shape;
    double least_cost, its_time, least_time;
} contest;

static void count(regret *total, const contest *ended) {
    if (ended->least_time == 0)
        return;
    total->mean += log(ended->its_time / ended->least_time);
    total->worst = fmax(total->worst, ended->its_time / ended->least_time);
    total->cases++;
}

/* A `sign` of -1 turns the model upside down. */
static regret regret_on(const char *card, double sign) {
    char path[PATH_MAX], line[256];
    snprintf(path, sizeof path, KM_SOURCE_DIR "/bench/tuning/%s.csv", card);
    FILE *file = fopen(path, "r");
    cr_assert(file && fgets(line, sizeof line, file), "cannot read %s", path);
    const km_arch *arch = NULL;
    KM_ASSERT_OK(km_arch_find("sm_90a", &arch));

    regret total = {0};
    contest now = {0};
    while (fgets(line, sizeof line, file)) {
        const char *text = line;
        const km_gemm_shape shape = tuning_shape(&text);
        const km_tiling tiling = tuning_tiling(&text);
        const double time = tuning_number(&text),
                     cost = sign * km_tiling_cost(&km_fitted_model, &tiling, &shape, arch);
        km_problem exact = km_gemm_problem(&shape);
        exact.field[KM_GEMM_M] = (int32_t)shape.m;
        if (memcmp(&exact, &now.shape, sizeof exact) != 0) {
            count(&total, &now);
            now = (contest){exact, INFINITY, 0, INFINITY};
        }
        now.its_time = cost < now.least_cost ? time : now.its_time;
        now.least_cost = fmin(now.least_cost, cost);
        now.least_time = fmin(now.least_time, time);
    }
    fclose(file);
    count(&total, &now);
    total.mean = exp(total.mean / total.cases);
    return total;
}

static void expect_small_regret(const char *card) {
    const double most_mean = 1.03, most_worst = 1.25;
    const regret found = regret_on(card, 1);
    cr_expect_geq(found.cases, 140);
    cr_expect_lt(found.mean, most_mean, "the mean regret is %.4f", found.mean);
    cr_expect_lt(found.worst, most_worst, "the worst regret is %.3f", found.worst);
    cr_expect_gt(regret_on(card, -1).mean, most_worst,
                 "these trials cannot tell a good model from a bad one");
}

Test(gemm_regret, on_an_h100) {
    expect_small_regret("h100");
}

Test(gemm_regret, on_an_h200) {
    expect_small_regret("h200");
}
