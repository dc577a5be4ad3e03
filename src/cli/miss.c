#include "cli/miss.h"

#include "base/util.h"
#include "manifest/array.h"
#include "manifest/manifest.h"

#include <math.h>
#include <string.h>

static const char never_warmed[] = "never warmed";

typedef struct km_stored {
    km_key key;
    km_fingerprint fingerprint;
    char target[32];
    char compiler[96];
    char *problem_text;
    km_problem problem; /* its op is KM_OP_COUNT for a user's kernel, or one of another release */
} km_stored;

/* If memory runs out the row is skipped, which only makes an explanation less specific. */
static void add_row(const km_row *row, void *user) {
    km_inventory *inventory = user;
    km_stored *rows = row->intact ? km_array_grow(inventory->rows, inventory->count, sizeof *rows) : NULL;
    if (!rows)
        return;
    inventory->rows = rows;
    km_stored *stored = &rows[inventory->count];
    *stored = (km_stored){.key = row->record.key,
                          .fingerprint = km_record_fingerprint(&row->record),
                          .problem_text = strdup(row->record.problem)};
    snprintf(stored->target, sizeof stored->target, "%s", row->record.target);
    snprintf(stored->compiler, sizeof stored->compiler, "%s", row->record.compiler);
    if (km_problem_parse(row->record.problem, &stored->problem) != KMINT_OK)
        stored->problem.op = KM_OP_COUNT;
    inventory->count += stored->problem_text != NULL;
}

void km_inventory_free(km_inventory *inventory) {
    for (size_t i = 0; i < inventory->count; i++)
        free(inventory->rows[i].problem_text);
    free(inventory->rows);
}

/* How unlike two problems are. Each differing field that a manifest states adds about 1. Derived fields, such
 * as the bucket of M, add less than 1 together, so a distance under 1 means the same manifest entry. Ties go
 * to the problem whose values are nearer in ratio. */
static double distance(const km_listed_kernel *kernel, const km_stored *stored) {
    if (kernel->source)
        return strcmp(kernel->problem_text, stored->problem_text) == 0 ? 0 : INFINITY;
    if (kernel->problem.op != stored->problem.op)
        return INFINITY;
    const km_field *fields = km_op_at((km_op_id)kernel->problem.op)->fields;
    double sum = 0;
    for (int i = 0; fields[i].name; i++) {
        const int32_t ours = kernel->problem.field[i], theirs = stored->problem.field[i];
        if (ours != theirs)
            sum += (fields[i].derived ? 0.01 : 1) *
                   (1.1 - 0.1 * (double)km_min(ours, theirs) / (double)km_max(ours, theirs));
    }
    return sum;
}

typedef struct neighbour {
    const km_stored *row;
    double distance;
} neighbour;

static neighbour find_nearest(const km_inventory *inventory, const km_listed_kernel *kernel,
                              bool same_target) {
    neighbour nearest = {NULL, INFINITY};
    for (const km_stored *row = inventory->rows; row != inventory->rows + inventory->count; row++) {
        const double d =
            (strcmp(row->target, kernel->arch->name) == 0) == same_target ? distance(kernel, row) : INFINITY;
        if (d < nearest.distance)
            nearest = (neighbour){row, d};
    }
    return nearest;
}

/* A stored kernel with the same constants and template name, from other source text or options. */
static const km_stored *find_same_recipe(const km_inventory *inventory, const km_listed_kernel *kernel,
                                         km_fingerprint fingerprint) {
    for (size_t i = 0; i < inventory->count; i++) {
        const km_stored *row = &inventory->rows[i];
        if (row->fingerprint.recipe == fingerprint.recipe && strcmp(row->target, kernel->arch->name) == 0)
            return row;
    }
    return NULL;
}

static void explain_absent(const km_inventory *inventory, const km_listed_kernel *kernel, const km_unit *unit,
                           km_miss *miss) {
    const km_fingerprint fingerprint = km_unit_fingerprint(unit);
    const km_stored *twin = find_same_recipe(inventory, kernel, fingerprint);
    const neighbour here = find_nearest(inventory, kernel, true);
    const neighbour elsewhere = find_nearest(inventory, kernel, false);
    if (twin && twin->fingerprint.templates == fingerprint.templates) {
        miss->reason = "compiler changed";
        km_buffer_printf(&miss->detail, "it was stored with other compiler options");
    } else if (twin || here.distance == 0) {
        miss->reason = "template changed";
        km_buffer_printf(&miss->detail, "it was stored %s",
                         !kernel->source ? "by a build of kmint with other templates or recipes"
                         : twin          ? "with other headers"
                                         : "with other source or constants");
    } else if (elsewhere.distance < 1 && here.distance >= 1) {
        miss->reason = "target changed";
        km_buffer_printf(&miss->detail, "it was warmed for %s", elsewhere.row->target);
    } else if (here.row || elsewhere.row) {
        const km_stored *row = here.row ? here.row : elsewhere.row;
        const km_field *fields = km_op_at((km_op_id)kernel->problem.op)->fields;
        const bool same_entry = here.distance < 1;
        miss->nearest = row->problem_text;
        km_buffer_printf(&miss->detail, "the nearest entry, %s for %s, differs in", row->problem_text,
                         row->target);
        for (int i = 0, count = 0; fields[i].name; i++) {
            if (kernel->problem.field[i] != row->problem.field[i] && (same_entry || !fields[i].derived)) {
                km_buffer_printf(&miss->detail, "%s %s", count ? "," : "", fields[i].name);
                miss->differs[count++] = fields[i].name;
            }
        }
    }
}

static void explain_other_compiler(const km_inventory *inventory, const km_listed_kernel *kernel,
                                   const km_probe *probe, km_miss *miss) {
    const char *stored_by = "another compiler";
    for (size_t i = 0; i < inventory->count; i++)
        if (memcmp(&inventory->rows[i].key, &kernel->key, sizeof kernel->key) == 0)
            stored_by = inventory->rows[i].compiler;
    miss->reason = "compiler changed";
    km_buffer_printf(&miss->detail, "it was stored by %s, %s%s", stored_by,
                     probe->compiler ? "not by " : "which is newer than the driver",
                     probe->compiler ? probe->compiler : "");
}

km_miss km_explain_miss(km_inventory *inventory, km_jit *jit, const km_listed_kernel *kernel,
                        const km_unit *unit, const km_probe *probe) {
    if (!inventory->read)
        km_jit_survey(jit, !inventory->packs_only, add_row, inventory);
    inventory->read = true;
    km_miss miss = {.reason = never_warmed};
    switch (probe->outcome) {
    case KM_DAMAGED: miss.reason = "damaged"; break;
    case KM_UNAVAILABLE: miss.reason = "unreadable"; break;
    case KM_OTHER_COMPILER: explain_other_compiler(inventory, kernel, probe, &miss); break;
    default: explain_absent(inventory, kernel, unit, &miss);
    }
    if (probe->outcome == KM_DAMAGED || probe->outcome == KM_UNAVAILABLE)
        km_buffer_printf(&miss.detail, "see the warning about the cache or a pack");
    return miss;
}

void km_note_cached_copy(km_miss *miss) {
    if (miss->reason == never_warmed)
        miss->reason = "not packed";
    km_buffer_printf(&miss->detail, "%sthe cache has it, which counts only with --with-cache",
                     miss->detail.size ? "; " : "");
}
