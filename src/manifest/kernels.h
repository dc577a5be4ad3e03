/* The distinct kernels behind a workload, found with the functions that a call uses. Start from {0}. */
#pragma once

#include "jit/jit.h"
#include "manifest/workload.h"

typedef struct km_listed_kernel {
    const km_arch *arch;
    km_key key;
    char *problem_text; /* the first problem that chose it, as km_request's `problem` */
    char *entry_text;   /* as km_request's `entry` */
    km_problem problem;
    const kmint_kernel_source *source; /* a user's kernel, which its workload owns; NULL for an op's */
    const char *origin;                /* of a user's kernel, as km_user_kernel's; else NULL */
} km_listed_kernel;

typedef struct km_kernel_list {
    km_listed_kernel *kernels;
    size_t count;
    km_key_set keys;    /* of `kernels` */
    km_key_set recipes; /* hashes of the recipes already listed */
} km_kernel_list;

/* Adds the workload's kernels for one architecture, leaving out those that the list has. */
kmint_status km_kernel_list_add(km_kernel_list *list, const km_workload *workload, const km_arch *arch);

/* Likewise for the kernel of one problem, whose op has one launch. */
kmint_status km_kernel_list_add_problem(km_kernel_list *list, const km_problem *problem, const km_arch *arch);
void km_kernel_list_free(km_kernel_list *list);

/* Builds the kernel's unit, which the caller frees, and a request for it with the other fields zero. */
kmint_status km_listed_kernel_request(const km_listed_kernel *kernel, km_unit *unit, km_request *request);
