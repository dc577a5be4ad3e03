/* The commands with an AMD target. */
#include "support/hiprtc.h"
#include "support/program.h"
#include "support/test.h"

#include <unistd.h>

TestSuite(cli_amd, .init = km_enter_scratch, .fini = km_leave_scratch);

Test(cli_amd, one_pack_serves_both_vendors_without_a_compiler) {
    km_need_hiprtc();
    km_write_file("m.json", "{\"problems\": [{\"op\": \"gemm\", \"n\": 256, \"k\": 128, \"max_m\": 1},"
                            " {\"op\": \"argmax\", \"columns\": 1000}]}");
    km_exited(km_shell("kmint check m.json --target mi300x"), 1);
    const km_run *warm = km_exited(km_shell("kmint warm m.json --target mi300x -j 2 --json"), 0);
    cr_expect_eq(km_report_count(warm, "/compiled"), 3);
    km_exited(km_shell("kmint check m.json --target gfx942"), 0);
    km_exited(km_shell("kmint check m.json --target mi250x"), 1);

    km_exited(km_shell("kmint pack m.json --target mi300x --target a100 -o both.pack"), 0);
    static const char *const targets[] = {"mi300x", "a100"};
    for (size_t i = 0; i < 2; i++) {
        const km_run *check = km_shell("KMINT_PACKS=both.pack KMINT_NVRTC=/none KMINT_HIPRTC=/none"
                                       " kmint check m.json --cache empty --target %s --json",
                                       targets[i]);
        cr_expect_eq(km_report_count(km_exited(check, 0), "/hits"), 3);
    }
}

Test(cli_amd, the_real_runtime_reports_that_there_is_no_device) {
    km_need_hiprtc();
    if (access("/dev/kfd", F_OK) == 0)
        cr_skip_test("this machine has an AMD GPU");
    km_write_tiny_manifest("m.json", 1);
    const km_run *run = km_shell("CUDA_VISIBLE_DEVICES= LD_LIBRARY_PATH=\"$KM_ROCM/lib\" kmint warm m.json");
    cr_expect_neq(run->status, 0);
    km_assert_contains(run->err, "HIP could not start: hipErrorNoDevice");
}
