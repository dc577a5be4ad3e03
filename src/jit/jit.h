/* From a unit to its code: packs, then the writable cache, then the remote, then the compiler. */
#pragma once

#include "base/log.h"
#include "jit/unit.h"
#include "store/lock.h"
#include "store/record.h"

/* Settings, open tiers and counters. Thread-safe, and usable in a forked child. */
typedef struct km_jit km_jit;

typedef enum km_origin { KM_FROM_PACK, KM_FROM_CACHE, KM_FROM_REMOTE, KM_FROM_COMPILER } km_origin;

typedef bool (*km_record_test)(const km_record *record);

typedef struct km_request {
    const km_unit *unit;
    km_key key;
    const char *problem; /* a JSON object, for messages and for the stored entry */
    const char *entry;   /* the manifest entry that would warm it; NULL for a user's kernel */
    int driver_version;  /* of the driver that will load the code; 0 when only warming */
    bool must_store;     /* warming: fail unless the writable cache holds the code afterwards */
    bool for_pack;       /* as warming, but a cache that cannot keep the code is no failure */
    /* Optional: whether a stored record was made from this release's templates. If it is set, a miss also
     * reports packs that are outdated or damaged. */
    km_record_test is_current;
    /* Optional: called with `user` when the kernel is about to be compiled. A failure ends the fetch. */
    kmint_status (*before_compile)(void *user);
    void *user;
    bool skip_if_locked;   /* fail with KMINT_ERROR_NOT_CACHED sooner than wait for another's compile */
    bool ahead;            /* no call needs it yet: counts as no hit or miss, and fails unless it is stored */
    const char *manifest;  /* the file that is being preloaded, if any, for km_jit_note_wait */
    const km_buffer *code; /* optional, for km_jit_load: code that km_jit_fetch has just given */
} km_request;

/* Fills the zero fields of `options`, which may be NULL, from the environment. Tiers open on first use. */
kmint_status km_jit_open(const kmint_options *options, km_jit **jit);
void km_jit_close(km_jit *jit);

/* Appends checksummed code to an empty `code`. A key compiles once across threads and processes. */
kmint_status km_jit_fetch(km_jit *jit, const km_request *request, km_buffer *code, km_origin *origin);

/* As km_jit_fetch, with the whole record: `record` points into `sealed`, which the caller frees. */
kmint_status km_jit_fetch_record(km_jit *jit, const km_request *request, km_buffer *sealed, km_record *record,
                                 km_origin *origin);

/* Returns KMINT_ERROR_DRIVER if the driver refuses the code, which is valid only during the call. */
typedef kmint_status (*km_code_loader)(const void *code, size_t size, void *user);

/* Fetches code and loads it. Stored code that the driver refuses is a miss: the search goes on without it. */
kmint_status km_jit_load(km_jit *jit, const km_request *request, km_code_loader load, void *user);

/* Reads the whole cache and sets it aside if it is damaged, since damage found halfway through warming would
 * lose the kernels stored until then. Only the first call does so, which the first warming fetch makes. */
void km_jit_prepare_to_warm(km_jit *jit);

/* Sends a warmed record to the remote, if there is one. False, with the cause logged, if the remote does not
 * have the record afterwards. */
void km_jit_share(km_jit *jit, const km_record *record);

/* Writes the counters and the kernels' times of last use to the cache. Otherwise they stay in memory until
 * the next write, km_jit_close or exit. */
void km_jit_flush(km_jit *jit);

/* Records, once, that a call needed this manifest entry. A failure is only logged. */
void km_jit_note_seen(km_jit *jit, const char *entry);

/* Whether compiling is allowed, and there is a compiler whose code the device's driver loads. */
bool km_jit_can_compile(const km_jit *jit, const km_device *device);

bool km_jit_compiles_ahead(const km_jit *jit);

/* Tries to take a core, among all who share the cache, for compiling ahead or else for a preload. The two do
 * not exclude each other. After success, call km_lock_release. */
bool km_jit_take_core(km_jit *jit, int cpu, bool ahead, km_lock *lock);

/* Notes that the thread has been waiting for compiles since `start`, a time from km_now. Once the process has
 * waited two seconds in all, it logs how to warm. `manifest` is as in km_request. */
void km_jit_note_wait(km_jit *jit, double start, const km_arch *arch, const char *manifest);

void km_jit_count_fallback(km_jit *jit);

const km_logger *km_jit_logger(const km_jit *jit);

/* Fills every counter but `loaded`. */
void km_jit_stats(const km_jit *jit, kmint_stats *stats);
