#include "jit/probe.h"

#include "base/error.h"
#include "jit/compile.h"
#include "jit/tiers.h"

#include <string.h>
#include <xxhash.h>

km_probe km_jit_probe_packs(km_jit *jit, const km_request *request) {
    km_buffer sealed = {0};
    km_record record = {0};
    const km_query query = {.key = request->key, .driver_version = request->driver_version};
    const km_outcome outcome = km_jit_find_in_packs(jit, &query, &sealed, &record);
    km_buffer_free(&sealed);
    return (km_probe){
        .outcome = outcome, .origin = KM_FROM_PACK, .compiler_version = record.compiler_version};
}

km_probe km_jit_probe(km_jit *jit, const km_request *request) {
    const km_probe in_packs = km_jit_probe_packs(jit, request);
    if (in_packs.outcome == KM_DONE)
        return in_packs;
    km_buffer sealed = {0};
    km_record record = {0};
    km_query query;
    const km_compiler_info *compiler;
    km_jit_query(request, &query, &compiler);
    const km_outcome outcome = km_jit_report(jit, km_store_find(jit->cache, &query, &sealed, &record));
    km_buffer_free(&sealed);
    return (km_probe){.outcome = outcome == KM_DONE ? outcome : km_worse(in_packs.outcome, outcome),
                      .origin = KM_FROM_CACHE,
                      .compiler = query.compiler,
                      .compiler_version = record.compiler_version};
}

static uint64_t hash_text(const char *text) {
    return XXH3_64bits(text, strlen(text));
}

km_fingerprint km_record_fingerprint(const km_record *record) {
    return (km_fingerprint){hash_text(record->source), hash_text(record->headers)};
}

km_fingerprint km_unit_fingerprint(const km_unit *unit) {
    km_buffer headers = {0};
    km_unit_print_headers(unit, &headers);
    const km_fingerprint fingerprint = {hash_text(km_buffer_text(&unit->source)),
                                        hash_text(km_buffer_text(&headers))};
    km_buffer_free(&headers);
    return fingerprint;
}

void km_jit_survey(km_jit *jit, bool with_cache, km_row_visitor visit, void *user) {
    for (size_t i = 0; i < jit->pack_count; i++)
        km_jit_report(jit, km_store_each(jit->packs[i], "", visit, user));
    if (with_cache)
        km_jit_report(jit, km_store_each(jit->cache, "", visit, user));
}

kmint_status km_seen_each(const char *folder, km_text_visitor visit, void *user) {
    km_settings settings;
    KM_TRY(km_settings_read(&(kmint_options){.cache = folder}, &settings));
    settings.mode = KM_STORE_INSPECT;
    km_store *cache = km_settings_open_cache(&settings);
    if (!cache)
        return km_out_of_memory();
    const km_outcome outcome = km_store_each_seen(cache, visit, user);
    if (outcome == KM_ABSENT)
        km_set_error("there is no cache in %s", km_store_name(cache));
    km_store_close(cache);
    return outcome == KM_DONE ? KMINT_OK : outcome == KM_ABSENT ? KMINT_ERROR_INVALID : KMINT_ERROR_CACHE;
}
