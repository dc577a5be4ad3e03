/* A pack that forgot a shape, from the server that falls back to the pack that no longer does. */
#include "support/calls.h"
#include "support/fake_cuda/state.h"
#include "support/program.h"
#include "support/test.h"

#include <stdlib.h>

TestSuite(cli_fallback, .init = km_enter_scratch, .fini = km_leave_scratch);

Test(cli_fallback, a_server_without_a_compiler_stays_up_and_the_commands_tell_what_it_lacked) {
    km_write_file("open.json", "{\"problems\": [{\"op\": \"gemm\", \"open_shape\": true, \"max_m\": 4}]}");
    km_write_file("own.json", "{\"problems\": [{\"op\": \"gemm\", \"n\": 64, \"k\": 128, \"max_m\": 4}]}");
    succeeds("kmint pack open.json --target h100 --cache baking -o open.pack");

    setenv("KMINT_PACKS", "open.pack", 1);
    setenv("KMINT_NVRTC", "/nowhere/libnvrtc.so", 1);
    const km_fake_cuda *fake = km_fake_cuda_install();
    const kmint_gemm_args args = km_small_gemm(4);
    kmint_context *server = NULL;
    KM_ASSERT_OK(kmint_create(&(kmint_options){sizeof(kmint_options), .log_level = KMINT_LOG_OFF}, &server));
    KM_ASSERT_OK(kmint_gemm(server, &args, NULL));
    cr_assert_eq(fake->launches, 1);
    KM_ASSERT_FAILS(kmint_preload(server, "own.json"), KMINT_ERROR_NO_COMPILER, "\"n\": 64");
    kmint_destroy(server);
    unsetenv("KMINT_NVRTC");

    cr_assert_eq(km_report_count(succeeds("kmint stats --json"), "/fallbacks"), 1);
    km_assert_contains(succeeds("kmint plan --seen cache")->out, "\"n\": 64, \"k\": 128");
    cr_assert_eq(
        km_report_count(km_exited(km_shell("kmint check own.json --target h100 --json"), 1), "/misses"), 1);
    km_exited(km_shell("KMINT_COMPILE=never kmint warm own.json --target h100"), 1);
}
