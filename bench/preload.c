/* Times kmint_preload of a manifest from the environment's cache or packs, with the GPU already started. */
#include "base/util.h"
#include "runtime/context.h"

#include <inttypes.h>

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: bench_preload MANIFEST\n");
        return 2;
    }
    const kmint_options options = {.size = sizeof options, .compile = KMINT_COMPILE_NEVER};
    kmint_context *context = NULL;
    uint64_t device_context;
    kmint_stats stats = {.size = sizeof stats};
    bool done = kmint_create(&options, &context) == KMINT_OK &&
                km_context_enter(context, NULL, &device_context) == KMINT_OK;
    const double start = km_now();
    done = done && kmint_preload(context, argv[1]) == KMINT_OK;
    const double seconds = km_now() - start;
    if (done && kmint_get_stats(context, &stats) == KMINT_OK)
        printf("%.3f s for %" PRIu64 " kernels\n", seconds, stats.loaded);
    else
        fprintf(stderr, "%s\n", kmint_last_error());
    kmint_destroy(context);
    return !done;
}
