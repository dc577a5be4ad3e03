/* Once loaded, a call is only a launch. This counts the calling thread's allocations and locks, so it must be
 * built without sanitizers, which replace the same functions. */
#include "promises/require.h"
#include "support/calls.h"
#include "support/fake_cuda/state.h"

#include <pthread.h>

static _Thread_local long allocations, locks;

/* A program's own definitions replace the C library's, for every library that it loads too. */
#define REPLACEMENT __attribute__((visibility("default")))
void *glibc_malloc(size_t) __asm__("__libc_malloc");
void *glibc_calloc(size_t, size_t) __asm__("__libc_calloc");
void *glibc_realloc(void *, size_t) __asm__("__libc_realloc");

REPLACEMENT void *malloc(size_t size) {
    allocations++;
    return glibc_malloc(size);
}

REPLACEMENT void *calloc(size_t nmemb, size_t size) {
    allocations++;
    return glibc_calloc(nmemb, size);
}

REPLACEMENT void *realloc(void *ptr, size_t size) {
    allocations++;
    return glibc_realloc(ptr, size);
}

REPLACEMENT int pthread_mutex_lock(pthread_mutex_t *mutex) {
    static _Thread_local int (*lock)(pthread_mutex_t *);
    if (!lock)
        *(void **)&lock = dlsym(RTLD_NEXT, "pthread_mutex_lock");
    locks++;
    return lock(mutex);
}

static kmint_context *context, *server;
static const kmint_kernel *kernel;

static void call_everything(int64_t rows) {
    const kmint_gemm_args gemm = km_small_gemm(4);
    const kmint_select_args argmax = km_small_argmax(rows, 100);
    const kmint_linear_args linear = km_small_linear(4);
    void *to = km_fake_address(0);
    const kmint_launch_args launch = {.size = sizeof launch, .grid = {1}, .arguments = &(void *){&to}};
    REQUIRE(kmint_gemm(context, &gemm, NULL) == KMINT_OK);
    kmint_gemm_args unwarmed = gemm;
    unwarmed.a.shape[1] = unwarmed.b.shape[0] = 120;
    REQUIRE(kmint_gemm(server, &unwarmed, NULL) == KMINT_OK);
    REQUIRE(kmint_linear(context, &linear, NULL) == KMINT_OK);
    REQUIRE(kmint_argmax(context, &argmax, NULL) == KMINT_OK);
    REQUIRE(kmint_kernel_launch(kernel, &launch, NULL) == KMINT_OK);
}

int main(void) {
    enum { CALLS = 1000 };
    const km_fake_cuda *fake = km_fake_cuda_install();
    const kmint_constant value = {"VALUE", 1};
    const kmint_kernel_source source = km_small_kernel(&value);
    REQUIRE(kmint_create(NULL, &context) == KMINT_OK);
    REQUIRE(kmint_kernel_load(context, &source, &kernel) == KMINT_OK);
    REQUIRE(kmint_preload_json(context, "{\"problems\": [{\"op\": \"argmax\", \"columns\": 100}]}") ==
            KMINT_OK);
    /* The server may not compile, and falls back to this entry's kernels. */
    REQUIRE(kmint_preload_json(context,
                               "{\"problems\": [{\"op\": \"gemm\", \"open_shape\": true, \"max_m\": 4}]}") ==
            KMINT_OK);
    const kmint_options never = {
        .size = sizeof never, .compile = KMINT_COMPILE_NEVER, .log_level = KMINT_LOG_OFF};
    REQUIRE(kmint_create(&never, &server) == KMINT_OK);
    call_everything(1);
    kmint_stats stats = {.size = sizeof stats};
    REQUIRE(kmint_get_stats(server, &stats) == KMINT_OK && stats.fallbacks == 1);
    REQUIRE(allocations > 0 && locks > 0);

    /* The products repeat, and most buckets of rows have their first call since the preload. */
    allocations = locks = 0;
    for (int64_t rows = 1; rows <= CALLS; rows++)
        call_everything(rows);
    REQUIRE(allocations == 0 && locks == 0);
    REQUIRE(fake->launches == 6 * (CALLS + 1));
    kmint_destroy(server);
    kmint_destroy(context);
    printf("%d calls of loaded kernels made no allocation and took no lock\n", 5 * CALLS);
    return 0;
}
