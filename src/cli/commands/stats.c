/* kmint stats: what the cache holds, and the counts of every process that has used it. */
#include "cli/places.h"

#include "base/error.h"

#include <errno.h>
#include <inttypes.h>

static int64_t hits_of(const int64_t *counts) {
    return counts[KM_PACK_HITS] + counts[KM_CACHE_HITS] + counts[KM_REMOTE_HITS];
}

static int64_t misses_of(const int64_t *counts) {
    return counts[KM_MISSES_ABSENT] + counts[KM_MISSES_COMPILER] + counts[KM_MISSES_DAMAGED] +
           counts[KM_MISSES_UNAVAILABLE];
}

static double compile_seconds_of(const int64_t *counts) {
    return 1e-6 * (double)counts[KM_COMPILE_MICROSECONDS];
}

static void print_json(const km_places *places, const km_store_totals *totals, bool full) {
    json_object *report = km_new_report();
    km_put_text(report, "cache", km_store_name(places->cache));
    km_put_count(report, "kernels", (uint64_t)totals->kernels);
    km_put_count(report, "seen", (uint64_t)totals->seen);
    km_put_count(report, "bytes", (uint64_t)totals->bytes);
    km_put_count(report, "cap_bytes", places->cap_bytes);
    km_put_flag(report, "disk_full", full);
    km_put_count(report, "hits", (uint64_t)hits_of(totals->counters));
    km_put_count(report, "misses", (uint64_t)misses_of(totals->counters));
    for (km_counter counter = 0; counter < KM_COUNTER_COUNT; counter++)
        if (counter != KM_COMPILE_MICROSECONDS)
            km_put_count(report, km_counter_name(counter), (uint64_t)totals->counters[counter]);
    km_put_seconds(report, "compile_seconds", compile_seconds_of(totals->counters));
    km_print_report(report);
}

static void print_count(const char *label, int64_t count) {
    printf("%-22s%" PRId64 "\n", label, count);
}

static void print_text(const km_places *places, const km_store_totals *totals, bool full) {
    const int64_t *counts = totals->counters;
    km_print_line(stdout, "%-22s%s", "cache", km_store_name(places->cache));
    printf("%-22s%s of %s\n", "size", km_format_bytes((uint64_t)totals->bytes).text,
           km_format_bytes(places->cap_bytes).text);
    if (full)
        printf("%-22s%s\n", "disk", "FULL: new kernels are not stored, and only failed stores are counted");
    print_count("kernels", totals->kernels);
    print_count("recorded problems", totals->seen);
    print_count("hits", hits_of(counts));
    print_count("  in packs", counts[KM_PACK_HITS]);
    print_count("  in the cache", counts[KM_CACHE_HITS]);
    print_count("  on the remote", counts[KM_REMOTE_HITS]);
    print_count("misses", misses_of(counts));
    print_count("  absent", counts[KM_MISSES_ABSENT]);
    print_count("  another compiler", counts[KM_MISSES_COMPILER]);
    print_count("  damaged", counts[KM_MISSES_DAMAGED]);
    print_count("  unavailable", counts[KM_MISSES_UNAVAILABLE]);
    print_count("fallbacks", counts[KM_FALLBACKS]);
    print_count("compiled", counts[KM_COMPILED]);
    printf("%-22s%.2f s\n", "compile time", compile_seconds_of(counts));
    print_count("failed stores", counts[KM_STORE_FAILURES]);
    print_count("evicted", counts[KM_EVICTED]);
}

static kmint_status report_totals(const km_args *args, const km_places *places) {
    km_store_totals totals;
    KM_TRY(km_outcome_status(km_store_total(places->cache, &totals)));
    const int error = km_folder_try_writing(km_store_folder(places->cache));
    (args->json ? print_json : print_text)(places, &totals, error == ENOSPC || error == EDQUOT);
    return KMINT_OK;
}

const km_command km_command_stats = {
    .name = "stats",
    .summary = "Show the cache's size, hits per tier, misses by reason and compile time",
    .takes = KM_TAKES_CACHE,
    .inspect = report_totals,
};
