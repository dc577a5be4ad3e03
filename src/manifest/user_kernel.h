/* A user's own kernel as a manifest entry. */
#pragma once

#include "base/buffer.h"
#include "base/key.h"

#include <json.h>
#include <kmint.h>

#define KM_USER_KERNEL_OP "kernel"

typedef struct km_user_kernel {
    kmint_kernel_source source; /* with sorted lists; its strings are those of `entry` */
    json_object *entry;         /* with the text of its files in place of their names */
    km_key identity;            /* equal for kernels that compile alike */
    km_buffer origin;           /* where it was listed, as messages begin: "m.json: entry 2: " */
} km_user_kernel;

/* Checks the entry and reads the files that it names, relative to `folder`. Their sizes are added to
 * `file_bytes`, which has a limit. */
kmint_status km_user_kernel_read(json_object *entry, const char *folder, size_t *file_bytes,
                                 km_user_kernel *kernel);

/* Appends a one-line entry that names no file, so that it works in any folder. */
void km_user_kernel_print(const km_user_kernel *kernel, km_buffer *text);

void km_user_kernel_free(km_user_kernel *kernel);
