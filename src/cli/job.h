/* What warm, check and pack share: from inputs and targets to distinct kernels, and compiling them. */
#pragma once

#include "cli/command.h"
#include "cli/spool.h"
#include "manifest/kernels.h"

#include <json.h>

typedef struct km_job {
    const km_arch *targets[KM_MAX_REPEATS]; /* those asked for, or else the GPU present */
    size_t target_count;
    int driver_version;     /* if the target is the GPU present; else 0 */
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

/* Sets "targets", "kernels" and "notes" in a --json report. */
void km_job_describe(const km_job *job, json_object *report);

typedef struct km_warm_counts {
    size_t compiled;
    size_t hits;
    size_t failed;   /* the rest were not reached */
    size_t unshared; /* stored here, but not on the remote */
    double seconds;
} km_warm_counts;

/* Brings every kernel into the writable cache of `options` and onto the remote, in `jobs` processes, showing
 * progress and each failure on standard error. It fails unless all are stored in both or, if there is a
 * `spool`, in that, under their indices in the list. It forks: hold no cache open across it. */
kmint_status km_job_warm(const km_job *job, const kmint_options *options, int jobs, km_spool *spool,
                         km_warm_counts *counts);
