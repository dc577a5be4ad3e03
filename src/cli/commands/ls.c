/* kmint ls: a line for each stored kernel. */
#include "cli/places.h"

#include "base/error.h"

typedef struct listing {
    const km_store *store;
    json_object *entries; /* NULL for text */
    size_t count;
} listing;

static void list_row(const km_row *row, void *user) {
    listing *list = user;
    const km_record *record = &row->record;
    if (list->entries) {
        km_put_row(km_put_object(list->entries, NULL), row, list->store);
    } else {
        if (list->count == 0)
            printf("%-12s  %-8s %10s %5s  %-20s  %s\n", "KEY", "TARGET", "CODE", "REGS", "LAST USED",
                   "PROBLEM");
        km_print_line(stdout, "%.12s  %-8s %10s %5d  %-20s  %s", km_key_format(record->key).hex,
                      record->target, km_format_bytes(record->code_size).text, record->registers,
                      km_format_use(row).text, row->intact ? record->problem : "(damaged)");
    }
    list->count++;
}

static kmint_status list_places(const km_args *args, const km_places *places) {
    json_object *report = args->json ? km_new_report() : NULL;
    json_object *entries = report ? km_put_array(report, "entries") : NULL;
    size_t total = 0;
    for (size_t i = 0; i < places->count; i++) {
        listing list = {places->stores[i], entries, 0};
        if (km_outcome_status(km_store_each(places->stores[i], "", list_row, &list)) != KMINT_OK) {
            json_object_put(report);
            return KMINT_ERROR_CACHE;
        }
        if (!report)
            km_print_line(stdout, "%zu kernel%s in %s", list.count, km_plural(list.count),
                          km_store_name(list.store));
        total += list.count;
    }
    if (report) {
        km_put_count(report, "kernels", total);
        km_print_report(report);
    }
    return KMINT_OK;
}

const km_command km_command_ls = {
    .name = "ls",
    .operands = "[PACK...]",
    .summary = "List the kernels in the cache, or in packs",
    .takes = KM_TAKES_CACHE,
    .inspect = list_places,
};
