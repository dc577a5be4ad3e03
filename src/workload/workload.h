/* A workload: the distinct manifest entries and users' kernels that a program needs. Start from {0}. */
#pragma once

#include "base/key.h"
#include "ops/op.h"
#include "workload/key_set.h"

enum { KM_MAX_PROBLEMS = 100000 };

/* A user's own kernel, with the text of its files. */
typedef struct km_user_kernel {
    kmint_kernel_source source; /* points into `entry` */
    struct json_object *entry;  /* its manifest entry, self-contained and in a canonical order */
} km_user_kernel;

typedef struct km_workload {
    km_problem *entries; /* canonical, in the order in which they first came */
    size_t entry_count;
    km_user_kernel *user_kernels;
    size_t user_kernel_count;
    km_key_set known;
} km_workload;

/* Checks the entry and, unless the workload has it already, adds its canonical form. */
kmint_status km_workload_add(km_workload *workload, km_problem entry);

/* Takes ownership of the kernel, also on failure. */
kmint_status km_workload_add_user_kernel(km_workload *workload, km_user_kernel kernel);

void km_workload_free(km_workload *workload);
