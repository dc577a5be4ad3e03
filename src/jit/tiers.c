#include "jit/tiers.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <xxhash.h>

enum { WARNED_BYTES = KM_WARNINGS_KEPT * sizeof(uint64_t) };

static kmint_status open_packs(km_jit *jit, const char *list) {
    char *paths = strdup(list);
    const size_t most = strlen(list) / 2 + 1;
    jit->packs = calloc(most, sizeof(km_store *));
    jit->pack_summaries = calloc(most, sizeof *jit->pack_summaries);
    bool opened = paths && jit->packs && jit->pack_summaries;
    char *rest = paths;
    for (const char *path; opened && (path = strsep(&rest, ":"));) {
        if (!path[0])
            continue;
        jit->packs[jit->pack_count] = km_store_open_pack(path);
        opened = jit->packs[jit->pack_count++] != NULL;
    }
    free(paths);
    return opened ? KMINT_OK : km_out_of_memory();
}

kmint_status km_jit_open_with(const km_settings *settings, km_jit **jit) {
    km_jit *opened = calloc(1, sizeof *opened);
    if (!opened)
        return km_out_of_memory();
    opened->may_compile = settings->may_compile;
    opened->compiles_ahead = settings->compiles_ahead;
    opened->deadlines = settings->deadlines;
    opened->logger = settings->logger;
    opened->cache = km_settings_open_cache(settings);
    void *warned = mmap(NULL, WARNED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    opened->warned = warned == MAP_FAILED ? NULL : warned;
    kmint_status status =
        opened->cache && opened->warned ? open_packs(opened, settings->packs) : km_out_of_memory();
    if (status == KMINT_OK && settings->remote[0])
        status = km_remote_open(settings->remote, settings->deadlines.remote, settings->deadlines.remote_rest,
                                &opened->remote);
    if (status != KMINT_OK) {
        km_jit_close(opened);
        return status;
    }
    *jit = opened;
    return KMINT_OK;
}

kmint_status km_jit_open(const kmint_options *options, km_jit **jit) {
    km_settings settings;
    KM_TRY(km_settings_read(options, &settings));
    return km_jit_open_with(&settings, jit);
}

void km_jit_close(km_jit *jit) {
    if (!jit)
        return;
    for (size_t i = 0; i < jit->pack_count; i++) {
        km_store_close(jit->packs[i]);
        free(jit->pack_summaries[i]);
    }
    free(jit->packs);
    free((void *)jit->pack_summaries);
    if (jit->warned)
        munmap((void *)jit->warned, WARNED_BYTES);
    km_store_close(jit->cache);
    km_remote_close(jit->remote);
    free(jit);
}

void km_jit_flush(km_jit *jit) {
    km_store_flush(jit->cache);
}

const km_logger *km_jit_logger(const km_jit *jit) {
    return &jit->logger;
}

void km_jit_stats(const km_jit *jit, kmint_stats *stats) {
    stats->pack_hits = (uint64_t)jit->counts[KM_PACK_HITS];
    stats->cache_hits = (uint64_t)jit->counts[KM_CACHE_HITS];
    stats->remote_hits = (uint64_t)jit->counts[KM_REMOTE_HITS];
    stats->misses_absent = (uint64_t)jit->counts[KM_MISSES_ABSENT];
    stats->misses_compiler = (uint64_t)jit->counts[KM_MISSES_COMPILER];
    stats->misses_damaged = (uint64_t)jit->counts[KM_MISSES_DAMAGED];
    stats->misses_unavailable = (uint64_t)jit->counts[KM_MISSES_UNAVAILABLE];
    stats->compiled = (uint64_t)jit->counts[KM_COMPILED];
    stats->store_failures = (uint64_t)jit->counts[KM_STORE_FAILURES];
    stats->fallbacks = (uint64_t)jit->counts[KM_FALLBACKS];
    stats->compile_seconds = 1e-6 * (double)jit->counts[KM_COMPILE_MICROSECONDS];
}

/* A lasting fault recurs for every kernel, but is logged once. */
static bool is_first_warning_of(km_jit *jit, const char *message) {
    const uint64_t hash = XXH3_64bits(message, strlen(message)) | 1;
    for (size_t i = 0; i < KM_WARNINGS_KEPT; i++) {
        uint64_t kept = 0;
        if (atomic_compare_exchange_strong(&jit->warned[i], &kept, hash))
            return true;
        if (kept == hash)
            return false;
    }
    return atomic_exchange(&jit->warned[hash / 2 % KM_WARNINGS_KEPT], hash) != hash;
}

void km_jit_warn(km_jit *jit, const char *message) {
    if (is_first_warning_of(jit, message))
        km_log(&jit->logger, KMINT_LOG_WARNING, "%s", message);
}

km_outcome km_jit_report(km_jit *jit, km_outcome outcome) {
    if (outcome >= KM_UNAVAILABLE)
        km_jit_warn(jit, kmint_last_error());
    return outcome;
}

void km_jit_note_seen(km_jit *jit, const char *entry) {
    km_outcome outcome = km_store_note_seen(jit->cache, entry);
    if (outcome == KM_DAMAGED) {
        km_jit_report(jit, outcome);
        outcome = km_store_note_seen(jit->cache, entry);
    }
    /* No warning: a server that runs from packs on a read-only image is in good order. */
    if (outcome != KM_DONE)
        km_log(&jit->logger, KMINT_LOG_DEBUG, "%s is not recorded: %s", entry, kmint_last_error());
}

kmint_status km_jit_query(const km_request *request, km_query *query, const km_compiler_info **compiler) {
    *query = (km_query){.key = request->key, .driver_version = request->driver_version};
    const km_compiler_info *found;
    KM_TRY(km_compiler_for(request->unit->arch->vendor)->open(&found));
    if (!km_driver_loads(request->driver_version, found->version))
        return km_fail(
            KMINT_ERROR_DRIVER,
            "the driver supports version %d.%d, which is older than the compiler %s (%d.%d); update "
            "the driver, or use a compiler of version %d",
            request->driver_version / 1000, request->driver_version % 1000 / 10, found->path,
            found->version / 1000, found->version % 1000 / 10, request->driver_version / 1000);
    query->compiler = found->build;
    *compiler = found;
    return KMINT_OK;
}

bool km_jit_can_compile(const km_jit *jit, const km_device *device) {
    const km_compiler_info *compiler;
    return jit->may_compile && km_compiler_for(device->arch->vendor)->open(&compiler) == KMINT_OK &&
           km_driver_loads(device->driver_version, compiler->version);
}

bool km_jit_compiles_ahead(const km_jit *jit) {
    return jit->compiles_ahead;
}

/* A core's lock is that of a small made-up key, which is neither a kernel's nor KM_FOLDER_KEY. */
bool km_jit_take_core(km_jit *jit, int cpu, bool ahead, km_lock *lock) {
    const km_key key = {{0, (unsigned char)(1 + ahead), (unsigned char)cpu, (unsigned char)(cpu >> 8)}};
    *lock = (km_lock){.file = -1};
    return km_jit_report(jit, km_store_create(jit->cache)) != KM_DONE ||
           km_lock_acquire(km_store_folder(jit->cache)->path, key, 0, lock);
}

km_outcome km_jit_find_in_packs(km_jit *jit, const km_query *query, km_buffer *sealed, km_record *record) {
    km_outcome reason = KM_ABSENT;
    for (size_t i = 0; i < jit->pack_count; i++) {
        const km_outcome outcome = km_jit_report(jit, km_store_find(jit->packs[i], query, sealed, record));
        if (outcome == KM_DONE)
            return KM_DONE;
        reason = km_worse(reason, outcome);
    }
    return reason;
}
