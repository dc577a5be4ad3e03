#include "cli/miss.h"

#include "base/util.h"
#include "jit/packs.h"
#include "manifest/array.h"
#include "manifest/manifest.h"

#include <math.h>
#include <string.h>
#include <xxhash.h>

/* Finding a miss's nearest entry takes a pass over all rows, so only the first misses get one. */
enum { MOST_COMPARISONS = 1000000 };

static const char never_warmed[] = "never warmed";

typedef struct km_stored {
    km_key key;
    km_fingerprint fingerprint;
    int compiler_version;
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
                          .compiler_version = row->record.compiler_version,
                          .problem_text = strdup(row->record.problem)};
    snprintf(stored->target, sizeof stored->target, "%s", row->record.target);
    snprintf(stored->compiler, sizeof stored->compiler, "%s", row->record.compiler);
    if (km_problem_parse(row->record.problem, &stored->problem) != KMINT_OK)
        stored->problem.op = KM_OP_COUNT;
    inventory->count += stored->problem_text != NULL;
}

/* What a row can have in common with a missing kernel. */
typedef enum row_trait {
    SAME_KEY,
    SAME_RECIPE,  /* constants, template name and target */
    SAME_PROBLEM, /* problem and target */
    SAME_ENTRY_AND_TARGET,
    SAME_ENTRY, /* the fields that a manifest states */
    TRAIT_COUNT
} row_trait;

static uint64_t hash_trait(const km_stored *row, row_trait trait) {
    const uint64_t target = XXH3_64bits_withSeed(row->target, strlen(row->target), trait);
    if (trait == SAME_KEY)
        return XXH3_64bits(&row->key, sizeof row->key);
    if (trait == SAME_RECIPE)
        return target ^ row->fingerprint.recipe;
    const uint64_t seed = trait == SAME_ENTRY ? trait : target;
    if (trait == SAME_PROBLEM || row->problem.op == KM_OP_COUNT)
        return XXH3_64bits_withSeed(row->problem_text, strlen(row->problem_text), seed);
    km_problem entry = row->problem;
    const km_field *fields = km_op_at((km_op_id)entry.op)->fields;
    for (int i = 0; fields[i].name; i++)
        if (fields[i].derived)
            entry.field[i] = 0;
    return XXH3_64bits_withSeed(&entry, sizeof entry, seed);
}

typedef struct index_item {
    uint64_t hash;
    const km_stored *row;
} index_item;

static int compare_hashes(const void *left, const void *right) {
    const uint64_t a = ((const index_item *)left)->hash, b = ((const index_item *)right)->hash;
    return (a > b) - (a < b);
}

static void read_inventory(km_inventory *inventory, km_jit *jit) {
    km_jit_survey(jit, !inventory->packs_only, add_row, inventory);
    for (const km_stored *row = inventory->rows; row != inventory->rows + inventory->count; row++)
        for (row_trait trait = 0; trait < TRAIT_COUNT; trait++)
            km_buffer_append(&inventory->index, &(index_item){hash_trait(row, trait), row},
                             sizeof(index_item));
    if (inventory->index.data)
        qsort(inventory->index.data, inventory->index.size / sizeof(index_item), sizeof(index_item),
              compare_hashes);
    inventory->read = true;
}

/* NULL if no row has that trait of `missing`. */
static const km_stored *find(const km_inventory *inventory, const km_stored *missing, row_trait trait) {
    const index_item *found =
        bsearch(&(index_item){hash_trait(missing, trait), NULL}, km_buffer_text(&inventory->index),
                inventory->index.size / sizeof *found, sizeof *found, compare_hashes);
    return found ? found->row : NULL;
}

void km_inventory_free(km_inventory *inventory) {
    for (size_t i = 0; i < inventory->count; i++)
        free(inventory->rows[i].problem_text);
    free(inventory->rows);
    km_buffer_free(&inventory->index);
}

/* How unlike two problems of one op are. Each differing field that a manifest states adds about 1. Derived
 * fields, such as the bucket of M, add less than 1 together. Ties go to the values that are nearer in ratio.
 */
static double distance(const km_problem *a, const km_problem *b) {
    const km_field *fields = km_op_at((km_op_id)a->op)->fields;
    double sum = 0;
    for (int i = 0; fields[i].name; i++)
        if (a->field[i] != b->field[i])
            sum += (fields[i].derived ? 0.01 : 1) * (1.1 - 0.1 * (double)km_min(a->field[i], b->field[i]) /
                                                               (double)km_max(a->field[i], b->field[i]));
    return sum;
}

/* Any row for the same target is nearer than one for another. NULL if the op has no row. */
static const km_stored *find_nearest(km_inventory *inventory, const km_stored *missing) {
    if (missing->problem.op == KM_OP_COUNT || inventory->comparisons >= MOST_COMPARISONS)
        return NULL;
    inventory->comparisons += inventory->count;
    const km_stored *nearest = NULL;
    double least = INFINITY;
    for (const km_stored *row = inventory->rows; row != inventory->rows + inventory->count; row++) {
        if (row->problem.op != missing->problem.op)
            continue;
        const double d = distance(&missing->problem, &row->problem) +
                         (strcmp(row->target, missing->target) == 0 ? 0 : 2 * KM_MAX_FIELDS);
        if (d < least) {
            nearest = row;
            least = d;
        }
    }
    return nearest;
}

static void describe_nearest(const km_stored *missing, const km_stored *row, bool same_entry, km_miss *miss) {
    const km_field *fields = km_op_at((km_op_id)missing->problem.op)->fields;
    miss->nearest = row->problem_text;
    km_buffer_printf(&miss->detail, "the nearest entry, %s for %s, differs in", row->problem_text,
                     row->target);
    for (int i = 0, count = 0; fields[i].name; i++) {
        if (missing->problem.field[i] != row->problem.field[i] && (same_entry || !fields[i].derived)) {
            km_buffer_printf(&miss->detail, "%s %s", count ? "," : "", fields[i].name);
            miss->differs[count++] = fields[i].name;
        }
    }
}

static void explain_absent(km_inventory *inventory, const km_stored *missing, km_miss *miss) {
    const km_stored *same_recipe = find(inventory, missing, SAME_RECIPE);
    const km_stored *same_entry = find(inventory, missing, SAME_ENTRY);
    if (same_recipe && same_recipe->fingerprint.templates == missing->fingerprint.templates) {
        miss->reason = "compiler changed";
        km_buffer_printf(&miss->detail, "it was stored with other compiler options");
    } else if (same_recipe || find(inventory, missing, SAME_PROBLEM)) {
        miss->reason = "template changed";
        km_buffer_printf(&miss->detail, "it was stored %s",
                         missing->problem.op != KM_OP_COUNT
                             ? "by a build of kmint with other templates or recipes"
                         : same_recipe ? "with other headers"
                                       : "with other source or constants");
    } else if (same_entry && !find(inventory, missing, SAME_ENTRY_AND_TARGET)) {
        miss->reason = "target changed";
        km_buffer_printf(&miss->detail, "it was warmed for %s", same_entry->target);
    } else {
        const km_stored *nearest = find_nearest(inventory, missing);
        if (nearest)
            describe_nearest(missing, nearest, same_entry != NULL, miss);
    }
}

static void explain_other_compiler(const km_stored *row, const km_request *request, const km_probe *probe,
                                   km_miss *miss) {
    km_buffer_printf(&miss->detail, "it was stored by %s", row ? row->compiler : "another compiler");
    if (row && !km_driver_loads(request->driver_version, row->compiler_version)) {
        miss->reason = "driver too old";
        km_buffer_printf(&miss->detail, ", whose code needs %s",
                         km_oldest_driver(request->unit->arch->vendor, row->compiler_version).text);
    } else {
        miss->reason = "compiler changed";
        km_buffer_printf(&miss->detail, ", not by %s",
                         probe->compiler ? probe->compiler : "one that suits the driver");
    }
}

km_miss km_explain_miss(km_inventory *inventory, km_jit *jit, const km_listed_kernel *kernel,
                        const km_request *request, const km_probe *probe) {
    if (!inventory->read)
        read_inventory(inventory, jit);
    km_stored missing = {.key = kernel->key,
                         .fingerprint = km_unit_fingerprint(request->unit),
                         .problem_text = kernel->problem_text,
                         .problem = kernel->source ? (km_problem){.op = KM_OP_COUNT} : kernel->problem};
    snprintf(missing.target, sizeof missing.target, "%s", kernel->arch->name);
    km_miss miss = {.reason = never_warmed};
    switch (probe->outcome) {
    case KM_DAMAGED: miss.reason = "damaged"; break;
    case KM_UNAVAILABLE: miss.reason = "unreadable"; break;
    case KM_OTHER_COMPILER:
        explain_other_compiler(find(inventory, &missing, SAME_KEY), request, probe, &miss);
        break;
    default: explain_absent(inventory, &missing, &miss);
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
