/* What warm, check and pack share: from inputs and targets to distinct kernels, and compiling them. */
#pragma once

#include "cli/command.h"
#include "workload/kernels.h"

typedef struct km_job {
    const km_arch *targets[KM_MAX_REPEATS]; /* those asked for, or else the GPU present */
    size_t target_count;
    km_workload manifests;
    km_kernel_list list; /* for every target; never empty */
    km_buffer notes;     /* a line for each thing that a model's reader assumed or left out */
} km_job;

/* Reads and checks every input before any work is done, and prints the notes on standard error. The job
 * needs km_job_free after a failure too. */
kmint_status km_job_open(const km_args *args, km_job *job);
void km_job_free(km_job *job);

/* Sets "targets", "kernels" and "notes" in a --json report. */
void km_job_describe(const km_job *job, struct json_object *report);

typedef struct km_warm_counts {
    size_t compiled;
    size_t hits;
    size_t failed; /* the rest were not reached */
    double seconds;
} km_warm_counts;

/* Brings every kernel into the writable cache of `options`, in `jobs` processes, showing progress and each
 * failure on standard error. It fails unless all are stored. It forks: hold no cache open across it. */
kmint_status km_job_warm(const km_job *job, const kmint_options *options, int jobs, km_warm_counts *counts);
