/* Manifests: {"problems": [entry, ...]}, where an entry's fields are those of its op's table. */
#pragma once

#include "manifest/workload.h"

/* Both add to `workload`, and refuse a manifest with no problem. */
kmint_status km_manifest_read(const char *path, km_workload *workload);
kmint_status km_manifest_parse(const char *text, km_workload *workload);

/* Adds one entry, as km_problem_print writes it. `origin` begins each message. */
kmint_status km_manifest_parse_entry(const char *origin, const char *text, km_workload *workload);

/* Reads back any problem that km_problem_print wrote, its derived fields too. */
kmint_status km_problem_parse(const char *text, km_problem *problem);

/* Appends a manifest that reads back as the same workload, one entry to a line. */
void km_manifest_print(const km_workload *workload, km_buffer *text);
