/* Times every candidate tiling of the Hopper GEMM beside cuBLAS, and confirms that their bits agree.
 *
 *     bench_sweep compile|time [shared] < cases > times.csv
 *
 * Each line of input is `case DTYPE BATCH M N K LIMIT`, where DTYPE is bf16, fp8 or block. It stands for the
 * LIMIT candidates that the model likes best. Lines of `try` and km_tiling's fields in order add others, with
 * 0 for a field's default. `compile` fills the cache on all cores, without a GPU. With `shared`, N is not
 * compiled in, nor in BF16 is K, so that layers share kernels and a wide sweep compiles far fewer. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm/hopper/tiling.h"
#include "runtime/runtime.h"
#include "support/cublas.h"
#include "support/timing.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_TRIALS = 1 << 16, MAX_CASES = 1024, TILING_FIELDS = sizeof(km_tiling) / sizeof(int) };

typedef struct sweep_case {
    char dtype[8];
    km_gemm_shape shape; /* with the exact M */
    int first, count;    /* of its trials */
    kmint_gemm_args args;
    bench_cublas *cublas;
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
    shape.open = shared && shape.scaling == KM_SCALING_NONE;
    shape.n = shared ? 0 : shape.n;
    km_recipe recipe = {0};
    km_tiling_recipe(&t->tiling, &shape, &recipe);
    return recipe;
}

static void add_trial(sweep_case *c, km_tiling tiling) {
    if (trial_count < MAX_TRIALS && km_tiling_fit(&tiling, &c->shape, arch)) {
        trials[trial_count++] = (trial){c, tiling, NULL};
        c->count++;
    }
}

static int by_cost(const void *x, const void *y, void *shape) {
    const double difference =
        km_tiling_cost(&km_fitted_model, x, shape, arch) - km_tiling_cost(&km_fitted_model, y, shape, arch);
    return (difference > 0) - (difference < 0);
}

static int next_number(void) {
    const char *word = strtok(NULL, " \n");
    return word ? (int)strtol(word, NULL, 10) : 0;
}

/* Its first trial is the library's own choice. */
static void read_case(sweep_case *c) {
    snprintf(c->dtype, sizeof c->dtype, "%s", strtok(NULL, " "));
    km_gemm_shape *shape = &c->shape;
    *shape = (km_gemm_shape){
        .a = KMINT_BF16, .b = KMINT_BF16, .out = KMINT_BF16, .a_k_major = true, .b_k_major = true};
    if (strcmp(c->dtype, "bf16") != 0) {
        shape->a = shape->b = KMINT_E4M3;
        shape->scaling = strcmp(c->dtype, "block") == 0 ? KM_SCALING_BLOCK : KM_SCALING_OUTER;
    }
    shape->batch = next_number();
    shape->m = next_number();
    shape->n = next_number();
    shape->k = next_number();
    c->first = trial_count;
    const km_problem problem = km_gemm_problem(shape);
    const km_gemm_shape bucket = km_gemm_shape_of(&problem);
    add_trial(c, km_tiling_choose(&bucket, arch));

    static km_tiling candidates[KM_MAX_TILINGS];
    const int listed = km_tiling_candidates(shape, arch, candidates);
    int count = 0;
    for (int i = 0; i < listed; i++)
        if (km_tiling_fit(&candidates[i], shape, arch))
            candidates[count++] = candidates[i];
    qsort_r(candidates, (size_t)count, sizeof *candidates, by_cost, shape);
    const int limit = next_number();
    for (int i = 0; i < count && c->count <= limit; i++)
        add_trial(c, candidates[i]);
}

static void read_cases(void) {
    char line[256];
    while (fgets(line, sizeof line, stdin)) {
        const char *word = strtok(line, " \n");
        if (word && strcmp(word, "case") == 0 && case_count < MAX_CASES) {
            read_case(&cases[case_count++]);
        } else if (word && strcmp(word, "try") == 0 && case_count > 0) {
            int fields[TILING_FIELDS];
            for (int i = 0; i < TILING_FIELDS; i++)
                fields[i] = next_number();
            km_tiling tiling;
            memcpy(&tiling, fields, sizeof tiling);
            add_trial(&cases[case_count - 1], tiling);
        }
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

static size_t bytes_of(const kmint_tensor *tensor) {
    return (size_t)(tensor->shape[0] * tensor->shape[1] * tensor->shape[2] * km_dtype_bytes(tensor->dtype));
}

static kmint_gemm_args args_of_copy(const sweep_case *c, int copy) {
    kmint_gemm_args args = c->args;
    args.b.data = (char *)args.b.data + (size_t)copy * bytes_of(&args.b);
    return args;
}

static void run_trial(void *user, int copy) {
    const trial *t = user;
    const kmint_gemm_args args = args_of_copy(t->of, copy);
    km_call call;
    BENCH_KMINT(km_gemm_describe(&args, &call));
    BENCH_KMINT(km_plan_launch(t->plan, &call, bench_stream()));
}

static void run_cublas(void *user, int copy) {
    const sweep_case *c = user;
    const kmint_gemm_args args = args_of_copy(c, copy);
    bench_cublas_run(c->cublas, &args);
}

/* Returns how many copies of b there are. */
static int allocate(sweep_case *c) {
    const km_gemm_shape *s = &c->shape;
    const size_t weights = (size_t)(s->batch * s->n * s->k);
    const int copies = bench_copies(weights * (size_t)km_dtype_bytes(s->b));
    c->args = (kmint_gemm_args){
        .size = sizeof c->args,
        .a = kmint_matrices(bench_random(s->a, (size_t)(s->batch * s->m * s->k), 1), s->a, s->batch, s->m,
                            s->k),
        .b = kmint_transposed(
            kmint_matrices(bench_random(s->b, weights * (size_t)copies, 2), s->b, s->batch, s->n, s->k)),
        .out =
            kmint_matrices(bench_alloc((size_t)(s->batch * s->m * s->n) * 2), s->out, s->batch, s->m, s->n),
    };
    if (s->scaling != KM_SCALING_NONE) {
        const bool block = s->scaling == KM_SCALING_BLOCK;
        const int64_t rows = block ? s->m : 1;
        const int64_t n_blocks = block ? km_ceil_div(s->n, KM_FP8_BLOCK) : 1;
        const int64_t k_blocks = block ? km_ceil_div(s->k, KM_FP8_BLOCK) : 1;
        const void *a_scale = bench_random(KMINT_F32, (size_t)(rows * k_blocks), 3);
        const void *b_scale = bench_random(KMINT_F32, (size_t)(n_blocks * k_blocks), 4);
        c->args.a_scale = kmint_transposed(kmint_matrix(a_scale, KMINT_F32, k_blocks, rows));
        c->args.b_scale = kmint_matrix(b_scale, KMINT_F32, n_blocks, k_blocks);
    }
    c->cublas = bench_cublas_plan(&c->args, s->batch > 1);
    return copies;
}

static uint64_t digest_of(trial *t) {
    const kmint_tensor *out = &t->of->args.out;
    BENCH_CUDA(cuMemsetD8Async((CUdeviceptr)out->data, 0xff, bytes_of(out), bench_stream()));
    run_trial(t, 0);
    return bench_digest(out->data, bytes_of(out));
}

/* Returns how many trials disagree with the first. */
static int time_case(kmint_context *context, sweep_case *c) {
    const int copies = allocate(c);
    const km_problem problem = km_gemm_problem(&c->shape);
    trial *own = &trials[c->first];
    bench_contender *direct = calloc(2 * (size_t)(c->count + 1), sizeof *direct);
    bench_contender *after = direct + c->count + 1;
    for (int i = 0; i < c->count; i++) {
        const km_recipe recipe = recipe_of(&own[i]);
        BENCH_KMINT(km_plan_from_recipe(context, &problem, &recipe, &own[i].plan));
        direct[i] = after[i] = (bench_contender){run_trial, &own[i], 0};
    }
    direct[c->count] = after[c->count] = (bench_contender){run_cublas, c, 0};
    const int contenders = c->count + (c->cublas != NULL);
    bench_time(direct, contenders, (bench_method){.copies = copies, .quick = true});
    if (direct[0].microseconds < 40)
        bench_time(after, contenders, (bench_method){.copies = copies, .after_plain = true, .quick = true});

    const uint64_t wanted = digest_of(own);
    int different = 0;
    for (int i = 0; i < c->count; i++) {
        const bool same = digest_of(&own[i]) == wanted;
        different += !same;
        printf("%s,%" PRId64 ",%" PRId64 ",%" PRId64 ",%" PRId64, c->dtype, c->shape.batch, c->shape.m,
               c->shape.n, c->shape.k);
        int fields[TILING_FIELDS];
        memcpy(fields, &own[i].tiling, sizeof fields);
        for (int j = 0; j < TILING_FIELDS; j++)
            printf(",%d", fields[j]);
        printf(",%d,%d,%.2f,%.2f,%.2f,%.2f,%.2f\n", i == 0, same,
               km_tiling_cost(&km_fitted_model, &own[i].tiling, &c->shape, arch), direct[i].microseconds,
               direct[c->count].microseconds, after[i].microseconds, after[c->count].microseconds);
    }
    fflush(stdout);

    free(direct);
    if (c->cublas)
        bench_cublas_free(c->cublas);
    void *const buffers[] = {c->args.a.data, c->args.b.data, c->args.out.data, c->args.a_scale.data,
                             c->args.b_scale.data};
    for (size_t i = 0; i < KM_COUNT(buffers) && buffers[i]; i++)
        bench_free(buffers[i]);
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
    puts("dtype,batch,m,n,k,swap,p,q,cluster_m,cluster_n,most_q,groups,pieces,stages,slab_q,slots,held,"
         "partials,prefetch,chosen,same_bits,model,us,cublas_us,after_plain_us,cublas_after_plain_us");
    int different = 0;
    for (int i = 0; i < case_count; i++)
        different += time_case(context, &cases[i]);
    fprintf(stderr, "%d trials; %d gave other bits\n", trial_count, different);
    return different > 0;
}
