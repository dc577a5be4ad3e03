/* Compiles a job's kernels in parallel, for warm and pack. */
#pragma once

#include "cli/job.h"
#include "cli/spool.h"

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
