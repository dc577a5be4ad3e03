/* kmint prune: removes what is damaged, and evicts by size or by age. */
#include "cli/places.h"

#include "base/error.h"
#include "base/util.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { OPTION_SIZE, OPTION_AGE, OPTION_ALL, OPTION_SEEN, OPTION_STATS, OPTION_DRY_RUN };

static kmint_status parse_age(const char *text, double *seconds) {
    static const char units[] = "smhdw";
    static const double unit_seconds[] = {1, 60, 3600, 86400, 7 * 86400};
    char *end;
    const double value = strtod(text, &end);
    const char *unit = end != text && end[0] && !end[1] ? strchr(units, end[0]) : NULL;
    if (!unit || !(value >= 0))
        return km_fail(KMINT_ERROR_INVALID,
                       "--older-than is \"%s\"; it must be a number and one of s, m, h, d and w, such as 30d",
                       text);
    *seconds = value * unit_seconds[unit - units];
    return KMINT_OK;
}

static kmint_status read_pruning(const km_args *args, uint64_t cap_bytes, km_pruning *pruning) {
    *pruning = (km_pruning){cap_bytes, INFINITY, args->own[OPTION_SEEN] != NULL,
                            args->own[OPTION_STATS] != NULL, args->own[OPTION_DRY_RUN] != NULL};
    if (args->own[OPTION_SIZE])
        KM_TRY(km_parse_bytes("--max-size", args->own[OPTION_SIZE], &pruning->keep_bytes));
    if (args->own[OPTION_AGE])
        KM_TRY(parse_age(args->own[OPTION_AGE], &pruning->keep_seconds));
    if (args->own[OPTION_ALL])
        pruning->keep_bytes = 0;
    return KMINT_OK;
}

static kmint_status prune(const km_args *args, km_store *cache, const km_pruning *pruning) {
    KM_TRY(km_require_named_cache(args, cache));
    km_store_totals before, after;
    km_outcome outcome = km_store_total(cache, &before);
    bool damaged = outcome == KM_DAMAGED;
    if (outcome != KM_UNAVAILABLE)
        outcome = km_store_prune(cache, pruning, &after);
    if (outcome == KM_UNAVAILABLE)
        return KMINT_ERROR_CACHE;
    damaged |= outcome == KM_DAMAGED;

    /* Other processes may have been adding meanwhile. */
    const uint64_t removed = (uint64_t)km_max(before.kernels - after.kernels, 0);
    const uint64_t freed = (uint64_t)km_max(before.bytes - after.bytes, 0);
    if (!args->json) {
        const bool dry = pruning->dry_run;
        km_print_line(stdout, "%s: %s%s %" PRIu64 " kernel%s (%s); %" PRId64 " %s (%s)", km_store_name(cache),
                      !damaged ? ""
                      : dry    ? "the database is damaged, and would go; "
                               : "the database was damaged, and is gone; ",
                      dry ? "would remove" : "removed", removed, km_plural(removed),
                      km_format_bytes(freed).text, after.kernels, dry ? "would be left" : "left",
                      km_format_bytes((uint64_t)after.bytes).text);
        return KMINT_OK;
    }
    json_object *report = km_new_report();
    km_put_text(report, "cache", km_store_name(cache));
    km_put_count(report, "removed", removed);
    km_put_count(report, "freed_bytes", freed);
    km_put_count(report, "kernels", (uint64_t)after.kernels);
    km_put_count(report, "bytes", (uint64_t)after.bytes);
    km_put_flag(report, "database_damaged", damaged);
    km_put_flag(report, "dry_run", pruning->dry_run);
    km_print_report(report);
    return KMINT_OK;
}

static kmint_status run(const km_args *args) {
    km_settings settings;
    km_pruning pruning;
    KM_TRY(km_settings_read(&args->options, &settings));
    KM_TRY(read_pruning(args, settings.cache_bytes, &pruning));
    if (pruning.dry_run) /* so that a damaged database stays where it is */
        settings.mode = KM_STORE_INSPECT;
    km_store *cache = km_settings_open_cache(&settings);
    const kmint_status status = cache ? prune(args, cache, &pruning) : km_out_of_memory();
    km_store_close(cache);
    return status;
}

const km_command km_command_prune = {
    .name = "prune",
    .summary = "Remove damaged kernels from the cache, and the least recently used beyond its cap",
    .takes = KM_TAKES_CACHE,
    .cache_role = KM_MANAGES_CACHE,
    .own =
        {
            [OPTION_SIZE] = {"max-size", 0, "SIZE", "shrink to SIZE, such as 500M, instead of the cap"},
            [OPTION_AGE] = {"older-than", 0, "AGE", "remove kernels not used for AGE, such as 30d or 12h"},
            [OPTION_ALL] = {"all", 0, NULL, "remove every kernel"},
            [OPTION_SEEN] = {"seen", 0, NULL, "forget the problems recorded for plan --seen"},
            [OPTION_STATS] = {"zero-stats", 0, NULL, "set the counts that stats shows to zero"},
            [OPTION_DRY_RUN] = {"dry-run", 'n', NULL, "say what would be removed, and change nothing"},
        },
    .run = run,
};
