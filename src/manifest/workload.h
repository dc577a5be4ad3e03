/* A workload: the distinct manifest entries and users' kernels that a program needs. Start from {0}. */
#pragma once

#include "manifest/key_set.h"
#include "manifest/user_kernel.h"
#include "ops/op.h"

enum { KM_MAX_PROBLEMS = 100000 };

typedef struct km_workload {
    km_problem *entries; /* canonical, in the order in which they first came */
    size_t entry_count;
    km_user_kernel *user_kernels;
    size_t user_kernel_count;
    size_t file_bytes; /* of the files that users' kernels have named */
    km_key_set known;  /* a hash of each entry and user's kernel, to drop repeats */
} km_workload;

/* Refuses more than KM_MAX_PROBLEMS. */
kmint_status km_check_problem_count(size_t count);

/* Checks the entry and, unless the workload has it already, adds its canonical form. */
kmint_status km_workload_add(km_workload *workload, km_problem entry);

/* Takes ownership of the kernel, also on failure. */
kmint_status km_workload_add_user_kernel(km_workload *workload, km_user_kernel kernel);

/* Visits every problem of every entry. The message of a failure names the entry. */
kmint_status km_workload_expand(const km_workload *workload, km_problem_visitor visit, void *user);

void km_workload_free(km_workload *workload);
