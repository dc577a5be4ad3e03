/* How many compiles can run at once. */
#pragma once

/* The cores that this process may run on, capped by its container's CPU quota. At least 1. It reads a few
 * files, so keep the result. */
int km_usable_cores(void);

/* The tightest CPU quota of a process's cgroups, in cores and rounded up; INT_MAX if there is none.
 * `membership` is its /proc/PID/cgroup, and `mount` the folder where cgroups are mounted. */
int km_cpu_quota(const char *membership, const char *mount);
