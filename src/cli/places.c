#include "cli/places.h"

#include "base/error.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

kmint_status km_refuse_network_cache(km_cache_role role, const km_args *args) {
    km_settings settings;
    if (role == KM_READS_CACHE)
        return KMINT_OK;
    KM_TRY(km_settings_read(&args->options, &settings));
    km_folder folder;
    km_folder_locate(settings.cache, &folder);
    if (!folder.on_network || !(role == KM_MANAGES_CACHE ? folder.named : settings.cache_typed))
        return KMINT_OK;
    km_folder_divert(&folder);
    return km_fail(
        KMINT_ERROR_CACHE,
        "the cache folder %s is on a network file system, where SQLite's locks are not safe, and calls "
        "use %s in its place; name a local folder, or share kernels with `kmint pack -o FILE` and "
        "KMINT_PACKS",
        settings.cache, folder.path);
}

kmint_status km_require_named_cache(const km_args *args, const km_store *cache) {
    if (km_store_folder(cache)->named && access(km_store_name(cache), F_OK) != 0)
        return km_fail(KMINT_ERROR_INVALID, "%s %s: %s", args->options.cache ? "--cache" : "KMINT_CACHE",
                       args->options.cache ? args->options.cache : km_store_name(cache), strerror(errno));
    return KMINT_OK;
}

kmint_status km_require_named_packs(const km_settings *settings) {
    if (settings->packs[0] && !settings->packs[strspn(settings->packs, ":")])
        return km_fail(KMINT_ERROR_INVALID,
                       "KMINT_PACKS is \"%s\", which names no pack; name one, or unset it", settings->packs);
    return KMINT_OK;
}

static kmint_status check_pack_operand(const char *path) {
    struct stat status;
    if (stat(path, &status) != 0)
        return km_fail(KMINT_ERROR_INVALID, "%s: %s", path, strerror(errno));
    if (S_ISDIR(status.st_mode))
        return km_fail(KMINT_ERROR_INVALID, "%s is a folder, not a pack; name a cache with --cache", path);
    if (strchr(path, ':'))
        return km_fail(KMINT_ERROR_INVALID, "%s: a pack's path cannot hold a colon", path);
    return KMINT_OK;
}

static kmint_status open_tiers(const km_args *args, size_t first_pack, km_settings *settings, km_jit **jit) {
    KM_TRY(km_settings_read(&args->options, settings));
    for (size_t i = first_pack; i < args->operand_count; i++)
        KM_TRY(check_pack_operand(args->operands[i]));
    km_buffer packs = {0};
    for (size_t i = first_pack; i < args->operand_count; i++)
        km_buffer_printf(&packs, "%s:", args->operands[i]);
    if (packs.data)
        settings->packs = packs.data;
    else
        KM_TRY(km_require_named_packs(settings));
    settings->remote = "";
    settings->mode = KM_STORE_INSPECT;
    const kmint_status status = packs.failed ? km_out_of_memory() : km_jit_open_with(settings, jit);
    km_buffer_free(&packs);
    return status;
}

kmint_status km_inspect(const km_args *args, size_t first_pack, km_places_work work) {
    km_settings settings;
    km_jit *jit = NULL;
    KM_TRY(open_tiers(args, first_pack, &settings, &jit));
    km_places places = {calloc(jit->pack_count + 1, sizeof(km_store *)), 0, NULL, settings.cache_bytes};
    if (places.stores) {
        for (size_t i = 0; i < jit->pack_count; i++)
            places.stores[places.count++] = jit->packs[i];
        if (args->operand_count <= first_pack || args->options.cache)
            places.stores[places.count++] = places.cache = jit->cache;
    }
    kmint_status status = places.stores ? KMINT_OK : km_out_of_memory();
    /* A folder in KMINT_CACHE is made by the first call, and a monitor may look before that. */
    if (status == KMINT_OK && args->options.cache)
        status = km_require_named_cache(args, jit->cache);
    if (status == KMINT_OK)
        status = work(args, &places);
    free(places.stores);
    km_jit_close(jit);
    return status;
}

void km_put_row(json_object *object, const km_row *row, const km_store *store) {
    const km_record *record = &row->record;
    km_put_text(object, "key", km_key_format(record->key).hex);
    km_put_text(object, "where", km_store_name(store));
    km_put_flag(object, "intact", row->intact);
    km_put_json(object, "problem", record->problem);
    km_put_text(object, "target", record->target);
    km_put_text(object, "function", record->function);
    km_put_text(object, "compiler", record->compiler);
    km_put_count(object, "registers", (uint64_t)record->registers);
    km_put_count(object, "code_bytes", record->code_size);
    km_put_text(object, "last_used", row->used_at ? km_format_use(row).text : NULL);
}

km_short_text km_format_bytes(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1024; unit++)
        value /= 1024;
    km_short_text result;
    snprintf(result.text, sizeof result.text, "%.*f %s", unit ? 1 : 0, value, units[unit]);
    return result;
}

km_short_text km_format_use(const km_row *row) {
    km_short_text result = {"-"};
    const time_t seconds = row->used_at / 1000000;
    struct tm parts;
    if (row->used_at && gmtime_r(&seconds, &parts))
        strftime(result.text, sizeof result.text, "%Y-%m-%dT%H:%M:%SZ", &parts);
    return result;
}
