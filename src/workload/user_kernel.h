/* A user's own kernel as a manifest entry. */
#pragma once

#include "base/key.h"

#include <json.h>
#include <kmint.h>

#define KM_USER_KERNEL_OP "kernel"

typedef struct km_user_kernel {
    kmint_kernel_source source; /* its strings are those of `entry` */
    json_object *entry;         /* with the text of its files in place of their names */
    km_key identity;            /* equal for kernels that compile alike */
} km_user_kernel;

/* Checks the entry and reads the files that it names, relative to `folder`. */
kmint_status km_user_kernel_read(json_object *entry, const char *folder, km_user_kernel *kernel);
void km_user_kernel_free(km_user_kernel *kernel);
