/* Times tilings of the Hopper GEMM, and confirms that their bits agree.
 *
 *     bench_sweep compile|time [shared] < cases.txt > times.csv
 *
 * A line `case KIND BATCH M N K LIMIT` stands for the library's own choice and, for a dense product, LIMIT
 * more of the candidates; trial.h lists the kinds. Lines of `try` and km_tiling's fields in order add others,
 * with 0 for a field's default. `compile` fills the cache on all cores, without a GPU. With `shared`, N is
 * not compiled in, nor in BF16 is K, so that layers share kernels and a wide sweep compiles far fewer. */
#include "base/util.h"
#include "operands.h"
#include "runtime/runtime.h"
#include "support/timing.h"
#include "trial.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_TRIALS = 1 << 16, MAX_CASES = 1024 };

typedef struct sweep_case {
    char kind[32];
    km_gemm_shape shape; /* with the exact M */
    int first, count;    /* of its trials */
    sweep_operands operands;
} sweep_case;

typedef struct trial {
    sweep_case *of;
    km_tiling tiling;
    const km_plan *plan;
} trial;

static sweep_case cases[MAX_CASES];
static trial trials[MAX_TRIALS];
static int case_count, trial_count;
static const km_arch *arch;
static bool shared;

static km_recipe recipe_of(const trial *t) {
    km_gemm_shape shape = t->of->shape;
    if (shared && !shape.grouped) {
        shape.open = shape.scaling == KM_SCALING_NONE;
        shape.n = 0;
    }
    km_recipe recipe = {0};
    km_tiling_recipe(&t->tiling, &shape, arch, &recipe);
    if (!shape.grouped) /* which turns on the true sizes */
        recipe.block.dependent_launch = !km_tiling_spread(&t->tiling, &t->of->shape, arch->sms).starts_late;
    return recipe;
}

static void add_trial(sweep_case *c, km_tiling tiling) {
    if (trial_count == MAX_TRIALS || !km_tiling_fit(&tiling, &c->shape, arch))
        return;
    for (int i = c->first; i < trial_count; i++)
        if (memcmp(&trials[i].tiling, &tiling, sizeof tiling) == 0)
            return;
    trials[trial_count++] = (trial){c, tiling, NULL};
    c->count++;
}

static int by_cost(const void *x, const void *y, void *shape) {
    const double difference =
        km_tiling_cost(&km_fitted_model, x, shape, arch) - km_tiling_cost(&km_fitted_model, y, shape, arch);
    return (difference > 0) - (difference < 0);
}

/* Two thirds are those that the model likes best. The rest are spread over the better half of the others, so
 * that a fit can learn where the model is wrong. */
static void add_candidates(sweep_case *c, int limit) {
    static km_tiling candidates[KM_MAX_TILINGS];
    const int listed = km_tiling_candidates(&c->shape, arch, candidates), best = limit * 2 / 3;
    int count = 0;
    for (int i = 0; i < listed; i++)
        if (km_tiling_fit(&candidates[i], &c->shape, arch))
            candidates[count++] = candidates[i];
    qsort_r(candidates, (size_t)count, sizeof *candidates, by_cost, &c->shape);
    const int stride = (int)km_max((count - best) / 2 / (limit - best), 1);
    for (int i = 0; i < count && c->count <= limit; i += i < best ? 1 : stride)
        add_trial(c, candidates[i]);
}

/* Its first trial is the library's own choice. */
static void read_case(sweep_case *c, const char *text) {
    snprintf(c->kind, sizeof c->kind, "%.*s", (int)strcspn(text, " "), text);
    c->shape = tuning_shape(&text);
    c->first = trial_count;
    const km_problem problem = km_gemm_problem(&c->shape);
    const km_gemm_shape bucket = km_gemm_shape_of(&problem);
    add_trial(c, km_tiling_choose(&bucket, arch));
    const int limit = (int)tuning_number(&text);
    if (limit > 0 && !c->shape.grouped)
        add_candidates(c, limit);
}

static void read_cases(void) {
    char line[256];
    while (fgets(line, sizeof line, stdin)) {
        const char *rest = line + strcspn(line, " ");
        if (strncmp(line, "case ", 5) == 0 && case_count < MAX_CASES)
            read_case(&cases[case_count++], rest + 1);
        else if (strncmp(line, "try ", 4) == 0 && case_count > 0)
            add_trial(&cases[case_count - 1], tuning_tiling(&rest));
    }
}

static void *compile_trials(void *jit) {
    static atomic_int next;
    for (int i = next++; i < trial_count; i = next++) {
        /* A prime stride keeps threads off each other's keys. */
        const km_recipe recipe = recipe_of(&trials[(int64_t)i * 65537 % trial_count]);
        km_unit unit;
        km_buffer code = {0};
        km_origin origin = KM_FROM_CACHE;
        BENCH_KMINT(km_unit_from_recipe(&recipe, arch, &unit));
        const km_request request = {
            .unit = &unit, .key = km_unit_key(&unit), .problem = "{}", .must_store = true};
        BENCH_KMINT(km_jit_fetch(jit, &request, &code, &origin));
        km_buffer_free(&code);
        km_unit_free(&unit);
    }
    return NULL;
}

static void compile_all(void) {
    km_jit *jit = NULL;
    BENCH_KMINT(km_jit_open(NULL, &jit));
    pthread_t threads[64];
    const int64_t count = km_min(sysconf(_SC_NPROCESSORS_ONLN), KM_COUNT(threads));
    for (int i = 0; i < count; i++)
        pthread_create(&threads[i], NULL, compile_trials, jit);
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    kmint_stats stats = {.size = sizeof stats};
    km_jit_stats(jit, &stats);
    fprintf(stderr, "%d trials; compiled %" PRIu64 " kernels in %.0f core-seconds\n", trial_count,
            stats.compiled, stats.compile_seconds);
    km_jit_close(jit);
}

static void run_trial(void *user, int copy) {
    const trial *t = user;
    km_call call;
    sweep_describe(&t->of->operands, copy, &call);
    BENCH_KMINT(km_plan_launch(t->plan, &call, bench_stream()));
}

static uint64_t digest_of(trial *t) {
    const kmint_tensor *out = &t->of->operands.args.out;
    BENCH_CUDA(cuMemsetD8Async((CUdeviceptr)out->data, 0xff, sweep_bytes(out), bench_stream()));
    run_trial(t, 0);
    return bench_digest(out->data, sweep_bytes(out));
}

/* Returns how many trials disagree with the first. */
static int time_case(kmint_context *context, sweep_case *c) {
    c->operands = sweep_allocate(&c->shape);
    km_call call;
    sweep_describe(&c->operands, 0, &call);
    trial *own = &trials[c->first];
    bench_contender *contenders = calloc((size_t)c->count, sizeof *contenders);
    for (int i = 0; i < c->count; i++) {
        const km_recipe recipe = recipe_of(&own[i]);
        BENCH_KMINT(km_plan_from_recipe(context, &call.problem, &recipe, &own[i].plan));
        contenders[i] = (bench_contender){run_trial, &own[i], 0};
    }
    /* A routing that touches more weights than L2 holds needs no other to follow it. */
    const int copies = c->shape.grouped && c->shape.m >= c->shape.batch / 2 ? 1 : c->operands.copies;
    bench_time(contenders, c->count, (bench_method){.copies = copies, .after_plain = true, .quick = true});

    const uint64_t wanted = digest_of(own);
    int different = 0;
    for (int i = 0; i < c->count; i++) {
        const bool same = digest_of(&own[i]) == wanted;
        different += !same;
        printf("%s,%" PRId64 ",%" PRId64 ",%" PRId64 ",%" PRId64, c->kind, c->shape.batch, c->shape.m,
               c->shape.n, c->shape.k);
        int fields[TUNING_TILING_FIELDS];
        memcpy(fields, &own[i].tiling, sizeof fields);
        for (int j = 0; j < TUNING_TILING_FIELDS; j++)
            printf(",%d", fields[j]);
        printf(",%.2f,%d\n", contenders[i].microseconds, same);
    }
    fflush(stdout);
    free(contenders);
    sweep_free(&c->operands);
    return different;
}

int main(int argc, char **argv) {
    const bool compile = argc > 1 && strcmp(argv[1], "compile") == 0;
    shared = argc > 2 && strcmp(argv[2], "shared") == 0;
    if (argc != 2 + shared || (!compile && strcmp(argv[1], "time") != 0)) {
        fputs("usage: bench_sweep compile|time [shared] < cases > times.csv\n", stderr);
        return 2;
    }
    BENCH_KMINT(km_arch_find("sm_90a", &arch));
    read_cases();
    if (compile) {
        compile_all();
        return 0;
    }
    kmint_context *context = bench_start();
    puts(TUNING_SHAPE_COLUMNS "," TUNING_TILING_COLUMNS ",microseconds,same_bits");
    int different = 0;
    for (int i = 0; i < case_count; i++)
        different += time_case(context, &cases[i]);
    fprintf(stderr, "%d trials; %d gave other bits\n", trial_count, different);
    return different > 0;
}
