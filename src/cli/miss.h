/* Why a kernel is missing, told from what the packs and the cache do hold. */
#pragma once

#include "jit/probe.h"
#include "manifest/kernels.h"

/* A summary of every stored kernel. Start from {0}: it is read when a miss first needs it. */
typedef struct km_inventory {
    struct km_stored *rows;
    size_t count;
    km_buffer index;    /* of the rows, by each thing that a miss can have in common with one */
    size_t comparisons; /* made so far in searches for the nearest entry */
    bool read;
    bool packs_only; /* leave the cache out */
} km_inventory;

typedef struct km_miss {
    const char *reason;  /* a few fixed words, such as "never warmed" */
    km_buffer detail;    /* a clause that says more; may be empty */
    const char *nearest; /* the stored problem most like it, which the inventory owns; may be NULL */
    const char *differs[KM_MAX_FIELDS + 1]; /* the fields in which that differs; NULL ends them */
} km_miss;

/* The caller frees `detail`. */
km_miss km_explain_miss(km_inventory *inventory, km_jit *jit, const km_listed_kernel *kernel,
                        const km_request *request, const km_probe *probe);

/* Amends the explanation of a kernel that the packs lack but the cache has. */
void km_note_cached_copy(km_miss *miss);

void km_inventory_free(km_inventory *inventory);
