/* The CPU quota, read from cgroup trees laid out as Docker, Kubernetes and systemd lay them out. */
#include "base/cores.h"

#include "support/program.h"
#include "support/test.h"

#include <limits.h>

TestSuite(cores, .init = km_enter_scratch, .fini = km_leave_scratch);

static int quota_of(const char *membership) {
    km_write_file("cgroup", membership);
    return km_cpu_quota("cgroup", "fs");
}

Test(cores, the_tightest_quota_above_a_process_binds_it) {
    succeeds("mkdir -p fs/pod/container && echo max 100000 > fs/pod/container/cpu.max");
    cr_assert_eq(quota_of("0::/pod/container\n"), INT_MAX);
    succeeds("echo 250000 100000 > fs/pod/cpu.max");
    cr_assert_eq(quota_of("0::/pod/container\n"), 3);
    succeeds("echo 5000 50000 > fs/pod/container/cpu.max");
    cr_assert_eq(quota_of("0::/pod/container\n"), 1);
    succeeds("echo 400000 100000 > fs/cpu.max");
    cr_assert_eq(quota_of("0::/\n"), 4);
}

Test(cores, version_1_is_read_where_the_container_sees_only_its_own_group) {
    succeeds("mkdir -p fs/cpu && cd fs/cpu && echo -1 > cpu.cfs_quota_us && echo 100000 > cpu.cfs_period_us");
    const char *membership = "5:cpuset:/docker/1f\n4:cpuacct,cpu:/docker/1f\nnonsense\n";
    cr_assert_eq(quota_of(membership), INT_MAX);
    succeeds("echo 200000 > fs/cpu/cpu.cfs_quota_us");
    cr_assert_eq(quota_of(membership), 2);
    cr_assert_eq(quota_of("5:cpuset:/docker/1f\n"), INT_MAX);
    cr_assert_eq(km_cpu_quota("missing", "fs"), INT_MAX);
}
