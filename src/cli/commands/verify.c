/* kmint verify: checks every checksum, and SQLite's own structures. It repairs nothing. */
#include "cli/places.h"

#include "base/error.h"

typedef struct audit {
    km_store *store;
    json_object *faults; /* NULL for text */
    size_t kernels;
    size_t fault_count;
} audit;

static void add_fault(audit *found, const char *key) {
    found->fault_count++;
    if (!found->faults) {
        km_print_line(stdout, "%s", kmint_last_error());
        return;
    }
    json_object *fault = km_put_object(found->faults, NULL);
    km_put_text(fault, "where", km_store_name(found->store));
    km_put_text(fault, "key", key);
    km_put_text(fault, "message", kmint_last_error());
}

static void audit_row(const km_row *row, void *user) {
    audit *found = user;
    found->kernels++;
    if (row->intact)
        return;
    const km_key_text key = km_key_format(row->record.key);
    km_set_error("kernel %s in %s fails its checksum", key.hex, km_store_name(found->store));
    add_fault(found, key.hex);
}

static void audit_store(audit *found) {
    km_outcome outcome = km_store_each(found->store, "", audit_row, found);
    if (outcome == KM_DONE)
        outcome = km_store_check_structure(found->store);
    if (outcome == KM_DONE)
        outcome = km_store_each_seen(found->store, NULL, NULL);
    if (km_outcome_status(outcome) != KMINT_OK)
        add_fault(found, NULL);
}

static kmint_status verify(const km_args *args, const km_places *places) {
    if (places->cache)
        KM_TRY(km_require_named_cache(args, places->cache));
    json_object *report = args->json ? km_new_report() : NULL;
    json_object *faults = report ? km_put_array(report, "faults") : NULL;
    size_t kernels = 0, fault_count = 0;
    for (size_t i = 0; i < places->count; i++) {
        audit found = {.store = places->stores[i], .faults = faults};
        audit_store(&found);
        if (!report)
            km_print_line(stdout, "%s: %zu kernel%s, %zu fault%s", km_store_name(found.store), found.kernels,
                          km_plural(found.kernels), found.fault_count, km_plural(found.fault_count));
        kernels += found.kernels;
        fault_count += found.fault_count;
    }
    if (report) {
        km_put_count(report, "kernels", kernels);
        km_put_count(report, "damaged", fault_count);
        km_print_report(report);
    }
    if (fault_count == 0)
        return KMINT_OK;
    return km_fail(KMINT_ERROR_CACHE,
                   "found %zu fault%s; kmint warm or kmint prune heals a damaged cache, and a damaged pack "
                   "must be baked or copied again",
                   fault_count, km_plural(fault_count));
}

const km_command km_command_verify = {
    .name = "verify",
    .operands = "[PACK...]",
    .summary = "Check the cache, or packs, for damage",
    .takes = KM_TAKES_CACHE,
    .inspect = verify,
};
