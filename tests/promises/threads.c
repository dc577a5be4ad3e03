/* Sixteen threads make their first calls at once, on two devices. Build it with ThreadSanitizer.
 * KMINT_CACHE must name an empty folder. */
#include "promises/require.h"
#include "support/calls.h"
#include "support/fake_cuda/state.h"

#include <pthread.h>

enum { THREADS = 16, DEVICES = 2, USER_KERNELS = 4, ROUNDS = 20 };

static km_fake_cuda *fake;
static kmint_context *context;
static pthread_barrier_t ready;

static void launch_user_kernel(int value) {
    const kmint_constant constant = {"VALUE", value};
    const kmint_kernel_source source = km_small_kernel(&constant);
    const kmint_kernel *kernel;
    void *to = km_fake_address(0);
    const kmint_launch_args args = {.size = sizeof args, .grid = {1}, .arguments = &(void *){&to}};
    REQUIRE(kmint_kernel_load(context, &source, &kernel) == KMINT_OK);
    REQUIRE(kmint_kernel_launch(kernel, &args, NULL) == KMINT_OK);
}

static void *work(void *argument) {
    const int index = (int)(intptr_t)argument;
    fake->set_device(index % DEVICES);
    pthread_barrier_wait(&ready);
    if (index % 5 == 0)
        REQUIRE(kmint_preload_json(context, "{\"problems\": [{\"op\": \"argmax\", \"columns\": 100}]}") ==
                KMINT_OK);
    for (int round = 0; round < ROUNDS; round++) {
        const kmint_gemm_args gemm = km_small_gemm(1);
        const kmint_select_args argmax = km_small_argmax(1 + round * index, 100);
        kmint_stats stats = {.size = sizeof stats};
        launch_user_kernel((index + round) % USER_KERNELS);
        REQUIRE(kmint_argmax(context, &argmax, NULL) == KMINT_OK);
        REQUIRE(kmint_gemm(context, &gemm, NULL) == KMINT_OK);
        REQUIRE(kmint_get_stats(context, &stats) == KMINT_OK);
    }
    return NULL;
}

static kmint_stats race(void) {
    const kmint_options options = {.size = sizeof options, .compile = KMINT_COMPILE_ON_MISS};
    REQUIRE(kmint_create(&options, &context) == KMINT_OK);
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++)
        REQUIRE(pthread_create(&threads[i], NULL, work, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    kmint_stats stats = {.size = sizeof stats};
    REQUIRE(kmint_get_stats(context, &stats) == KMINT_OK);
    kmint_destroy(context);
    return stats;
}

int main(void) {
    enum { KERNELS = USER_KERNELS + 2, LOADS = DEVICES * KERNELS };
    fake = km_fake_cuda_install();
    fake->device_count = DEVICES;
    pthread_barrier_init(&ready, NULL, THREADS);

    const kmint_stats cold = race();
    REQUIRE(cold.compiled == KERNELS && cold.loaded == LOADS);
    const kmint_stats warm = race();
    REQUIRE(warm.compiled == 0 && warm.loaded == LOADS);
    REQUIRE(fake->loads == 2 * LOADS && fake->unloads == 2 * LOADS);
    REQUIRE(fake->launches == 2 * 3 * THREADS * ROUNDS);
    printf("%d threads compiled %d kernels once each\n", THREADS, KERNELS);
    return 0;
}
