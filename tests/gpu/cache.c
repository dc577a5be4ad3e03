/* The cache and packs under real processes on a real GPU. The test's own process stays clear of the driver
 * and the compiler, so that each child starts as a new rank would. */
#include "support/gpu.h"
#include "support/pack.h"

#include "base/error.h"
#include "base/util.h"
#include "jit/settings.h"
#include "jit/user/source.h"
#include "runtime/runtime.h"
#include "support/numbers.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { M = 48, N = 512, K = 256, FEW_ROWS = 3, RANKS = 8, MOST_KERNELS = 16 };

typedef struct operands {
    uint16_t a[M * K], b[N * K], out[M * N], few[FEW_ROWS * N];
    int64_t best[M];
} operands;

typedef struct rank {
    kmint_status status;
    char message[512];
    kmint_stats stats;
    bool loaded_nvrtc;
    operands data;
} rank;

static int call_driver(const char *name, void *first, const void *second, size_t third) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return ((km_cuda_function)dlsym(driver, name))(first, second, third);
}

static kmint_status run_ops(kmint_context *context, operands *host) {
    km_device device;
    KM_TRY(km_context_device(context, &device));
    operands *data = NULL;
    if (call_driver("cuMemAlloc_v2", &data, (const void *)sizeof *data, 0) != 0 ||
        call_driver("cuMemcpyHtoD_v2", data, host, sizeof *data) != 0)
        return km_fail(KMINT_ERROR_DRIVER, "cannot upload the operands");
    kmint_gemm_args gemm = {.size = sizeof gemm,
                            .a = kmint_matrix(data->a, KMINT_BF16, M, K),
                            .b = kmint_transposed(kmint_matrix(data->b, KMINT_BF16, N, K)),
                            .out = kmint_matrix(data->out, KMINT_BF16, M, N)};
    const kmint_select_args argmax = {
        .size = sizeof argmax, .input = gemm.out, .indices = kmint_vector(data->best, KMINT_I64, M)};
    KM_TRY(kmint_gemm(context, &gemm, NULL));
    KM_TRY(kmint_argmax(context, &argmax, NULL));
    gemm.a.shape[0] = FEW_ROWS;
    gemm.out = kmint_matrix(data->few, KMINT_BF16, FEW_ROWS, N);
    KM_TRY(kmint_gemm(context, &gemm, NULL));
    return call_driver("cuMemcpyDtoH_v2", host, data, sizeof *data) == 0
               ? KMINT_OK
               : km_fail(KMINT_ERROR_DRIVER, "a kernel failed");
}

static void be_rank(const kmint_options *options, rank *self) {
    uint64_t seed = 1;
    memset(&self->data, KM_POISON, sizeof self->data);
    for (size_t i = 0; i < KM_COUNT(self->data.a); i++)
        km_put(self->data.a, KMINT_BF16, i, km_random_normal(&seed));
    for (size_t i = 0; i < KM_COUNT(self->data.b); i++)
        km_put(self->data.b, KMINT_BF16, i, km_random_normal(&seed));
    kmint_context *context = NULL;
    self->stats.size = sizeof self->stats;
    self->status = kmint_create(options, &context);
    if (self->status == KMINT_OK)
        self->status = run_ops(context, &self->data);
    if (self->status == KMINT_OK)
        self->status = kmint_get_stats(context, &self->stats);
    snprintf(self->message, sizeof self->message, "%s", kmint_last_error());
    self->loaded_nvrtc = dlopen("libnvrtc.so.13", RTLD_LAZY | RTLD_NOLOAD) ||
                         dlopen("libnvrtc.so.12", RTLD_LAZY | RTLD_NOLOAD);
    kmint_destroy(context);
}

static const rank *run_ranks(const kmint_options *options, size_t count) {
    rank *ranks =
        mmap(NULL, count * sizeof *ranks, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    cr_assert_neq(ranks, MAP_FAILED);
    pid_t children[RANKS];
    for (size_t i = 0; i < count; i++) {
        if ((children[i] = fork()) == 0) {
            be_rank(options, &ranks[i]);
            _exit(0);
        }
    }
    for (size_t i = 0; i < count; i++) {
        int status;
        cr_assert(waitpid(children[i], &status, 0) == children[i] && status == 0);
    }
    if (ranks->status == KMINT_ERROR_NO_DEVICE)
        km_gpu_start(); /* which skips the test, or fails it */
    for (size_t i = 0; i < count; i++)
        cr_assert_eq(ranks[i].status, KMINT_OK, "rank %zu: %s", i, ranks[i].message);
    return ranks;
}

static void assert_computed(const operands *data) {
    cr_assert_arr_eq(data->few, data->out, sizeof data->few);
    for (size_t row = 0; row < M; row++) {
        const size_t column = (size_t)data->best[row];
        cr_assert_lt(column, N);
        double sum = 0;
        for (size_t k = 0; k < K; k++)
            sum += km_get(data->a, KMINT_BF16, row * K + k) * km_get(data->b, KMINT_BF16, column * K + k);
        cr_assert_float_eq(km_get(data->out, KMINT_BF16, row * N + column), sum, sum / 128);
    }
}

static kmint_options options_for(const char *cache) {
    cr_assert_eq(chdir(km_test_folder()), 0);
    return (kmint_options){.size = sizeof(kmint_options),
                           .cache = cache,
                           .packs = "",
                           .remote = "",
                           .compile = KMINT_COMPILE_ON_MISS};
}

Test(cache_on_gpu, eight_cold_processes_share_their_compiles_and_their_bits) {
    const kmint_options options = options_for("cache");
    const rank *ranks = run_ranks(&options, RANKS);
    assert_computed(&ranks->data);
    uint64_t compiled = 0;
    for (size_t i = 0; i < RANKS; i++) {
        cr_assert_eq(memcmp(&ranks[i].data, &ranks->data, sizeof ranks->data), 0, "rank %zu has other bits",
                     i);
        cr_assert_eq(ranks[i].stats.store_failures, 0);
        compiled += ranks[i].stats.compiled;
    }
    cr_assert(compiled >= 2 && compiled == ranks->stats.loaded);
}

typedef struct shelf {
    km_buffer sealed[MOST_KERNELS];
    km_record records[MOST_KERNELS];
    size_t count;
} shelf;

static void shelve(const km_row *row, void *user) {
    shelf *kept = user;
    cr_assert_lt(kept->count, MOST_KERNELS);
    km_buffer *sealed = &kept->sealed[kept->count];
    km_record_seal(&row->record, sealed);
    cr_assert(km_record_unseal(sealed->data, sealed->size, &kept->records[kept->count++]));
}

Test(cache_on_gpu, a_pack_runs_with_no_compiler_to_be_found) {
    kmint_options options = options_for("cache");
    const rank *compiling = run_ranks(&options, 1);
    assert_computed(&compiling->data);
    cr_assert(compiling->loaded_nvrtc);

    km_settings settings;
    KM_ASSERT_OK(km_settings_read(&options, &settings));
    km_store *cache = km_settings_open_cache(&settings);
    shelf kept = {0};
    cr_assert_eq(km_store_each(cache, "", shelve, &kept), KM_DONE);
    km_store_close(cache);
    km_write_pack_of("all.pack", kept.records, kept.count);

    setenv("KMINT_NVRTC", "/absent/libnvrtc.so", 1);
    options = options_for("empty");
    options.packs = "all.pack";
    const rank *serving = run_ranks(&options, 1);
    cr_assert_eq(memcmp(&serving->data, &compiling->data, sizeof serving->data), 0);
    cr_assert(serving->stats.pack_hits == kept.count && serving->stats.compiled == 0 &&
              !serving->loaded_nvrtc);
    for (size_t i = 0; i < kept.count; i++)
        km_buffer_free(&kept.sealed[i]);
}

Test(cache_on_gpu, a_cubin_that_the_driver_refuses_is_a_miss) {
    km_gpu_start();
    const kmint_kernel_source source = {sizeof source, "set",
                                        .text = "extern \"C\" __global__ void set(int *out) { *out = 7; }"};
    kmint_options options = options_for("cache");
    kmint_context *context = NULL;
    const km_arch *other;
    km_unit unit;
    km_buffer sealed = {0};
    km_record record;
    km_origin origin;
    KM_ASSERT_OK(km_arch_find(km_gpu_device()->arch->version == 90 ? "a100" : "h100", &other));
    KM_ASSERT_OK(km_unit_from_source(&source, other, &unit));
    KM_ASSERT_OK(kmint_create(&options, &context));
    const km_request request = {.unit = &unit, .key = km_unit_key(&unit), .problem = "{\"op\": \"kernel\"}"};
    KM_ASSERT_OK(km_jit_fetch_record(km_context_jit(context), &request, &sealed, &record, &origin));
    kmint_destroy(context);
    km_unit_free(&unit);

    /* Another architecture's code, under this one's key. */
    KM_ASSERT_OK(km_unit_from_source(&source, km_gpu_device()->arch, &unit));
    record.key = km_unit_key(&unit);
    record.target = unit.arch->name;
    km_write_pack_of("wrong.pack", &record, 1);
    km_unit_free(&unit);
    km_buffer_free(&sealed);

    options.packs = "wrong.pack";
    const kmint_kernel *kernel = NULL;
    int *out = km_gpu_alloc(sizeof *out), value = 0;
    KM_ASSERT_OK(kmint_create(&options, &context));
    KM_ASSERT_OK(kmint_kernel_load(context, &source, &kernel));
    const kmint_launch_args launch = {.size = sizeof launch, .grid = {1}, .arguments = (void *[]){&out}};
    KM_ASSERT_OK(kmint_kernel_launch(kernel, &launch, NULL));
    km_gpu_download(&value, out, sizeof value);
    cr_assert(value == 7 && km_test_stats(context).compiled == 1 && km_test_stats(context).pack_hits == 0);
    km_gpu_free(out);
    kmint_destroy(context);
}
