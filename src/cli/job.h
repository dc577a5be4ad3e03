/* What warm, check and pack share: from inputs and targets to distinct kernels. */
#pragma once

#include "cli/command.h"
#include "manifest/kernels.h"

#include <json.h>

typedef struct km_job {
    const km_arch *targets[KM_MAX_REPEATS]; /* those asked for, or else the GPU present */
    size_t target_count;
    int driver_version;     /* if no target was named, that of the GPU's driver; else 0 */
    km_workload *workloads; /* one for each manifest */
    size_t workload_count;
    km_workload models[2]; /* with OCP and with fnuz FP8; each is read if a target needs it */
    km_kernel_list list;   /* for every target; never empty */
    km_buffer notes;       /* a line for each thing that a model's reader assumed or left out */
} km_job;

/* Reads and checks every input before any work is done, and prints the notes on standard error. The job
 * needs km_job_free after a failure too. */
kmint_status km_job_open(const km_args *args, km_job *job);
void km_job_free(km_job *job);

/* Whether engines convert a checkpoint's FP8 to the fnuz kind on `arch`, which may be NULL. */
bool km_runs_fnuz(const km_arch *arch);

/* Adds the problems of the models that `args` names. */
kmint_status km_read_models(const km_args *args, bool fnuz, km_workload *workload, km_buffer *notes);
void km_print_notes(const km_buffer *notes);

/* "96 kernels for sm_90a, gfx942" */
void km_job_print_size(const km_job *job, km_buffer *text);

/* By vendor, the version of the newest compiler behind the code that serves a job; 0 where it has none. */
typedef struct km_code_versions {
    int newest[KM_AMD + 1];
} km_code_versions;

/* Appends "; the code needs driver 580 (CUDA 13) or newer", and the like for AMD, and sets "oldest_driver" in
 * a --json report. */
void km_describe_oldest_drivers(const km_code_versions *versions, km_buffer *text, json_object *report);

/* Sets "targets", "kernels" and "notes" in a --json report. */
void km_job_describe(const km_job *job, json_object *report);
