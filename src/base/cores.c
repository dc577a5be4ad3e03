#include "base/cores.h"

#include "base/util.h"

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The number in a column of a cgroup's one-line file; 0 if the file is missing or says "max". */
static int64_t read_number(const char *folder, const char *name, int column) {
    char path[PATH_MAX + 32], line[64] = "";
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return 0;
    const char *text = fgets(line, sizeof line, file) && column ? strchr(line, ' ') : line;
    fclose(file);
    return text ? strtoll(text, NULL, 10) : 0;
}

/* A quota binds every cgroup below its own, so the parents count too. Going up also finds the quota of a
 * container that sees its own cgroup at the mount point, under the host's name for it. */
static int64_t tightest_quota(const char *mount, const char *group, bool version_2) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s%s%s/", mount, version_2 ? "" : "/cpu", group);
    int64_t cores = INT_MAX;
    for (char *slash; (slash = strrchr(folder + strlen(mount), '/'));) {
        *slash = '\0';
        const int64_t quota = read_number(folder, version_2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
        const int64_t period = read_number(folder, version_2 ? "cpu.max" : "cpu.cfs_period_us", version_2);
        if (quota > 0 && period > 0)
            cores = km_min(cores, km_ceil_div(quota, period));
    }
    return cores;
}

int km_cpu_quota(const char *membership, const char *mount) {
    FILE *file = fopen(membership, "re");
    if (!file)
        return INT_MAX;
    int64_t cores = INT_MAX;
    /* Each line is ID:CONTROLLERS:PATH. Version 2 has one line, which lists no controllers. */
    for (char line[PATH_MAX]; fgets(line, sizeof line, file);) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        const char *group = strsep(&rest, "\n");
        for (const char *name; group && (name = strsep(&controllers, ","));)
            if (!name[0] || strcmp(name, "cpu") == 0)
                cores = km_min(cores, tightest_quota(mount, group, !name[0]));
    }
    fclose(file);
    return (int)cores;
}

int km_usable_cores(void) {
    cpu_set_t cores;
    const int allowed = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
    return (int)km_min(allowed, km_cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup"));
}
